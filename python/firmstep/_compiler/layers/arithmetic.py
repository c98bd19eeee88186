"""Elementwise mathematics and reductions that are built from the executor's functions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..._base.errors import InvalidArgument
from ..graph import Function, Node, Operand
from ..primitives.elementwise import (
    absolute,
    at_most,
    equal,
    exp,
    floor,
    less,
    log,
    maximum,
    sqrt,
    where,
)
from ..primitives.largest import first_maximum
from ..primitives.movement import count, filled, max_over, permute, reshape, sum_over
from ..primitives.statistics import log_normaliser, variance
from ..shapes import with_ones


@dataclass(frozen=True, repr=False)
class Formula(Function):
    """A function that is built from others, but states its own derivatives.

    That is for where deriving them from its parts would be slow, or give NaN at some point.
    """

    def expand(self, node: Node) -> Node:
        result: Node = self.formula(*node.inputs)
        return result


square = Formula("square", lambda x: x * x, (lambda g, y, x: g * (x + x),))
safe_sqrt = Formula(  # a square root whose gradient at 0 is 0
    "length", sqrt, (lambda g, y, x: where(equal(y, 0), 0, g / (y + y)),)
)


def logical_not(x: Operand) -> Node:
    return equal(x, 0)


def as_bool(x: Operand) -> Node:
    return logical_not(logical_not(x))


def not_equal(a: Operand, b: Operand) -> Node:
    return logical_not(equal(a, b))


def is_nan(x: Node) -> Node:
    return not_equal(x, x)


def minimum(a: Node, b: Node) -> Node:
    return -maximum(-a, -b)


def ceil(x: Node) -> Node:
    return -floor(-x)


def truncate(x: Node) -> Node:
    return where(less(x, 0), -floor(-x), floor(x))


def remainder(a: Operand, b: Operand) -> Node:
    """With the sign of `b`."""
    return a - floor(a / b) * b


def truncated_remainder(a: Node, b: Operand) -> Node:
    """With the sign of `a`, as C's fmod."""
    return a - truncate(a / b) * b


def clamp(x: Node, low: Operand | None, high: Operand | None) -> Node:
    """A value that lies on a bound keeps its gradient, and NaN stays."""
    if low is not None:
        x = where(less(x, low), low, x)
    return x if high is None else where(less(high, x), high, x)


def _power(a: Node, b: Node) -> Node:
    """A negative base has a real power only if the exponent is whole."""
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
    """A fixed exponent that is whole, or a half, needs no logarithm."""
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


def min_over(x: Node, axes: Sequence[int]) -> Node:
    return -max_over(-x, axes)


def corrected_variance(x: Node, axes: Sequence[int], correction: float) -> Node:
    """The sum of squared distances from the mean, over their number less `correction`."""
    if not correction:
        return variance(x, axes)
    return variance(x, axes) * (count(x, axes) / clamp(count(x, axes) - correction, 0, None))


def norm(x: Node, axes: Sequence[int], order: float) -> Node:
    if order == 2:
        return safe_sqrt(sum_over(square(x), axes))
    if order == math.inf:
        return max_over(absolute(x), axes)
    if order < 1:
        raise InvalidArgument(f"a norm's order must be 1 or more, not {order}")
    total = sum_over(power(absolute(x), order), axes)
    return total if order == 1 else where(total, power(where(total, total, 1), 1 / order), 0)


def log_sum_exp(x: Node, axes: Sequence[int]) -> Node:
    peak, rest = log_normaliser(x, axes)
    return peak + rest


def max_with_index(x: Node, axis: int) -> tuple[Node, Node]:
    """The maximum and its position. Of equal ones the first wins, and takes all the gradient."""
    axis %= x.rank
    last = permute(x, [*(None if a == axis else a for a in range(x.rank)), axis])
    values, places = first_maximum(last, 1)
    return values, reshape(places, with_ones(x.shape, [axis]))
