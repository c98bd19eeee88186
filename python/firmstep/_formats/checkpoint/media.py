"""Gives the core a file or an array to read and write, and explains its refusals."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

import numpy as np

from ..._base.errors import Error, InvalidExternalData, MemoryAllocationFailed, exception_for, text
from ..._base.files import FilePath, replacing
from ..._base.tensors import Array
from ...lowlevel import ffi, lib
from ..kinds import CHECKPOINT, check_replaceable

_BUFFER = 512 << 10  # stays in the cache between a read and its checksum
THE_FILE = "the checkpoint"  # the core's name for it

Save = Callable[[Any, Any], None]
"""Calls one of the core's save functions with a medium and a size, of which one is NULL."""


class Medium:
    """An fstep_medium, and what it points at. Its callbacks are C, so no interrupt lands in one."""

    def __init__(self, cdata: Any, name: str, owner: object) -> None:
        self.cdata = ffi.new("fstep_medium *", cdata)
        self.name = name
        buffer = np.empty(min(max(cdata.size, lib.FSTEP_MAX_NAME + 1), _BUFFER), np.uint8)
        self.cdata.buffer, self.cdata.buffer_size = ffi.from_buffer(buffer), buffer.size
        self._alive = owner, buffer

    @classmethod
    def of_file(cls, file: BinaryIO, size: int | None = None) -> "Medium":
        size = os.fstat(file.fileno()).st_size if size is None else size
        source = ffi.new("fstep_file *", {"descriptor": file.fileno()})
        return cls(lib.fstep_file_medium(source, size), str(file.name), (file, source))

    @classmethod
    def of_array(cls, memory: Array, name: str = THE_FILE) -> "Medium":
        return cls(lib.fstep_memory_medium(ffi.from_buffer(memory), memory.size), name, memory)

    def read(self, offset: int, dtype: Any, shape: tuple[int, ...]) -> Array:
        values = allocate(dtype, shape, self.name)
        if not self.cdata.read(self.cdata.context, offset, ffi.from_buffer(values), values.nbytes):
            raise _system_error()
        return values

    def write(self, offset: int, values: Array) -> None:
        if not self.cdata.write(self.cdata.context, offset, ffi.from_buffer(values), values.nbytes):
            raise _system_error()

    def damaged(self, how: str) -> InvalidExternalData:
        return InvalidExternalData(f"{self.name} is corrupt: {how}")


def allocate(dtype: Any, shape: tuple[int, ...], name: str) -> Array:
    """An array of a size that the file called `name` claims."""
    try:
        return np.empty(shape, dtype)
    except MemoryError as cause:
        raise MemoryAllocationFailed(f"{name} does not fit in memory: {cause}") from None


def _system_error() -> OSError:
    return OSError(ffi.errno, os.strerror(ffi.errno))


def refusal(error: Any, name: str = THE_FILE) -> Error | OSError:
    """The exception for a filled-in fstep_error. Call it before errno can change."""
    if error.reason in (lib.FSTEP_READ_FAILED, lib.FSTEP_WRITE_FAILED):
        return _system_error()
    if error.reason == lib.FSTEP_NOT_A_CHECKPOINT:
        return InvalidExternalData(
            f"{name} is not a firmstep checkpoint. Plain safetensors need load(..., "
            "weights_only=True), and `firmstep convert` takes ONNX Runtime's"
        )
    if text(error.subject) == THE_FILE:
        return exception_for(error, lambda *_: name)
    place = "" if name == THE_FILE else f"{name}: "
    about_a_setting = error.reason in (lib.FSTEP_OTHER_IN_CHECKPOINT, lib.FSTEP_BAD_SETTING)
    quote = str if about_a_setting else repr
    return exception_for(error, lambda subject, _: place + quote(subject[:200]))


def call(function: Callable[..., int], *arguments: Any, name: str = THE_FILE) -> int:
    """Gives the reason that came with a success, which is nearly always 0."""
    error = ffi.new("fstep_error *")
    if function(*arguments, error):
        raise refusal(error, name)
    return int(error.reason)


def holds_a_store(file: BinaryIO) -> bool:
    """For a file whose first bytes tell nothing, as in a dump of flash."""
    medium = Medium.of_file(file)
    reader = ffi.new("fstep_reader *")
    lib.fstep_open_checkpoint(reader, medium.cdata, ffi.NULL)
    return bool(reader.in_store)


def _measure(save: Save) -> int:
    size = ffi.new("size_t *")
    save(ffi.NULL, size)
    return int(size[0])


@contextlib.contextmanager
def new_file(path: FilePath, size: int) -> Iterator[Medium]:
    """`replacing`, for a file that is expected to have `size` bytes."""
    with replacing(path) as file:
        if size > _BUFFER:
            with contextlib.suppress(AttributeError, OSError):  # only for speed
                os.posix_fallocate(file.fileno(), 0, size)
        medium = Medium.of_file(file, sys.maxsize)  # another thread may add a group meanwhile
        medium.cdata.sync = ffi.NULL  # `replacing` syncs
        yield medium


def save_to_file(save: Save, path: FilePath, *, force: bool = False) -> None:
    """`force` replaces a file of any kind."""
    if not force:
        check_replaceable(path, CHECKPOINT)
    with new_file(path, _measure(save)) as medium:
        save(medium.cdata, ffi.NULL)


def save_to_array(save: Save) -> Array:
    memory = np.empty(_measure(save), np.uint8)
    medium = Medium.of_array(memory)
    save(medium.cdata, ffi.NULL)
    return memory
