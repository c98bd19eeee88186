"""Gives the core a file or an array to read and write, and explains its refusals."""

import contextlib
import os
import sys
from collections.abc import Callable
from typing import Any, BinaryIO

import numpy as np

from .._errors import Error, InvalidExternalData, MemoryAllocationFailed, exception_for, text
from .._files import FilePath, replacing
from .._tensors import Array
from ..lowlevel import ffi, lib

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
        values = self.allocate(dtype, shape)
        target = ffi.from_buffer(values.reshape(-1).view(np.uint8))
        if not self.cdata.read(self.cdata.context, offset, target, values.nbytes):
            raise OSError(ffi.errno, os.strerror(ffi.errno))
        return values

    def allocate(self, dtype: Any, shape: tuple[int, ...]) -> Array:
        """An array of a size that the file claims."""
        try:
            return np.empty(shape, dtype)
        except ValueError:
            raise self.damaged(f"it claims a tensor of shape {shape}") from None
        except MemoryError as cause:
            raise MemoryAllocationFailed(f"{self.name} does not fit in memory: {cause}") from None

    def damaged(self, how: str) -> InvalidExternalData:
        return InvalidExternalData(f"{self.name} is corrupt: {how}")


def refusal(error: Any, name: str = THE_FILE) -> Error | OSError:
    """The exception for a filled-in fstep_error. Call it before errno can change."""
    if error.reason in (lib.FSTEP_READ_FAILED, lib.FSTEP_WRITE_FAILED):
        return OSError(ffi.errno, os.strerror(ffi.errno))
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


def call(function: Callable[..., int], *arguments: Any, name: str = THE_FILE) -> None:
    error = ffi.new("fstep_error *")
    if function(*arguments, error):
        raise refusal(error, name)


def _measure(save: Save) -> int:
    size = ffi.new("size_t *")
    save(ffi.NULL, size)
    return int(size[0])


def save_to_file(save: Save, path: FilePath) -> None:
    size = _measure(save)
    with replacing(path) as file:
        if size > _BUFFER:
            with contextlib.suppress(AttributeError, OSError):  # only for speed
                os.posix_fallocate(file.fileno(), 0, size)
        medium = Medium.of_file(file, sys.maxsize)  # another thread may add a group meanwhile
        save(medium.cdata, ffi.NULL)


def save_to_array(save: Save) -> Array:
    memory = np.empty(_measure(save), np.uint8)
    medium = Medium.of_array(memory)
    save(medium.cdata, ffi.NULL)
    return memory
