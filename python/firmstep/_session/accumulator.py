"""The mean of several batches' gradients, kept inside the optimizer's budget."""

import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from .._base.arena import touch
from .._base.errors import InvalidState, MemoryAllocationFailed
from .._base.sizes import format_shortfall, format_size
from .._base.tensors import Array
from .._optimizer.gradients import GradientCache, present
from .._optimizer.handle import Handle
from .._optimizer.plan import sum_bytes
from ..lowlevel import ffi, lib

#: An arena lends one sum, so it has one user at a time.
_users: "weakref.WeakValueDictionary[int, Accumulator]" = weakref.WeakValueDictionary()


class Accumulator:
    """Covers the parameters that the optimizer has when this is made."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._gradients = GradientCache()
        parameters = handle.params
        weights = sum(value.size for value in parameters.values())
        self.nbytes = sum_bytes(weights)
        self.in_arena = handle.capped
        memory = self._reserve(weights) if self.in_arena else np.empty(weights, np.float32)
        touch(memory.view(np.uint8))
        parts = np.split(memory, np.cumsum([value.size for value in parameters.values()]))
        self._sums = {
            name: part.reshape(value.shape)
            for (name, value), part in zip(parameters.items(), parts, strict=False)
        }
        self.clear()

    def _reserve(self, weights: int) -> Array:
        handle, sums = self._handle, ffi.new("float **")
        try:
            handle.call(lib.fstep_reserve_sums, weights, sums)
        except MemoryAllocationFailed as failure:
            if handle.arena.size + self.nbytes <= handle.budget:  # the system gave only part of it
                self.in_arena = False
                return np.empty(weights, np.float32)
            needed, budget = format_shortfall(failure.required, failure.available)
            raise MemoryAllocationFailed(
                f"accumulating gradients takes {format_size(self.nbytes)} more, {needed} in all, "
                f"but the budget is {budget}. Raise the budget or use accumulate=1",
                failure.required,
                failure.available,
            ) from None
        return handle.bytes_at(sums[0], 4 * weights).view(np.float32)

    @property
    def batches(self) -> int:
        """How many are in the sum. A load voids it, since it came from other weights."""
        if self._loads != self._handle.loads:
            self.clear()
        return self._batches

    def add(self, gradients: Mapping[str, Any]) -> None:
        """Refuses what a step would, before NumPy can cast or broadcast it."""
        with self._handle.lock:
            user = _users.get(id(self._handle), self)
            if self.in_arena and user is not self and user.batches:
                raise InvalidState("another session has batches pending here; flush() it first")
            _users[id(self._handle)] = self
            table, _alive = self._gradients.describe(gradients)
            self._handle.check_gradients(table)
        batches = self.batches
        with np.errstate(all="ignore"):  # bad numbers are for the step to judge
            for name, gradient in zip(*present(gradients), strict=True):
                if name in self._started:
                    self._started[name] += gradient
                else:
                    self._started[name] = self._sums[name]
                    self._started[name][...] = gradient
        self._batches = batches + 1

    def take_mean(self) -> dict[str, Array]:
        """Leaves out a parameter that had no gradient in any batch. The next sum starts afresh."""
        batches, mean = self.batches, self._started
        self.clear()
        with np.errstate(all="ignore"):
            for total in mean.values():
                total /= batches
        return mean

    def clear(self) -> None:
        self._started: dict[str, Array] = {}
        self._batches, self._loads = 0, self._handle.loads
