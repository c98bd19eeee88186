"""Opens files to read, and replaces them atomically and durably."""

import contextlib
import errno
import fcntl
import os
import stat
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from ._errors import AccessFailed, InvalidArgument, NotFound

FilePath = str | os.PathLike[str]


def expand(path: FilePath) -> str:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise InvalidArgument(f"a file's path must be text or a Path, not {path!r}")
    return os.path.expanduser(os.fsdecode(path))


@contextlib.contextmanager
def _explained(verb: str, path: str) -> Iterator[None]:
    try:
        yield
    except OSError as cause:
        kind = NotFound if cause.errno == errno.ENOENT else AccessFailed
        raise kind(f"cannot {verb} {path}: {cause.strerror or cause}") from cause


def _check_regular(status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise OSError("it is a folder" if stat.S_ISDIR(status.st_mode) else "it is not a file")


@contextlib.contextmanager
def reading(path: FilePath) -> Iterator[BinaryIO]:
    """A regular file. An OSError inside the block becomes NotFound or AccessFailed."""
    path = expand(path)
    with _explained("read", path):
        _check_regular(os.stat(path))  # opening a pipe would wait for good
        with open(path, "rb") as file:
            yield file


@contextlib.contextmanager
def replacing(path: FilePath) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path`, on disk, when the block ends without an error.

    Whatever happens, `path` is the whole old file or the whole new one. A symbolic link is
    followed, and the old file's permissions are kept.
    """
    path = expand(path)
    with _explained("write", path), contextlib.ExitStack() as stack:
        if path.endswith(os.sep):
            raise OSError("it names a folder")
        target = os.path.realpath(path)
        folder, name = os.path.split(target)
        if not os.path.exists(folder):
            raise OSError(errno.ENOENT, f"the folder {folder} does not exist")
        old = _replaceable(target)
        directory = os.open(folder, os.O_RDONLY)
        stack.callback(os.close, directory)
        # Always the same name, so that the next save clears away what a killed one left.
        draft = os.path.join(folder, f".{name[:48]}.{zlib.crc32(os.fsencode(name)):08x}.tmp")
        file = stack.enter_context(_claim(draft, 0o600 if old else 0o666))
        stack.callback(_discard, file, draft)
        yield file
        file.flush()
        if old:
            _inherit(file.fileno(), old)
        os.fsync(file.fileno())
        os.replace(draft, target)
        os.fsync(directory)


def _replaceable(target: str) -> os.stat_result | None:
    try:
        old = os.stat(target)
    except FileNotFoundError:
        return None
    _check_regular(old)
    if not os.access(target, os.W_OK):
        raise OSError("it is read-only")
    return old


def _inherit(descriptor: int, old: os.stat_result) -> None:
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with contextlib.suppress(OSError):  # not everyone may give a file away
            os.fchown(descriptor, owner, group)
    with contextlib.suppress(PermissionError):  # FAT has no permissions
        os.fchmod(descriptor, stat.S_IMODE(old.st_mode))


def _claim(draft: str, mode: int) -> BinaryIO:
    """Creates `draft` and locks it. One that exists is waited for or, if abandoned, removed."""
    while True:
        with contextlib.ExitStack() as stack:
            try:
                descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
            except FileExistsError:
                _remove_when_abandoned(draft)
                continue
            file = stack.enter_context(open(descriptor, "wb"))
            fcntl.flock(file, fcntl.LOCK_EX)
            if _is_at(file, draft):  # another writer may have taken it for abandoned
                stack.pop_all()
                return file


def _remove_when_abandoned(draft: str) -> None:
    flags = os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK
    with contextlib.suppress(FileNotFoundError), open(os.open(draft, flags), "wb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        _discard(file, draft)


def _is_at(file: BinaryIO, path: str) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), os.lstat(path))
    except FileNotFoundError:
        return False


def _discard(file: BinaryIO, draft: str) -> None:
    if _is_at(file, draft):
        os.unlink(draft)
