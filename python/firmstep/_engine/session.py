"""The session of a program, whose step is one call into the core."""

from typing import Any

from .._base.errors import BAD_NUMBERS, Error, text
from .._base.tensors import Array, TensorTable
from .._optimizer.optimizer import Optimizer
from .._session.session import Session
from ..lowlevel import ffi, lib
from .module import Module


class ProgramSession(Session):
    """A `Session` in which running statistics and dropout move on only with the weights."""

    module: Module

    def __init__(self, module: Module, optimizer: Optimizer, accumulate: int, skip: bool) -> None:
        super().__init__(module, optimizer, accumulate=accumulate)
        self._skip = skip
        self._loss, self._error = ffi.new("float *"), ffi.new("fstep_error *")
        self._engine, self._handle = module.cdata, optimizer.handle.cdata

    def train_step(self, *batch: Any) -> float:
        """Runs a batch forward and backward, steps if one is due, and returns the batch's loss."""
        if self.accumulate > 1:
            return super().train_step(*batch)
        module = self.module
        with module.lock:
            inputs, rows = module.inputs.pointers(batch)
            if lib.fstep_train(
                self._engine, self._handle, inputs, rows, self._loss, ffi.NULL, self._error
            ):
                if not (self._skip and self._error.reason in BAD_NUMBERS):
                    raise self._refusal(batch)
                self.optimizer.skipped_steps += 1
            return self._loss[0]  # type: ignore[no-any-return]

    def _refusal(self, batch: tuple[Any, ...]) -> Error:
        gradients = self.module.gradients
        if text(self._error.subject) not in gradients:
            return self.module.refusal(self._error, batch)
        table = TensorTable("gradient", list(gradients), list(gradients.values()))
        return self.optimizer.handle.refusal(self._error, table)

    def predict(self, *inputs: Any) -> Array:
        """The model's output in evaluation mode, for any number of rows, with no targets."""
        return self.module.predict(*inputs)
