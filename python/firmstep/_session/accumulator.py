"""The mean of several batches' gradients, kept inside the optimizer's budget."""

import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from .._base.arena import touch
from .._base.errors import InvalidState, MemoryAllocationFailed
from .._base.sizes import format_shortfall, format_size
from .._base.tensors import Array
from .._optimizer.gradients import GradientCache
from .._optimizer.handle import Handle
from .._optimizer.plan import sum_bytes
from ..lowlevel import ffi, lib

#: An arena lends one sum, so it has one user at a time.
_users: "weakref.WeakValueDictionary[int, Accumulator]" = weakref.WeakValueDictionary()


class Accumulator:
    """Covers the parameters that the optimizer has when this is made."""

    def __init__(self, handle: Handle, spare_floats: int = 0, cdata: Any = None) -> None:
        """An engine brings its own fstep_sum, and keeps `spare_floats` behind it."""
        self._handle = handle
        self._gradients = GradientCache()
        weights = sum(value.size for value in handle.params.values())
        floats = weights + spare_floats
        self.nbytes = sum_bytes(floats)
        self.in_arena = handle.capped
        memory = self._reserve(floats) if self.in_arena else np.empty(floats, np.float32)
        touch(memory.view(np.uint8))
        self._memory = ffi.from_buffer("float[]", memory)
        self._sum = cdata or ffi.new("fstep_sum *", (self._memory, weights))
        self._means: dict[str, Array] = {}
        for name, value in handle.params.items():
            self._means[name] = as_strided(memory, value.shape, value.strides)
            memory = memory[value.size :]
        self._started: dict[str, Array] = {}
        self._loads = handle.loads

    def _reserve(self, floats: int) -> Array:
        handle, sums = self._handle, ffi.new("float **")
        try:
            handle.call(lib.fstep_reserve_sums, floats, sums)
        except MemoryAllocationFailed as failure:
            if handle.arena.size + self.nbytes <= handle.budget:  # the system gave only part of it
                self.in_arena = False
                return np.empty(floats, np.float32)
            needed, budget = format_shortfall(failure.required, failure.available)
            raise MemoryAllocationFailed(
                f"accumulating gradients takes {format_size(self.nbytes)} more, {needed} in all, "
                f"but the budget is {budget}. Raise the budget or use accumulate=1",
                failure.required,
                failure.available,
            ) from None
        return handle.bytes_at(sums[0], 4 * floats).view(np.float32)

    @property
    def batches(self) -> int:
        """How many are in the sum. A load voids it, since it came from other weights."""
        if self._loads != self._handle.loads:
            self._sum.batches, self._loads = 0, self._handle.loads
        return int(self._sum.batches)

    def add(self, gradients: Mapping[str, Any]) -> None:
        """Refuses what a step would, but for bad numbers, which are for the step to judge."""
        handle, error = self._handle, ffi.new("fstep_error *")
        with handle.lock:
            user = _users.get(id(handle), self)
            if self.in_arena and user is not self and user.batches:
                raise InvalidState("another session has batches pending here; flush() it first")
            _users[id(handle)] = self
            if not self.batches:
                self._started = {}
            handle.follow_torch()
            table, _alive = self._gradients.describe(gradients)
            if lib.fstep_add_to_sum(handle.cdata, self._sum, table.cdata, table.count, error):
                raise handle.refusal(error, table)
            self._started.update((name, self._means[name]) for name in table.names)

    def take_mean(self) -> dict[str, Array]:
        """Leaves out a parameter that had no gradient in any batch. The next sum starts afresh."""
        lib.fstep_take_mean(self._sum)
        return self._started

    def clear(self) -> None:
        self._sum.batches = 0
