"""Elementwise mathematics and reductions that are built from the executor's functions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..._base.errors import InvalidArgument
from ..graph import Function, Node, Operand, constant
from ..primitives.elementwise import absolute, at_most, equal, exp, floor, less, log, sqrt, where
from ..primitives.largest import first_maximum
from ..primitives.movement import count, filled, max_over, permute, reshape, sum_over
from ..primitives.product import einsum
from ..primitives.statistics import log_normaliser, variance
from ..shapes import most, with_ones

_LONGEST_RUNNING_SUM = 2048


@dataclass(frozen=True, repr=False)
class Formula(Function):
    """A function written in nodes, whose own derivatives are shorter or safer than its parts'."""

    def expand(self, node: Node) -> Node:
        result: Node = self.formula(*node.inputs)
        return result


square = Formula("square", lambda x: x * x, (lambda g, y, x: g * (x + x),))
length_from_square = Formula(  # a square root whose gradient at 0 is 0
    "length", sqrt, (lambda g, y, x: where(equal(y, 0), 0, g / (y + y)),)
)


def negation(x: Operand) -> Node:
    return equal(x, 0)


def truth(x: Operand) -> Node:
    return negation(negation(x))


def truncate(x: Node) -> Node:
    return where(less(x, 0), -floor(-x), floor(x))


def remainder(a: Operand, b: Operand) -> Node:
    """With the sign of `b`."""
    return a - floor(a / b) * b


def clamp(x: Node, low: Operand | None, high: Operand | None) -> Node:
    """A value that lies on a bound keeps its gradient, and NaN stays."""
    if low is not None:
        x = where(less(x, low), low, x)
    return x if high is None else where(less(high, x), high, x)


def _power(a: Node, b: Node) -> Node:
    sign = where(equal(floor(b), b), 1 - 2 * remainder(b, 2), math.nan)
    return where(equal(b, 0), 1, exp(b * log(absolute(a))) * where(less(a, 0), sign, 1))


_any_power: Formula = Formula(
    "power",
    _power,
    (
        lambda g, y, a, b: where(equal(b, 0), 0, g * (b * _any_power(a, b - 1))),
        lambda g, y, a, b: where(equal(a, 0) * at_most(0, b), 0, g * (y * log(a))),
    ),
)


def power(a: Operand, b: Operand) -> Node:
    if isinstance(b, Node) or not isinstance(a, Node) or (b % 1 and abs(b) != 0.5):
        return _any_power(a, b)
    if b < 0:
        return power(1 / a, -b) if b <= -1 else 1 / sqrt(a)
    if b <= 1:
        return a if b == 1 else sqrt(a) if b else filled(a.shape, 1)
    even = square(power(a, b // 2))
    return even * a if b % 2 else even


x_log_y = Formula(
    "x log y",
    lambda x, y: where(equal(x, 0) * equal(y, y), 0, x * log(y)),
    (
        lambda g, _, x, y: where(equal(x, 0) * at_most(y, 0), 0, g * log(y)),
        lambda g, _, x, y: g * x / y,
    ),
)


# ---- Reductions. The axes stay, with size 1. ----


def mean(x: Node, axes: Sequence[int]) -> Node:
    return sum_over(x, axes) / count(x, axes)


def corrected_variance(x: Node, axes: Sequence[int], correction: float) -> Node:
    """The sum of squared distances from the mean, over their number less `correction`."""
    if not correction:
        return variance(x, axes)
    return variance(x, axes) * (count(x, axes) / clamp(count(x, axes) - correction, 0, None))


def norm(x: Node, axes: Sequence[int], order: float) -> Node:
    if order == 2:
        return length_from_square(sum_over(square(x), axes))
    if order == math.inf:
        return max_over(absolute(x), axes)
    if order < 1:
        raise InvalidArgument(f"a norm's order must be 1 or more, not {order}")
    total = sum_over(power(absolute(x), order), axes)
    return total if order == 1 else where(total, power(where(total, total, 1), 1 / order), 0)


def log_sum_exp(x: Node, axes: Sequence[int]) -> Node:
    peak, rest = log_normaliser(x, axes)
    return peak + rest


def largest(x: Node, axis: int) -> tuple[Node, Node]:
    """The maximum and its position. Of equal ones the first wins, and takes all the gradient."""
    axis %= x.rank
    last = permute(x, [*(None if a == axis else a for a in range(x.rank)), axis])
    values, places = first_maximum(last, 1)
    return values, reshape(places, with_ones(x.shape, [axis]))


def running_sum(x: Node, axis: int) -> Node:
    """A product with a triangle of ones."""
    axis %= x.rank
    size = most(x.shape[axis])
    if size > _LONGEST_RUNNING_SUM:
        raise InvalidArgument(f"it takes at most {_LONGEST_RUNNING_SUM} elements, not {size}")
    triangle = at_most(constant(np.arange(size)[:, None]), constant(np.arange(size)))
    summed = ["earlier" if a == axis else a for a in range(x.rank)]
    return einsum(summed, x, ["earlier", axis], triangle, range(x.rank))
