"""Resizing and padding, one axis at a time."""

from typing import Literal

import numpy as np

from ..._base.tensors import Array
from ..graph import Node, constant
from ..limits import check_table
from ..primitives.convolution import Margins
from ..primitives.indexing import index_select
from ..primitives.movement import broadcast, permute, reshape, select, sum_over
from ..shapes import most


def weighted_lookup(x: Node, axis: int, indices: Array, weights: Array) -> Node:
    """Each element of the result is a weighted sum of those that its row of `indices` names."""
    axis %= x.rank
    shares = constant(weights.T.reshape(*weights.T.shape, *[1] * (x.rank - axis - 1)))
    return select(sum_over(index_select(x, axis, constant(indices.T)) * shares, [axis]), axis, 0)


def repeat(x: Node, axis: int, times: int, each: bool) -> Node:
    """Repeats each element in turn, or else the whole axis."""
    axis %= x.rank
    if times == 1:
        return x
    new = axis + each
    spread = permute(x, [*range(new), None, *range(new, x.rank)])
    copies = broadcast(spread, (*x.shape[:new], times, *x.shape[new:]))
    return reshape(copies, (*x.shape[:axis], most(x.shape[axis]) * times, *x.shape[axis + 1 :]))


def nearest(x: Node, axis: int, sources: Array) -> Node:
    """`sources` is where each element of the result lies in the input. It is rounded down."""
    length = most(x.shape[axis])
    indices, times = np.minimum(np.floor(sources), length - 1), len(sources) // length
    if np.array_equal(indices, np.arange(length).repeat(times)):
        return repeat(x, axis, times, each=True)
    return index_select(x, axis, constant(indices))


def interpolate(x: Node, axis: int, sources: Array) -> Node:
    """Along straight lines. Beyond either end, the value is that of the end."""
    last = most(x.shape[axis]) - 1
    sources = np.clip(sources, 0, last)
    left = np.floor(sources)
    indices = np.stack([left, np.minimum(left + 1, last)], 1)
    return weighted_lookup(x, axis, indices, np.stack([1 - (sources - left), sources - left], 1))


def pad_from_inside(x: Node, margins: Margins, mode: Literal["reflect", "edge", "wrap"]) -> Node:
    """The modes are NumPy's."""
    for axis, margin in enumerate(margins, x.rank - len(margins)):
        if any(margin):
            length = most(x.shape[axis])
            check_table(length + sum(margin))
            x = index_select(x, axis, constant(np.pad(np.arange(length), margin, mode)))
    return x
