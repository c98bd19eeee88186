"""Opens files to read, and replaces them atomically and durably."""

import contextlib
import errno
import fcntl
import os
import stat
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from .errors import AccessFailed, InvalidArgument, InvalidExternalData, NotFound

FilePath = str | os.PathLike[str]

_LFS_POINTER = b"version https://git-lfs"
_MISTAKES = {
    b"PK\3\4": "a zip archive, as from torch.save or numpy.savez, and neither a checkpoint nor "
    "safetensors; save its tensors with the safetensors library",
    b"\x1f\x8b\x08": "compressed with gzip; unpack it first",
    b"<!DOCTYPE html": "a web page; download the raw file",
    b"<!doctype html": "a web page; download the raw file",
}
OPENING_BYTES = max(map(len, _MISTAKES))


def mistaken_file(opening: bytes) -> str | None:
    """What a file is instead of a model or a checkpoint, if its first bytes tell."""
    known = (what for start, what in _MISTAKES.items() if opening.startswith(start))
    return next(known, None) if opening else "empty"


def expand(path: FilePath) -> str:
    if not isinstance(path, str | os.PathLike) or "\0" in os.fsdecode(path):
        raise InvalidArgument(f"a file's path must be text or a Path, not {path!r}")
    if path == "":
        raise InvalidArgument("a file's path must not be empty")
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
            if os.pread(file.fileno(), len(_LFS_POINTER), 0) == _LFS_POINTER:
                raise InvalidExternalData(f"{path} is a Git LFS pointer; run `git lfs pull`")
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
        for needed in (folder, os.path.dirname(path) or "."):  # which differ for "absent/../name"
            if not os.path.exists(needed):
                raise OSError(errno.ENOENT, f"the folder {needed} does not exist")
        old = _replaceable(target)
        if not os.access(folder, os.W_OK):
            raise OSError(f"the folder {folder} is read-only")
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
