"""A large program, which stays in its file while it is used."""

import ctypes
import mmap
import os
import weakref
from typing import BinaryIO

import numpy as np

from .._base.address_space import no_room
from .._base.errors import InvalidState
from .._base.tensors import Array, address_of
from ..lowlevel import ffi

_MAP_FIXED = 0x10  # on Linux, macOS and the BSDs; Python's mmap has no such option


class MappedFile:
    """Saving puts a new file in its place, which does no harm. But `cp` writes into this one, and
    would change the frozen weights and the verified code under a session."""

    def __init__(self, file: BinaryIO, origin: str) -> None:
        self._descriptor, self._origin = os.dup(file.fileno()), origin
        weakref.finalize(self, os.close, self._descriptor)
        self._first_stamp = self._stamp()
        memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        self.data: Array = np.frombuffer(memory, np.uint8)
        header = ffi.cast("fstep_program *", ffi.from_buffer(self.data))
        # All that the verifier checks lies before the state.
        _detach(self.data[: (header.state.offset // mmap.PAGESIZE + 1) * mmap.PAGESIZE])

    def _stamp(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns

    def check_unchanged(self) -> None:
        if self._stamp() != self._first_stamp:
            raise InvalidState(
                f"{self._origin} was written to while in use; keep the training with "
                "optimizer.save, and load the program again"
            )


def _detach(pages: Array) -> None:
    """Puts ordinary memory with the same bytes in the place of these pages of a mapping.

    Writing to them would not be enough, since truncating a file also drops such private copies.
    """
    contents, address = pages.copy(), address_of(pages)
    system_mmap = ctypes.CDLL(None).mmap
    system_mmap.restype = ctypes.c_void_p
    access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANON | _MAP_FIXED
    place = ctypes.c_void_p(address), ctypes.c_size_t(pages.size)
    if system_mmap(*place, access, flags, -1, ctypes.c_long(0)) != address:
        raise no_room(pages.size, "the system", "it cannot hold the program's code")
    pages[:] = contents
