"""The session of a program, whose step is one call into the core."""

from typing import Any

from .._base.errors import BAD_NUMBERS, Error, text
from .._base.tensors import Array, TensorTable
from .._optimizer.handle import Handle
from .._optimizer.optimizer import Optimizer
from .._session.accumulator import Accumulator
from .._session.session import Session
from ..lowlevel import ffi, lib
from .module import Module


class _EngineSum(Accumulator):
    """The engine adds to it, and keeps the buffers as they were before the first batch."""

    def __init__(self, module: Module, handle: Handle) -> None:
        spare = sum(buffer.nbytes for buffer in module.buffers.values()) // 4
        super().__init__(handle, spare, lib.fstep_get_engine_sum(module.cdata))
        self._module = module

    def clear(self) -> None:
        with self._module.lock:
            lib.fstep_discard(self._module.cdata)


class ProgramSession(Session):
    """A `Session` in which running statistics and dropout move on only with the weights."""

    module: Module

    def __init__(self, module: Module, optimizer: Optimizer, accumulate: int, skip: bool) -> None:
        super().__init__(module, optimizer, accumulate=accumulate)
        self._skip = skip
        self._loss, self._error = ffi.new("float *"), ffi.new("fstep_error *")
        self._engine, self._core = module.cdata, optimizer.handle.cdata

    def _new_sum(self) -> Accumulator:
        return _EngineSum(self.module, self.optimizer.handle)

    def train_step(self, *batch: Any) -> float:
        """Runs a batch forward and backward, steps if one is due, and returns the batch's loss."""
        module = self.module
        with module.lock:
            inputs, rows = module.inputs.pointers(batch)
            if self._sum:
                return self._accumulate(inputs, rows, batch)
            if lib.fstep_train(
                self._engine, self._core, inputs, rows, self._loss, ffi.NULL, self._error
            ):
                self._skip_or_raise(batch)
            loss: float = self._loss[0]
            return loss

    def _accumulate(self, inputs: list[Any], rows: int, batch: tuple[Any, ...]) -> float:
        is_last = self.pending_batches + 1 == self.accumulate
        if lib.fstep_accumulate(self._engine, self._core, inputs, rows, self._loss, self._error):
            self._skip_or_raise(batch)
        elif is_last:
            self.flush()
        return float(self._loss[0])

    def flush(self) -> None:
        """Steps now with the mean of any pending batches. If that is refused they are gone, and so
        is their effect on the buffers."""
        with self.module.lock:
            if self.pending_batches and lib.fstep_flush(
                self._engine, self._core, ffi.NULL, self._error
            ):
                self._skip_or_raise(())

    def _skip_or_raise(self, batch: tuple[Any, ...]) -> None:
        if not (self._skip and self._error.reason in BAD_NUMBERS):
            raise self._refusal(batch)
        self.optimizer.skipped_steps += 1

    def _refusal(self, batch: tuple[Any, ...]) -> Error:
        gradients = self.module.gradients
        if text(self._error.subject) not in gradients:
            return self.module.refusal(self._error, batch)
        table = TensorTable("gradient", list(gradients), list(gradients.values()))
        return self.optimizer.handle.refusal(self._error, table)

    def predict(self, *inputs: Any) -> Array:
        """The model's output in evaluation mode, for any number of rows, with no targets."""
        return self.module.predict(*inputs)
