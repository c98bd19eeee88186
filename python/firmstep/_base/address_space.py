"""Reserves address space, which costs no memory until it is touched, but may be limited."""

import contextlib
import mmap
import os
import resource
import sys
import weakref

from .errors import MemoryAllocationFailed
from .lock import Lock
from .sizes import format_size

#: What `ulimit -v` and `ulimit -d` cap, and the field of /proc/self/statm that each counts.
_LIMITS = {resource.RLIMIT_AS: 0, resource.RLIMIT_DATA: 5}

_spare_of: "weakref.WeakKeyDictionary[mmap.mmap, int]" = weakref.WeakKeyDictionary()
_lock = Lock()


def no_room(nbytes: int, where: str, cause: object) -> MemoryAllocationFailed:
    return MemoryAllocationFailed(f"{where} has no room for {format_size(nbytes)}: {cause}", nbytes)


def reserve(needed: int, spare: int = 0) -> mmap.mmap:
    """`needed` bytes, and as many of `spare` more as the rest of the program can do without."""
    physical = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    spare = max(0, min(spare, physical - needed))
    with _lock:
        if spare and (left := _left()) < sys.maxsize:
            # All spare room together stays under half of what the limit leaves.
            half = max(0, left - needed - sum(_spare_of.values())) // 2
            spare = spare if spare <= half else half // 2
        memory = _map(needed, spare)
        _spare_of[memory] = len(memory) - needed
    return memory


def _map(needed: int, spare: int) -> mmap.mmap:
    try:
        return mmap.mmap(-1, needed + spare, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as cause:
        if not spare:
            raise no_room(needed, "the system", cause) from None
    return _map(needed, spare // 8)  # a system that never overcommits tells only by refusing


def _left() -> int:
    """The bytes that this process's limits still let it map."""
    left = sys.maxsize
    for kind, field in _LIMITS.items():
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            with contextlib.suppress(OSError), open("/proc/self/statm") as sizes:
                limit -= int(sizes.read().split()[field]) * mmap.PAGESIZE
            left = min(left, limit)
    return left
