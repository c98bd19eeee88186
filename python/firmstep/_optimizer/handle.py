"""Owns one C optimizer: its arena, its threads and its lock."""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from .._base.arena import borrowed_arena, is_mapped, private_arena, touch
from .._base.errors import Describe, InvalidArgument, InvalidState, MemoryAllocationFailed, call
from .._base.tensors import Array, address_of, integer_of
from ..lowlevel import ffi, lib
from .plan import Plan, does_not_fit
from .specs import GroupSpecs

_DEFAULT_THREADS = 8  # more than this only queue for memory


class Handle:
    """Hold `lock` around every use of `cdata`."""

    def __init__(
        self, config: Any, specs: GroupSpecs, need: Plan, budget: int | None, buffer: Any
    ) -> None:
        self.lock: Any = threading.RLock()
        self._borrowed = buffer is not None
        self.capped = self._borrowed or budget is not None
        self._may_be_shared = is_mapped(buffer)
        if self._borrowed:
            self.arena = borrowed_arena(buffer)[:budget]
            self.budget = self.arena.size
        else:
            self.budget = need.nbytes if budget is None else budget
            deferred = need.state_bytes if config.defer_state else 0
            if need.nbytes - deferred > self.budget:
                raise does_not_fit(need, need.nbytes - deferred, self.budget)
            self.arena = private_arena(self.budget, need.nbytes)
        self._touched = 0
        self._contexts: list[Any] = []
        with _registry_lock:
            self._check_unshared()
            self.cdata = self._create(config, specs, need)
            _live.add(self)
        self.touch_deferred_state()

    def _create(self, config: Any, specs: GroupSpecs, need: Plan) -> Any:
        created = ffi.new("fstep_optimizer **")
        memory = ffi.from_buffer(self.arena), self.arena.size
        arguments = config, specs.cdata, specs.count, *memory, created
        try:
            call(lib.fstep_create, *arguments, describe=specs.table.describe)
        except MemoryAllocationFailed as failure:
            raise does_not_fit(need, failure.required, failure.available) from None
        return created[0]

    def _check_unshared(self) -> None:
        if self._borrowed and any(np.may_share_memory(self.arena, other.arena) for other in _live):
            raise InvalidArgument("another optimizer lives in this arena; delete that one first")

    def vacate(self) -> None:
        """Gives up the arena, for a handle that will never be called again."""
        with _registry_lock:
            _live.discard(self)

    def call(
        self, function: Callable[..., int], *arguments: Any, describe: Describe | None = None
    ) -> None:
        """Calls function(optimizer, *arguments, error) under the lock, and raises if it fails."""
        with self.lock:
            call(function, self.cdata, *arguments, describe=describe)

    def touch_deferred_state(self) -> None:
        """The core writes eager state at once. Deferred state will follow it in the arena."""
        with self.lock:
            if lib.fstep_get_config(self.cdata).defer_state:
                end = lib.fstep_used_bytes(self.cdata) + lib.fstep_deferred_bytes(self.cdata)
                touch(self.arena[self._touched : end])
                self._touched = end

    def use_threads(self, threads: int | None) -> int:
        if threads is None:
            cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
            threads = min(cpus or os.cpu_count() or 1, _DEFAULT_THREADS)
        pool = ffi.gc(lib.fstep_pool_create(min(threads, 2**16)), lib.fstep_pool_destroy)
        if not pool:
            raise MemoryAllocationFailed("the system has no memory for a thread pool")
        self.use_parallel_for(ffi.addressof(lib, "fstep_pool_for"), pool)
        return threads

    def use_parallel_for(self, parallel_for: Any, context: Any) -> None:
        with self.lock:
            # Both contexts stay alive until the core has let go of the old one.
            self._contexts.append(context)
            lib.fstep_set_parallel_for(self.cdata, parallel_for, context)
            del self._contexts[:-1]

    def bytes_at(self, pointer: Any, size: int) -> Array:
        """A writable view into the arena, which keeps the arena alive."""
        offset = integer_of(pointer) - address_of(self.arena)
        return self.arena[offset : offset + size]


class _ParentsLock:
    """Stands in for the lock of an optimizer whose arena a forked child may share."""

    def acquire(self) -> None:
        pass

    release = acquire

    def __enter__(self) -> None:
        raise InvalidState(
            "this optimizer's arena is an mmap that may be shared with the parent process; "
            "make a new optimizer after the fork"
        )

    def __exit__(self, *exception: object) -> None:
        pass


# A fork waits for every call in progress, so that the child never inherits half a step.
_live: "weakref.WeakSet[Handle]" = weakref.WeakSet()
_registry_lock = threading.RLock()
_held: list[Handle] = []


def _before_fork() -> None:
    _registry_lock.acquire()
    for handle in list(_live):
        handle.lock.acquire()
        _held.append(handle)


def _after_fork(in_child: bool) -> None:
    while _held:
        handle = _held.pop()
        handle.lock.release()
        if in_child and handle._may_be_shared:
            handle.lock = _ParentsLock()
    _registry_lock.release()


os.register_at_fork(
    before=_before_fork,
    after_in_parent=lambda: _after_fork(in_child=False),
    after_in_child=lambda: _after_fork(in_child=True),
)
