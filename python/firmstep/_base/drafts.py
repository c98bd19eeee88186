"""The hidden file that a save writes, and then renames to its target.

Every save has a draft of its own, and waits for no other: a signal handler may have interrupted
that one. A draft's lock only shows that its writer is alive.
"""

import contextlib
import errno
import fcntl
import itertools
import os
import threading
import time
import weakref
import zlib
from collections.abc import Iterator
from functools import partial
from typing import BinaryIO

_SUFFIX = ".tmp"
_ABANDONED_AFTER_SECONDS = 3600
# How network, FAT and FUSE file systems say that they lack a call.
_UNSUPPORTED = errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY


class _Overlapping:
    """Shared by this process's saves of one target, while they are under way."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.numbers = itertools.count(1)
        self.published = 0


_by_target: "weakref.WeakValueDictionary[str, _Overlapping]" = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_by_target.clear)


def hidden_prefix(name: str) -> str:
    """Begins the name of a hidden file that belongs to this one, however long its name is."""
    return f".{name[:48]}.{zlib.crc32(os.fsencode(name)):08x}."


class Draft:
    def __init__(self, target: str) -> None:
        self._target = target
        self._folder, name = os.path.split(target)
        self._prefix = hidden_prefix(name)
        self._name = self._prefix + os.urandom(6).hex() + _SUFFIX
        self._path = os.path.join(self._folder, self._name)
        self._saves = _by_target.setdefault(target, _Overlapping())
        self._number = next(self._saves.numbers)

    @contextlib.contextmanager
    def created(self, mode: int) -> Iterator[BinaryIO]:
        """The open draft. Unless it is published, it is removed when the block ends."""
        try:
            while True:
                with open(self._path, "xb", opener=partial(os.open, mode=mode)) as file:
                    with contextlib.suppress(OSError):  # some file systems have no locks
                        fcntl.flock(file, fcntl.LOCK_EX)
                    if os.path.exists(self._path):  # until locked, it looked abandoned to others
                        yield file
                        return
        finally:
            with contextlib.suppress(OSError):
                os.unlink(self._path)

    def clear_abandoned(self) -> bool:
        """Removes what killed saves of this target left. Tells whether a live one is under way."""
        try:
            names = os.listdir(self._folder)
        except PermissionError:  # the folder may be written, but not listed
            return False
        drafts = {n for n in names if n.startswith(self._prefix) and n.endswith(_SUFFIX)}
        alive = [_clear_unless_locked(os.path.join(self._folder, n)) for n in drafts - {self._name}]
        return any(alive)

    def publish(self) -> None:
        """Gives it the target's name, unless a save that began later has already done so."""
        with self._saves.lock:
            if self._number > self._saves.published:
                os.replace(self._path, self._target)
                self._saves.published = self._number


def _clear_unless_locked(draft: str) -> bool:
    """Tells whether it is locked. A draft that cannot be removed is in nobody's way."""
    with contextlib.suppress(OSError):
        try:
            with open(os.open(draft, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                os.unlink(draft)
        except BlockingIOError:
            return True
        except OSError:  # there are no locks, or it is another user's, so only its age can tell
            if time.time() - os.lstat(draft).st_mtime > _ABANDONED_AFTER_SECONDS:
                os.unlink(draft)
    return False


def sync(descriptor: int) -> None:
    """Gets a file or a folder onto the drive, as far as its file system can."""
    if hasattr(fcntl, "F_FULLFSYNC"):  # on macOS, fsync leaves the data in the drive's cache
        with _if_supported():
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
            return
    with _if_supported():
        os.fsync(descriptor)


@contextlib.contextmanager
def _if_supported() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
