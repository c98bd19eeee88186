"""Reads parts of a file that may be damaged, at a cost in proportion to its size."""

import io
import math
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from .._base.errors import InvalidExternalData
from .._base.files import FilePath, expand, reading
from .._base.tensors import Array, placeholder
from .checkpoint.media import holds_a_store
from .kinds import CHECKPOINT, OPENING_BYTES, Kind, kind_of

MAX_FILE_BYTES = 2**31 - 1
"""The limit of both FlatBuffers and protobuf."""


class Malformed(Exception):
    """Says what is wrong with a file. `naming` or `opened` adds the file's name."""


class Source:
    """Offsets can name the same bytes any number of times, so what is read is also counted."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.size = file.seek(0, io.SEEK_END)
        self.allow_rereads(2)  # a tensor's name may be shared with its state

    def allow_rereads(self, times: int) -> None:
        self._allowance = times * self.size

    def kind(self) -> Kind | None:
        kind = kind_of(self.peek(0, min(OPENING_BYTES, self.size)))
        return CHECKPOINT if kind is None and holds_a_store(self._file) else kind

    def peek(self, offset: int, count: int) -> bytes:
        """A few bytes, which are not counted."""
        self._check_place(offset, count)
        return self._fetch(offset, count)

    def read(self, offset: int, count: int) -> bytes:
        self._spend(offset, count)
        return self._fetch(offset, count)

    def array(
        self, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any], values: bool
    ) -> Array:
        """A new array, from little-endian bytes. Without `values`, only its place is checked."""
        count = math.prod(shape) * dtype.itemsize
        self._spend(offset, count)
        if not values:
            return placeholder(offset, dtype, shape)
        data = np.empty(count, np.uint8)
        self._file.seek(offset)
        _check_complete(self._file.readinto(data), count)  # type: ignore[attr-defined]
        return data.view(dtype.newbyteorder("<")).astype(dtype, copy=False).reshape(shape)

    def _fetch(self, offset: int, count: int) -> bytes:
        self._file.seek(offset)
        data = self._file.read(count)
        _check_complete(len(data), count)
        return data

    def _check_place(self, offset: int, count: int) -> None:
        if not 0 <= offset <= self.size - count:
            raise Malformed(
                f"is truncated or damaged: it has {self.size:,} bytes, "
                f"but claims {count:,} at offset {offset:,}"
            )

    def _spend(self, offset: int, count: int) -> None:
        self._check_place(offset, count)
        self._allowance -= count
        if self._allowance < 0:
            raise Malformed("is damaged: its offsets point at the same bytes over and over")


class MappedSource(Source):
    """It leaves the map's position alone, which every thread shares."""

    def __init__(self, memory: mmap.mmap) -> None:
        self._memory = memory
        self.size = len(memory)
        self.allow_rereads(2)

    def _fetch(self, offset: int, count: int) -> bytes:
        return self._memory[offset : offset + count]


def _check_complete(received: int, count: int) -> None:
    if received != count:
        raise Malformed("was truncated while it was being read")


@contextmanager
def naming(file: str) -> Iterator[None]:
    """What is found wrong inside the block becomes an error about this file."""
    try:
        yield
    except Malformed as fault:
        raise InvalidExternalData(f"{file} {fault}") from None


@contextmanager
def opened(path: FilePath) -> Iterator[Source]:
    with naming(expand(path)), reading(path) as file:
        yield Source(file)


def check_beside(path: str, data: str) -> None:
    """The data of the file at `path` must lie in its folder, once every link is followed."""
    folders = os.path.realpath(os.path.dirname(path)), os.path.dirname(os.path.realpath(path))
    if not any(map(Path(os.path.realpath(data)).is_relative_to, folders)):
        raise InvalidExternalData(f"{path} keeps data in {data!r}, which leads out of its folder")
