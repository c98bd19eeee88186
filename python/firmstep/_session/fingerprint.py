"""Checksums of training data, by which a resumed run recognises its own."""

import zlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .._base.tensors import Array

SAMPLE_ROWS = 64
_CHUNK = 1 << 16  # elements read at a time, since an array may be a mapped file


def chunks(array: Array) -> Iterator[Any]:
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    return np.nditer(array, flags, order="C", buffersize=_CHUNK)


def checksum(arrays: Iterable[Array]) -> int:
    crc = 0
    for array in arrays:
        crc = zlib.crc32(repr((array.dtype.str, array.shape)).encode(), crc)
        for chunk in chunks(array):
            crc = zlib.crc32(np.ascontiguousarray(chunk).data, crc)
    return crc


def row_checksums(batch: list[Array]) -> list[int]:
    """One for each example. Arrays that do not line up in rows count as a single one."""
    lengths = {len(array) if array.ndim else 0 for array in batch}
    if len(lengths) > 1 or 0 in lengths:
        return [checksum(batch)]
    crcs = [0] * len(batch[0])
    for array in batch:
        rows: Any = np.ascontiguousarray(array).reshape(len(array), -1)
        crcs = list(map(zlib.crc32, rows, crcs))
    return crcs


class Fingerprint(NamedTuple):
    """Of the batches that a source has given in one epoch."""

    order: int = 0
    """Equal for the same batches in the same order."""
    rows: int = 0
    """Equal for the same rows, however they are shuffled."""
    sample: tuple[int, ...] = ()
    """The checksums of the first rows."""

    def plus(self, rows: list[int]) -> "Fingerprint":
        order = zlib.crc32(np.array([len(rows), *rows], "<u4").data, self.order)
        sample = (*self.sample, *rows[: SAMPLE_ROWS - len(self.sample)])
        return Fingerprint(order, self.rows + sum(rows), sample)
