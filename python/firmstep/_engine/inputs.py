"""Checks a batch against a program's inputs, and hands it to the core."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._base.data import as_input_of, as_numbers
from .._base.errors import InvalidArgument
from .._base.tensors import Array, format_shape
from ..lowlevel import ffi
from .image import Image, TensorInfo


class Inputs:
    """The inputs of one routine. With `only_used`, a batch has just those that it reads."""

    def __init__(self, image: Image, routine: int, only_used: bool = False) -> None:
        header, inputs = image.header.routines[routine], image.with_role("input")
        self.numbers = [n for n in range(len(inputs)) if header.inputs >> n & 1 or not only_used]
        self.tensors = [inputs[number] for number in self.numbers]
        self.rows = range(header.fewest_rows, image.header.most_rows + 1)
        self._fixed_because = image.notes.get("fixed rows")
        self._counted = next((i for i, t in enumerate(self.tensors) if t.per_row), None)
        self._count = len(inputs)
        self._mapped = image.mapped
        self._familiar: tuple[list[tuple[Any, ...]], int] = [], 0

    def pointers(self, batch: Sequence[Any]) -> tuple[list[Any], int]:
        """A pointer for each of the program's inputs, and the number of rows."""
        if self._mapped:
            self._mapped.check_unchanged()
        rows = self.rows_if_familiar(batch)
        if not rows:
            batch = self.convert(batch)
            rows = self.rows[-1] if self._counted is None else self.rows_of(batch[self._counted])
            self.check_shapes(self.tensors, batch, rows)
            if rows not in self.rows:
                raise InvalidArgument(self._wrong_rows(rows))
            self._familiar = [(np.ndarray, x.shape, x.dtype, x.flags.num) for x in batch], rows
        if len(batch) == self._count:
            return list(map(ffi.from_buffer, batch)), rows
        pointers = [ffi.NULL] * self._count
        for number, array in zip(self.numbers, batch, strict=True):
            pointers[number] = ffi.from_buffer(array)
        return pointers, rows

    def rows_if_familiar(self, batch: Sequence[Any]) -> int:
        """The rows of a batch that is laid out like the last, and so needs no checks. Else 0."""
        last, rows = self._familiar
        try:
            return rows * ([(type(x), x.shape, x.dtype, x.flags.num) for x in batch] == last)
        except AttributeError:
            return 0

    def convert(self, batch: Sequence[Any]) -> list[Array]:
        if len(batch) != len(self.tensors):
            wanted = f"{len(self.tensors)} array{'s' * (len(self.tensors) != 1)}"
            names = ", ".join(tensor.name for tensor in self.tensors)
            raise InvalidArgument(f"the program takes {wanted} here ({names}), not {len(batch)}")
        arrays = []
        for tensor, value in zip(self.tensors, batch, strict=True):
            array = as_numbers(value, tensor.name)
            ready = array.dtype == tensor.dtype and array.flags.c_contiguous and array.flags.aligned
            arrays.append(array if ready else as_input_of(tensor.dtype, array, tensor.name))
        return arrays

    @staticmethod
    def rows_of(array: Array) -> int:
        return len(array) if array.ndim else 0

    def check_shapes(
        self, tensors: Sequence[TensorInfo], arrays: Sequence[Array], rows: int
    ) -> None:
        for tensor, array in zip(tensors, arrays, strict=True):
            if array.shape != tensor.shape(rows):
                wanted = format_shape(tensor.shape(rows))
                if tensor.per_row and array.shape[1:] != tensor.sizes[1:]:
                    wanted = " x ".join(map(str, ["rows", *tensor.sizes[1:]]))
                elif (
                    self._fixed_because
                    and not tensor.per_row
                    and array.shape[1:] == tensor.sizes[1:]
                ):
                    wanted += f" (as in the example, which {self._fixed_because} depends on)"
                raise InvalidArgument(
                    f"{tensor.name} must have the shape {wanted}, not {format_shape(array.shape)}"
                )

    def _wrong_rows(self, rows: int) -> str:
        if rows > self.rows[-1]:
            return (
                f"the batch has {rows} rows, but the program takes at most {self.rows[-1]}; "
                "use fit, which cuts data into batches, or compile with a larger example"
            )
        why = ", as batch norm needs, or code that treats one row specially" if rows else ""
        return f"the batch has {rows} rows, but the model takes at least {self.rows[0]}{why}"
