"""Cumulative sums and products."""

from collections.abc import Sequence

from ..graph import Function, Node, add, multiply
from ..primitives.elementwise import at_most
from ..primitives.movement import narrow, pad
from ..primitives.product import einsum
from ..shapes import most
from .indexing import arange

_LONGEST_TRIANGLE = 2048


def cumulative_sum(x: Node, axis: int) -> Node:
    """Along a short axis, it is one product with a triangle of ones."""
    axis %= x.rank
    size = most(x.shape[axis])
    if size > _LONGEST_TRIANGLE:
        return _scan(x, axis, add, 0)
    triangle = at_most(arange(size, 1), arange(size))
    summed = ["earlier" if a == axis else a for a in range(x.rank)]
    return einsum(summed, x, ["earlier", axis], triangle, range(x.rank))


def cumulative_product(x: Node, axis: int) -> Node:
    """It only multiplies, so the gradient is right where an element is 0."""
    return _scan(x, axis % x.rank, multiply, 1)


def product_over(x: Node, axes: Sequence[int]) -> Node:
    """The axes stay, with size 1."""
    for axis in axes:
        x = narrow(cumulative_product(x, axis), axis, most(x.shape[axis]) - 1, 1)
    return x


def _scan(x: Node, axis: int, combine: Function, neutral: float) -> Node:
    """Combines each element with the one that is 1 place before it, then 2, then 4, and so on."""
    later_axes = [(0, 0)] * (x.rank - axis - 1)
    for doubling in range((most(x.shape[axis]) - 1).bit_length()):
        shift = 1 << doubling
        x = combine(x, pad(x, [(shift, -shift), *later_axes], neutral))
    return x
