"""Pooling over the last axes, as many as there are sizes."""

import math
from dataclasses import dataclass

import numpy as np

from ..._base.tensors import Array
from ..graph import Node, constant
from ..limits import check_table
from ..primitives.convolution import Margins
from ..primitives.indexing import index_select
from ..primitives.largest import first_maximum
from ..primitives.movement import pad, permute, reshape, sum_over, windows
from ..shapes import Ints, full, most
from .resampling import weighted_lookup


@dataclass(frozen=True)
class Window:
    """`positions` is the result's size. A last window may hang over the end of the margin."""

    sizes: Ints
    strides: Ints
    margins: Margins
    dilations: Ints
    positions: Ints

    def over(self, x: Node, fill: float) -> Node:
        lengths = full(x.shape[-len(self.sizes) :])
        geometry = lengths, self.sizes, self.strides, self.margins, self.dilations, self.positions
        margins = [
            (before, max(0, (count - 1) * stride + (size - 1) * dilation + 1 - before - length))
            for length, size, stride, (before, _), dilation, count in zip(*geometry, strict=True)
        ]
        return windows(pad(x, margins, fill), self.sizes, self.strides, self.dilations)

    def counts(self, lengths: Ints, with_margins: bool) -> Array:
        """How many elements the window covers at each position."""
        counts = np.ones(())
        geometry = lengths, self.sizes, self.strides, self.margins, self.dilations, self.positions
        for length, size, stride, (before, after), dilation, count in zip(*geometry, strict=True):
            check_table(count)
            starts = np.arange(count) * stride - before
            low, high = (-before, length + after) if with_margins else (0, length)
            first, end = (np.clip(-((starts - edge) // dilation), 0, size) for edge in (low, high))
            counts = np.multiply.outer(counts, end - first)
        return counts


def max_pool(x: Node, window: Window) -> Node:
    return first_maximum(window.over(x, -math.inf), len(window.sizes))[0]


def sum_pool(x: Node, window: Window) -> Node:
    seen = window.over(x, 0)
    return reshape(sum_over(seen, range(x.rank, seen.rank)), seen.shape[: x.rank])


def average_pool(x: Node, window: Window, with_margins: bool) -> Node:
    sums = sum_pool(x, window)
    counts = window.counts(full(x.shape[-len(window.sizes) :]), with_margins)
    return sums * constant(1 / (counts if np.ptp(counts) else counts.max()))


def _even_window(x: Node, positions: Ints) -> Window | None:
    lengths = full(x.shape[-len(positions) :])
    if any(length % count for length, count in zip(lengths, positions, strict=True)):
        return None
    sizes = tuple(length // count for length, count in zip(lengths, positions, strict=True))
    return Window(sizes, sizes, ((0, 0),) * len(sizes), (1,) * len(sizes), positions)


def _uneven_windows(length: int, count: int) -> tuple[Array, Array]:
    """Each window's indices, which repeat its last to fill the row, and which are no repeats."""
    position = np.arange(count)[:, None]
    starts, ends = position * length // count, -(-(position + 1) * length // count)
    indices = starts + np.arange((ends - starts).max())
    return np.minimum(indices, ends - 1), indices < ends


def adaptive_average_pool(x: Node, positions: Ints) -> Node:
    if window := _even_window(x, positions):
        return average_pool(x, window, with_margins=False)
    for axis, count in enumerate(positions, x.rank - len(positions)):
        indices, inside = _uneven_windows(most(x.shape[axis]), count)
        x = weighted_lookup(x, axis, indices, inside / inside.sum(1, keepdims=True))
    return x


def adaptive_max_pool(x: Node, positions: Ints) -> Node:
    if window := _even_window(x, positions):
        return max_pool(x, window)
    lead = x.rank - len(positions)
    for axis, count in reversed(list(enumerate(positions, lead))):
        x = index_select(x, axis, constant(_uneven_windows(most(x.shape[axis]), count)[0]))
    order = [*range(lead), *range(lead, x.rank, 2), *range(lead + 1, x.rank, 2)]
    return first_maximum(permute(x, order), len(positions))[0]
