"""The memory that an optimizer lives in."""

import contextlib
import errno
import mmap
import os
from typing import Any

import numpy as np

from .budget import parse_budget
from .errors import AccessFailed, InvalidArgument, MemoryAllocationFailed, NotFound
from .files import FilePath, expand
from .sizes import format_size
from .tensors import Array

_SMALL = 64 << 10  # mapping this little would take a sixth of the time of construction
_HUGE_PAGE = 2 << 20


def _system_refuses(nbytes: int, what: str, cause: Exception) -> MemoryAllocationFailed:
    return MemoryAllocationFailed(f"{what} has no room for {format_size(nbytes)}: {cause}", nbytes)


def address_space(size: int) -> mmap.mmap:
    """It costs no memory until it is touched."""
    try:
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as cause:
        raise _system_refuses(size, "the system", cause) from None


def private_arena(budget: int, planned: int) -> Array:
    """Room for the whole budget. Of a large one, only the part that gets used costs memory."""
    if budget <= _SMALL:
        return np.zeros(budget, np.uint8)
    physical = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    size = min(budget, max(planned, physical))
    memory = address_space(size)
    # Huge pages speed up a large step. They stop at the plan's end, so as to add nothing to it.
    if huge := min(planned, size) // _HUGE_PAGE * _HUGE_PAGE:
        with contextlib.suppress(AttributeError, OSError):  # not every system has them
            memory.madvise(mmap.MADV_HUGEPAGE, 0, huge)
    return np.frombuffer(memory, np.uint8)


def borrowed_arena(buffer: Any) -> Array:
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
    """It is a view of an mmap, whose pages may be seen at other addresses too."""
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
            os.posix_fallocate(file.fileno(), 0, nbytes)
            return mmap.mmap(file.fileno(), nbytes)
    except OSError as cause:
        if cause.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOMEM):
            raise _system_refuses(nbytes, os.fspath(directory), cause) from None
        kind = NotFound if cause.errno == errno.ENOENT else AccessFailed
        raise kind(f"no arena can be made in the folder {directory}: {cause.strerror}") from None
