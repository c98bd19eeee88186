"""Opens files to read, and replaces them atomically and durably."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from contextvars import ContextVar
from typing import BinaryIO

from .drafts import Draft, sync
from .errors import AccessFailed, InvalidArgument, InvalidExternalData, NotFound

FilePath = str | os.PathLike[str]

_allowed_mode = ContextVar("allowed_mode", default=0o7777)

_LFS_POINTER = b"version https://git-lfs"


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
def as_private_as(*paths: FilePath) -> Iterator[None]:
    """No file that the block writes gets a permission for others that one of these lacks."""
    allowed = _allowed_mode.get()
    for path in map(expand, paths):
        with _explained("read", path):
            allowed &= os.stat(path).st_mode | stat.S_IRWXU
    token = _allowed_mode.set(allowed)
    try:
        yield
    finally:
        _allowed_mode.reset(token)


@contextlib.contextmanager
def replacing(path: FilePath, *, alone: bool = False) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path`, on disk, when the block ends without an error.

    Whatever happens, `path` is the whole old file or the whole new one. A symbolic link is
    followed, and the old file's permissions are kept. If the block also writes a second file that
    belongs with this one, `alone` refuses to overlap with another save, which could mix the pairs.
    """
    path = expand(path)
    with _explained("write", path):
        target = _target(path)
        old, draft = _replaceable(target), Draft(target)
        with draft.created(0o600 if old else 0o666 & _allowed_mode.get()) as file:
            if draft.clear_abandoned() and alone:
                raise OSError("another save of it is under way")
            yield file
            file.flush()
            if old:
                _inherit(file.fileno(), old)
            sync(file.fileno())
            draft.publish()
    with _explained("sync the folder of the newly written", path):
        _sync_folder(os.path.dirname(target))


def _target(path: str) -> str:
    if path.endswith(os.sep):
        raise OSError("it names a folder")
    target = os.path.realpath(path)
    folder = os.path.dirname(target)
    for needed in (folder, os.path.dirname(path) or "."):  # which differ for "absent/../name"
        if not os.path.exists(needed):
            raise OSError(errno.ENOENT, f"the folder {needed} does not exist")
    return target


def _replaceable(target: str) -> os.stat_result | None:
    old, folder = None, os.path.dirname(target)
    with contextlib.suppress(FileNotFoundError):
        _check_regular(old := os.stat(target))
        if not os.access(target, os.W_OK):
            raise OSError("it is read-only")
    if not os.access(folder, os.W_OK):
        raise OSError(f"the folder {folder} is read-only")
    return old


def _inherit(descriptor: int, old: os.stat_result) -> None:
    """Not everyone may give a file away, and some file systems have no owners or permissions."""
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with contextlib.suppress(OSError):
            os.fchown(descriptor, owner, group)
    with contextlib.suppress(OSError):
        os.fchmod(descriptor, stat.S_IMODE(old.st_mode) & _allowed_mode.get())


def _sync_folder(folder: str) -> None:
    with contextlib.suppress(PermissionError):  # one may be allowed to write it, but not to open it
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            sync(descriptor)
        finally:
            os.close(descriptor)
