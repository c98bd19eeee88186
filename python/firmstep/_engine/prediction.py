"""Predicts for any number of rows, with a program that takes only so many at once."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._base.errors import InvalidArgument, text
from .._base.tensors import Array
from ..lowlevel import lib
from .image import Image, TensorInfo
from .inputs import Inputs

Run = Callable[[Sequence[Array], Array, Sequence[Array]], None]
"""Takes a batch, the array for its output, and the data that the batch was cut from."""


class Predictor:
    def __init__(self, image: Image) -> None:
        self.inputs = Inputs(image, lib.FSTEP_PREDICTION, only_used=True)
        self._exists = bool(image.header.routines[lib.FSTEP_PREDICTION].code.size)
        self._dtype = np.dtype(image.notes.get("output dtype") or "float32")
        self._tensors, (self._output,) = self.inputs.tensors, image.with_role("output")
        if not any(tensor.per_row for tensor in image.tensors):
            rows = self.inputs.rows[-1]
            self._tensors = [
                _by_rows(t, rows) if t.sizes[:1] == (rows,) else t for t in self._tensors
            ]
            if rows == 1 and self._output.sizes[:1] != (1,):  # the model squeezed its one row out
                self._output = self._output._replace(sizes=(1, *self._output.sizes))
            self._output = _by_rows(self._output, rows)

    def predict(self, run: Run, given: Sequence[Any]) -> Array:
        if not self._exists:
            raise InvalidArgument(
                f"the program {text(lib.fstep_reason_text(lib.FSTEP_NO_ROUTINE))}"
            )
        arrays, most, rows = given, self.inputs.rows[-1], self.inputs.rows_if_familiar(given)
        if not rows:
            arrays = self.inputs.convert(given)
            counted = [x for x, t in zip(arrays, self._tensors, strict=True) if t.per_row]
            rows = self.inputs.rows_of(counted[0]) if counted else most
            self.inputs.check_shapes(self._tensors, arrays, rows)
        result = np.empty(self._output.shape(rows), np.float32)
        if rows in self.inputs.rows:
            run(arrays, result, arrays)
        elif not self._output.per_row:
            raise self._only_batches(rows, "its output has no row for each example")
        else:
            by_row = result.reshape(rows, *self._output.sizes)
            for start in range(0, rows, most):
                part = range(start, min(start + most, rows))
                by_row[start : part.stop] = self._some(run, arrays, part)
                if not start and not self._are_independent(run, arrays, by_row[: part.stop]):
                    raise self._only_batches(
                        rows, "a row's output depends on the rest of its batch, or on noise"
                    )
        return result.astype(self._dtype, copy=False)

    def _some(self, run: Run, arrays: Sequence[Array], part: range) -> Array:
        """The outputs of these rows, which are repeated if they are too few for a batch."""
        rows = max(len(part), self.inputs.rows[0])
        taken = slice(part.start, part.stop) if rows == len(part) else np.resize(part, rows)
        batch = [x[taken] if t.per_row else x for x, t in zip(arrays, self._tensors, strict=True)]
        outputs = np.empty((rows, *self._output.sizes), np.float32)
        run(batch, outputs, arrays)
        return outputs[: len(part)]

    def _are_independent(self, run: Run, arrays: Sequence[Array], outputs: Array) -> bool:
        """Unless the model mixes rows, a row gives the same bits alone as it does in a batch."""
        return len(outputs) == 1 or all(
            np.array_equal(self._some(run, arrays, range(row, row + 1))[0], outputs[row], True)
            for row in (0, len(outputs) - 1)
        )

    def _only_batches(self, rows: int, why: str) -> InvalidArgument:
        sizes = self.inputs.rows
        taken = f"{sizes[0]} to {sizes[-1]}" if len(sizes) > 1 else sizes[0]
        return InvalidArgument(f"the model predicts for {taken} rows, not for {rows}, since {why}")


def _by_rows(tensor: TensorInfo, rows: int) -> TensorInfo:
    """A tensor of a program with fixed rows, described as if its first axis followed them."""
    if not tensor.sizes or tensor.sizes[0] % rows:
        return tensor
    return tensor._replace(sizes=(tensor.sizes[0] // rows, *tensor.sizes[1:]), per_row=True)
