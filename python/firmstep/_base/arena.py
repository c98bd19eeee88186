"""The memory that the C core lives in."""

import contextlib
import errno
import mmap
import os
import weakref
from typing import Any

import numpy as np

from .address_space import no_room, reserve
from .budget import parse_budget
from .drafts import sync
from .errors import AccessFailed, InvalidArgument, NotFound
from .files import FilePath, expand
from .lock import Lock
from .tensors import Array, address_of, integer_of

_SMALL = 64 << 10  # an arena up to this size comes from the heap, which is quicker than mapping
_HUGE_PAGE = 2 << 20
_ZEROS_AT_A_TIME = 1 << 20


class Arena:
    """Bytes that never move, and the lock that every user of them holds.

    `budget` is what the user allowed, which may be more than `memory` can ever hold.
    """

    def __init__(self, memory: Array, budget: int, lock: Lock, *, borrowed: bool) -> None:
        self.memory, self.budget, self.lock, self.borrowed = memory, budget, lock, borrowed
        self._touched = 0

    @classmethod
    def private(cls, budget: int, planned: int) -> "Arena":
        """New memory, of which `planned` bytes are known to be needed."""
        return cls(_private_memory(budget, planned), budget, Lock(), borrowed=False)

    @classmethod
    def borrow(cls, buffer: Any, budget: int | None = None) -> "Arena":
        """The start of a caller's buffer. Borrowing from another `Arena` shares its lock."""
        if isinstance(buffer, Arena):
            memory, lock = buffer.memory[:budget], buffer.lock
        else:
            memory, lock = _as_bytes(buffer)[:budget], Lock(parent_only=is_mapped(buffer))
        return cls(memory, memory.size, lock, borrowed=True)

    def split(self, nbytes: int) -> tuple["Arena", "Arena"]:
        """The first `nbytes` and the rest, under this arena's lock. Either can be an `arena=`."""
        first, rest = self.memory[:nbytes], self.memory[nbytes:]
        return (
            Arena(first, first.size, self.lock, borrowed=self.borrowed),
            Arena(rest, rest.size, self.lock, borrowed=self.borrowed),
        )

    def occupy(self) -> None:
        """Keeps other users out of these bytes, until `vacate` or the end of this object."""
        with _occupied_lock:
            if self.borrowed and any(np.may_share_memory(self.memory, a.memory) for a in _occupied):
                raise InvalidArgument(
                    "another optimizer lives in this arena; delete that one first"
                )
            _occupied.add(self)

    def vacate(self) -> None:
        with _occupied_lock:
            _occupied.discard(self)

    def touch(self, end: int) -> None:
        """Makes the system hand over the first `end` bytes now."""
        touch(self.memory[self._touched : end])
        self._touched = end

    def bytes_at(self, pointer: Any, size: int) -> Array:
        """A writable view, which keeps the memory alive."""
        offset = integer_of(pointer) - address_of(self.memory)
        return self.memory[offset : offset + size]


_occupied: "weakref.WeakSet[Arena]" = weakref.WeakSet()
_occupied_lock = Lock()


def _private_memory(budget: int, planned: int) -> Array:
    """Room for the budget, or for what the system can spare. Only the used part costs memory."""
    if budget <= _SMALL:
        return np.zeros(budget, np.uint8)
    needed = min(budget, planned)
    memory = reserve(needed, spare=budget - needed)
    # Huge pages speed up a large step. They stop at the plan's end, so as to add nothing to it.
    if huge := needed // _HUGE_PAGE * _HUGE_PAGE:
        with contextlib.suppress(AttributeError, OSError):  # not every system has them
            memory.madvise(mmap.MADV_HUGEPAGE, 0, huge)
    return np.frombuffer(memory, np.uint8)


def _as_bytes(buffer: Any) -> Array:
    """The caller's buffer as bytes. While the result lives, the buffer cannot be resized."""
    try:
        view = memoryview(buffer)
    except (TypeError, ValueError):
        raise InvalidArgument(
            f"arena must be a buffer such as a bytearray or an mmap, not a {type(buffer).__name__}"
        ) from None
    if view.readonly or not view.c_contiguous or "O" in view.format:
        raise InvalidArgument("arena must be a writable, contiguous buffer of plain data")
    return np.frombuffer(view, np.uint8)


def is_mapped(buffer: Any) -> bool:
    """Whether it is a view of an mmap, whose pages may be seen at other addresses too."""
    while buffer is not None and not isinstance(buffer, mmap.mmap):
        buffer = buffer.obj if isinstance(buffer, memoryview) else getattr(buffer, "base", None)
    return buffer is not None


def touch(memory: Array) -> None:
    """Makes the system hand over these pages now, when running out does no harm."""
    memory[:: mmap.PAGESIZE] |= 0
    memory[-1:] |= 0


def file_arena(directory: FilePath, size: int | str) -> mmap.mmap:
    """An `arena=` on disk, for state that exceeds RAM.

    Its blocks are reserved now, so a step never meets a full disk. The file has no name and goes
    when the arena does: it is scratch space, not a checkpoint.
    """
    import tempfile  # slow to import, and needed nowhere else

    nbytes = parse_budget(size)
    if nbytes == 0:
        raise InvalidArgument("a file arena needs a size above zero")
    try:
        with tempfile.TemporaryFile(dir=expand(directory)) as file:
            _reserve_blocks(file.fileno(), nbytes)
            return mmap.mmap(file.fileno(), nbytes)
    except OSError as cause:
        if cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOMEM):
            raise no_room(nbytes, os.fspath(directory), cause) from None
        kind = NotFound if cause.errno == errno.ENOENT else AccessFailed
        raise kind(f"no arena can be made in the folder {directory}: {cause.strerror}") from None


def _reserve_blocks(descriptor: int, nbytes: int) -> None:
    if hasattr(os, "posix_fallocate"):  # macOS lacks it, and so do some file systems
        try:
            return os.posix_fallocate(descriptor, 0, nbytes)
        except OSError as cause:
            if cause.errno not in (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP):
                raise
    disk = os.fstatvfs(descriptor)
    if disk.f_blocks and nbytes > disk.f_bavail * disk.f_frsize:  # rather than fill it to find out
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    zeros = memoryview(bytes(_ZEROS_AT_A_TIME))
    while nbytes:
        nbytes -= os.write(descriptor, zeros[:nbytes])
    sync(descriptor)  # a network disk tells only now that it is full
