"""A program at work in an arena."""

from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np

from .._base.arena import Arena
from .._base.arguments import choose
from .._base.cpu import BACKENDS
from .._base.data import as_numbers
from .._base.errors import (
    BadRow,
    Error,
    InvalidArgument,
    InvalidExternalData,
    call,
    exception_for,
    text,
)
from .._base.files import FilePath, expand
from .._base.tensors import Array
from .._base.threads import Threads
from .._base.torch_memory import copy_into_model
from .._formats.schema import KEY
from ..lowlevel import ffi, lib
from .classes import class_count, probabilities
from .image import Image
from .inputs import Inputs
from .prediction import Predictor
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
        lib.fstep_set_engine_yield(self.cdata, ffi.addressof(lib, "fstep_pool_yield"))

        self.parameters = self._views(lib.fstep_get_engine_values, "weight")
        self.gradients = self._views(lib.fstep_get_engine_gradient, "weight")
        self.buffers = self._views(lib.fstep_get_engine_values, "buffer", "counter")
        self.inputs = Inputs(image, lib.FSTEP_TRAINING)
        self.batch_sizes = self.inputs.rows
        self._evaluation_inputs = Inputs(image, lib.FSTEP_EVALUATION)
        self.evaluation_sizes = self._evaluation_inputs.rows
        self._predictor = Predictor(image)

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
        return self._predictor.predict(self._predict_batch, given)

    def _predict_batch(self, batch: Sequence[Array], output: Array, data: Sequence[Array]) -> None:
        error = ffi.new("fstep_error *")
        with self.lock:
            inputs, rows = self._predictor.inputs.pointers(batch)
            if lib.fstep_predict(
                self.cdata, inputs, rows, ffi.from_buffer("float[]", output), error
            ):
                raise self.refusal(error, data)

    def accuracy(self, *batch: Any) -> float | None:
        """The share of a batch's labels that it gets right, or None if it is no classifier."""
        read = self._predictor.inputs.numbers
        if not class_count(self._image) or len(batch) - 1 in read:
            return None
        outputs = self.predict(*(batch[number] for number in read))
        labels = as_numbers(batch[-1], "the labels").ravel().round()
        return float(np.mean(probabilities(self._image, outputs).argmax(axis=1) == labels))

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
                row = int(found[0, 0])
                return BadRow(f"{message}: see row {row} of input {number}", row)
        return InvalidArgument(message)

    def save(self, path: FilePath, *, source: FilePath | None = None) -> None:
        """Writes the program, with the current weights and buffers in place of its first ones.

        A name that ends in .onnx gets the ONNX model that was compiled, with the current weights.
        A loaded program does not hold that model, so give its path as `source`.
        """
        with self.lock:
            for name, values in self.parameters.items():
                if not np.isfinite([values.min(), values.max()]).all():
                    raise InvalidExternalData(
                        f"{path} is not saved: {name!r} holds NaN or infinity"
                    )
            if source is not None or expand(path).lower().endswith(".onnx"):
                metadata = {key: note for key, note in self._image.notes.items() if key == KEY}
                return source_model(self._image, source).save(path, self.parameters, metadata)
            self._image.write(path, self._state())

    def _state(self) -> Array:
        """The bytes of all the weights, buffers and counters."""
        first = self._image.state_tensors[0].cdata
        values = ffi.cast("char *", lib.fstep_get_engine_values(self.cdata, first))
        return self._arena.bytes_at(values - first.offset, self._image.header.state.size)

    def copy_to(self, model: Any) -> None:
        """Loads the current weights and running statistics into the torch model."""
        weights = {**self.parameters, **self.buffers}
        weights.pop(NOISE_COUNT, None)
        with self.lock:
            copy_into_model(weights, model)
