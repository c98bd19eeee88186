"""Keeps two runs from sharing a checkpoint, where one's result would be lost."""

import contextlib
import fcntl
import os
from collections.abc import Iterator

from .._base.drafts import hidden_prefix
from .._base.errors import InvalidState
from .._base.files import FilePath, expand

_held: set[int] = set()


def _close_in_child() -> None:
    """A loader's workers may outlive a killed run, and would keep its lock."""
    while _held:
        os.close(_held.pop())


os.register_at_fork(after_in_child=_close_in_child)


def in_use(path: FilePath) -> InvalidState:
    return InvalidState(f"another run is using {path}; wait for it, or give fit another path")


@contextlib.contextmanager
def claimed(path: FilePath) -> Iterator[bool]:
    """Locks a file beside `path`, since each save replaces `path`. Gives False if it cannot."""
    folder, name = os.path.split(os.path.realpath(expand(path)))
    lock_file = os.path.join(folder, hidden_prefix(name) + "lock")
    descriptor = None
    try:
        with contextlib.suppress(OSError):  # a read-only folder, or a file system without locks
            while descriptor is None:
                descriptor = _lock(lock_file, path)
        yield descriptor is not None
    finally:
        if descriptor in _held:
            _held.remove(descriptor)
            with contextlib.suppress(OSError):
                os.unlink(lock_file)
            os.close(descriptor)


def _lock(lock_file: str, path: FilePath) -> int | None:
    """None if its last holder removed the file in the meantime."""
    flags = os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        descriptor = os.open(lock_file, flags | os.O_RDWR | os.O_CREAT, 0o666)
    except PermissionError:  # another user's, which can be locked all the same, except on NFS
        descriptor = os.open(lock_file, flags | os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with contextlib.suppress(FileNotFoundError):
            if os.path.samestat(os.fstat(descriptor), os.lstat(lock_file)):
                _held.add(descriptor)
                return descriptor
    except BlockingIOError:
        raise in_use(path) from None
    except OSError:
        os.unlink(lock_file)  # of no use without locks
        raise
    finally:
        if descriptor not in _held:
            os.close(descriptor)
    return None
