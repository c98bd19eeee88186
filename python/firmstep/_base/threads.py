"""The threads that the core shares large jobs among."""

import numbers
from typing import Any, NamedTuple

from ..lowlevel import ffi, lib
from .cpu import usable_cpus
from .errors import InvalidArgument, MemoryAllocationFailed

_DEFAULT_LIMIT = 8  # more threads than this only queue for memory


class Threads(NamedTuple):
    """An fstep_parallel_for and its context, which lives as long as this does.

    They serve one caller at a time, so those who share them must also share a lock.
    """

    size: int
    parallel_for: Any
    context: Any


def thread_pool(threads: int | Threads | None) -> Threads:
    """What `threads=` asks for. Workers start with the first large job and end with the pool."""
    if isinstance(threads, Threads):
        return threads
    if threads is None:
        threads = min(usable_cpus(), _DEFAULT_LIMIT)
    elif not (isinstance(threads, numbers.Integral) and threads > 0):
        raise InvalidArgument(f"threads must be a positive integer or None, not {threads!r}")
    pool = ffi.gc(lib.fstep_pool_create(min(threads, 2**16)), lib.fstep_pool_destroy)
    if not pool:
        raise MemoryAllocationFailed("the system has no memory for a thread pool")
    return Threads(threads, ffi.addressof(lib, "fstep_pool_for"), pool)
