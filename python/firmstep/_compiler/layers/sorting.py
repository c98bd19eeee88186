"""Sorting, with no branch: an element's place is the number of elements that belong before it."""

import math

from ..graph import Node
from ..primitives.elementwise import equal, less, where
from ..primitives.indexing import take
from ..primitives.movement import broadcast, narrow, permute, select, sum_over
from ..shapes import most
from .arithmetic import is_nan
from .indexing import arange, scatter_add
from .support import require

_LONGEST = 2048  # since the time grows with the square of the length


def sort(x: Node, axis: int, descending: bool, count: int | None = None) -> tuple[Node, Node]:
    """The first `count` values and their indices. Ties keep their order; NaN counts as infinity."""
    axis %= x.rank
    size, axes_after = most(x.shape[axis]), x.rank - axis - 1
    require(size <= _LONGEST, f"sorting, or taking the top of, more than {_LONGEST:,} elements")
    key = where(is_nan(x), math.inf, x) * (-1 if descending else 1)
    own = permute(key, [*range(x.rank), None])
    other = permute(key, [*(None if a == axis else a for a in range(x.rank)), axis])
    is_earlier = less(arange(size), arange(size, axes_after + 1))
    comes_first = where(equal(other, own), is_earlier, less(other, own))
    places = select(sum_over(comes_first, [-1]), -1, 0)
    indices = scatter_add(x.shape, axis, places, broadcast(arange(size, axes_after), x.shape))
    indices = indices if count is None else narrow(indices, axis, 0, count)
    return take(x, axis, indices), indices
