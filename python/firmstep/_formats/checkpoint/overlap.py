"""Finds out whether an array shares memory with any of many others, without trying each."""

import bisect
import itertools

from numpy.lib.array_utils import byte_bounds

from ..._base.arena import is_mapped
from ..._base.tensors import Array, address_of


def _bounds(array: Array) -> tuple[int, int]:
    if not array.flags.c_contiguous:
        return byte_bounds(array)  # which takes ten times as long
    low = address_of(array)
    return low, low + array.nbytes


class Occupied:
    """The memory that a load writes, with any gaps between the tensors' elements."""

    def __init__(self, arena: Array, tensors: list[Array]) -> None:
        self._mapped = any(map(is_mapped, tensors))
        spans = sorted(map(_bounds, [arena, *tensors]))
        self._lows = [low for low, _ in spans]
        self._reach = [*itertools.accumulate((high for _, high in spans), max, initial=0)]

    def overlaps(self, array: Array) -> bool:
        if self._mapped and is_mapped(array):  # perhaps two maps of one file
            return True
        low, high = _bounds(array)
        return self._reach[bisect.bisect_left(self._lows, high)] > low
