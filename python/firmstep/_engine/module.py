"""A program at work in an arena."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from .._base.arena import Arena
from .._base.arguments import choose
from .._base.cpu import BACKENDS
from .._base.data import as_numbers
from .._base.errors import Error, InvalidArgument, call, exception_for, text
from .._base.files import FilePath, expand
from .._base.tensors import Array
from .._base.threads import Threads
from .._base.torch_memory import copy_into_model
from ..lowlevel import ffi, lib
from .image import Image
from .inputs import Inputs
from .source import source_model

NOISE_COUNT = "firmstep.noise_count"
"""The buffer that dropout depends on. Set it to choose other masks."""


class Module:
    """What `session.module` is.

    `parameters`, `buffers` and `gradients` are views of the arena, with the source model's names
    and shapes. The gradients share their memory with activations, so any run overwrites them.
    """

    def __init__(self, image: Image, arena: Arena, threads: Threads, backend: str | None) -> None:
        self._image, self._arena, self._threads = image, arena, threads
        self.lock = arena.lock
        self.planned_bytes = arena.memory.size
        self.identity = image.notes.get("identity")
        created = ffi.new("fstep_engine **")
        chosen = lib.FSTEP_FASTEST if backend is None else choose("backend", backend, BACKENDS)
        arena.touch(arena.memory.size)
        memory = ffi.from_buffer(arena.memory), arena.memory.size
        call(lib.fstep_create_engine, image.header, chosen, *memory, created)
        self.cdata = created[0]
        lib.fstep_set_engine_threads(
            self.cdata, threads.parallel_for, threads.context, threads.size
        )

        self.parameters = self._views(lib.fstep_get_engine_values, "weight")
        self.gradients = self._views(lib.fstep_get_engine_gradient, "weight")
        self.buffers = self._views(lib.fstep_get_engine_values, "buffer", "counter")
        self.inputs = Inputs(image, lib.FSTEP_TRAINING)
        self.batch_sizes = self.inputs.rows
        self._evaluation_inputs = Inputs(image, lib.FSTEP_EVALUATION)
        self._prediction_inputs = Inputs(image, lib.FSTEP_PREDICTION, only_used=True)

    def _views(self, find: Any, *roles: str) -> Mapping[str, Array]:
        return MappingProxyType(
            {
                t.name: t.view(self._arena.bytes_at(find(self.cdata, t.cdata), self.planned_bytes))
                for t in self._image.with_role(*roles)
            }
        )

    def forward_backward(self, *batch: Any) -> tuple[float, Mapping[str, Array]]:
        """The loss, and the gradients: the same arrays every time. Buffers move on as in training,
        unless a result is NaN or infinite."""
        return self._loss(lib.fstep_find_gradients, self.inputs, batch), self.gradients

    def evaluate(self, *batch: Any) -> float:
        """The loss in evaluation mode."""
        return self._loss(lib.fstep_evaluate, self._evaluation_inputs, batch)

    def _loss(self, function: Any, inputs: Inputs, batch: Sequence[Any]) -> float:
        loss, error = ffi.new("float *"), ffi.new("fstep_error *")
        with self.lock:
            if function(self.cdata, *inputs.pointers(batch), loss, error):
                raise self.refusal(error, batch)
        return float(loss[0])

    def predict(self, *given: Any) -> Array:
        """The model's output in evaluation mode, for any number of rows."""
        inputs, (output,) = self._prediction_inputs, self._image.with_role("output")
        if not self._image.header.routines[lib.FSTEP_PREDICTION].code.size:
            raise InvalidArgument(
                f"the program {text(lib.fstep_reason_text(lib.FSTEP_NO_ROUTINE))}"
            )
        arrays, most = inputs.convert(given), inputs.rows[-1]
        if output.per_row:
            counted = [x for x, t in zip(arrays, inputs.tensors, strict=True) if t.per_row]
            rows = inputs.rows_of(counted[0]) if counted else most
        else:
            rows = most
        inputs.check_shapes(arrays, rows)
        result, error = np.empty(output.shape(rows), np.float32), ffi.new("fstep_error *")
        for start in range(0, rows, most):
            taken = slice(start, start + most)
            batch = [
                x[taken] if t.per_row else x for x, t in zip(arrays, inputs.tensors, strict=True)
            ]
            part = ffi.from_buffer(
                "float[]", result[start * output.sizes[0] :] if start else result
            )
            with self.lock:
                if lib.fstep_predict(self.cdata, *inputs.pointers(batch), part, error):
                    raise self.refusal(error, arrays)
        return result.astype(self._image.notes.get("output dtype", "float32"), copy=False)

    def refusal(self, error: Any, batch: Sequence[Any]) -> Error:
        """The exception for the fstep_error of a run. It finds the row at fault, where it can."""
        if error.reason != lib.FSTEP_BAD_INDEX:
            return exception_for(error)
        bad = lib.fstep_get_bad_index(self.cdata)
        if bad.index == np.inf:  # how a program checks its arithmetic on whole numbers
            return InvalidArgument(f"{text(error.subject)} computed a whole number beyond 2^24")
        message = (
            f"{text(error.subject)} got the label or index {bad.index:.9g}, "
            f"but takes 0 to {bad.limit - 1}"
        )
        for number, value in reversed(list(enumerate(batch))):
            array = np.atleast_1d(as_numbers(value, "the batch"))
            if (found := np.argwhere(array == bad.index)).size:
                return InvalidArgument(f"{message}: see row {found[0, 0]} of input {number}")
        return InvalidArgument(message)

    def save(self, path: FilePath, *, source: FilePath | None = None) -> None:
        """Writes the program, with the current weights and buffers in place of its first ones.

        A name that ends in .onnx gets the ONNX model that was compiled, with the current weights.
        A loaded program does not hold that model, so give its path as `source`.
        """
        if source is not None or expand(path).lower().endswith(".onnx"):
            model = source_model(self._image, source)
            with self.lock:
                return model.save(path, self.parameters)
        first = self._image.with_role("weight", "buffer", "counter")[0].cdata
        with self.lock:
            start = (
                ffi.cast("char *", lib.fstep_get_engine_values(self.cdata, first)) - first.offset
            )
            self._image.write(path, self._arena.bytes_at(start, self._image.header.state.size))

    def copy_to(self, model: Any) -> None:
        """Loads the current weights and running statistics into the torch model."""
        weights = {**self.parameters, **self.buffers}
        weights.pop(NOISE_COUNT, None)
        with self.lock:
            copy_into_model(weights, model)
