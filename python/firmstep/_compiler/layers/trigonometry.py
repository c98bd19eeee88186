"""The tangent, and the inverses of the trigonometric functions."""

import math

from ..graph import Node, Operand, as_node
from ..primitives.elementwise import absolute, cos, equal, less, sin, sqrt, where
from .arithmetic import Formula


def tan(x: Node) -> Node:
    return sin(x) / cos(x)


def _atan_up_to_one(x: Node) -> Node:
    """The tangent of half the angle is below 0.42, where nine terms of Taylor's series suffice."""
    half = x / (1 + sqrt(1 + x * x))
    series: Operand = 1 / 17
    for odd in range(15, 0, -2):
        series = 1 / odd - half * half * series
    return 2 * half * series


def _has_minus_sign(x: Node) -> Node:
    """Minus zero has one too."""
    return less(x + 1 / x, 0)


def _atan2(y: Node, x: Node) -> Node:
    """Finds the angle in the first eighth of the circle, and mirrors it from there."""
    rise, run = absolute(y), absolute(x)
    is_steep = less(run, rise)
    slope = where(equal(rise, run), less(0, run), where(is_steep, run / rise, rise / run))
    angle = _atan_up_to_one(slope)
    angle = where(is_steep, math.pi / 2 - angle, angle)
    angle = where(_has_minus_sign(x), math.pi - angle, angle)
    return where(_has_minus_sign(y), -angle, angle)


def _over_squared_radius(value: Node, y: Node, x: Node) -> Node:
    """As in torch, the origin has no gradient."""
    squared = x * x + y * y
    return where(equal(squared, 0), 0, value / squared)


def _other_leg(x: Node) -> Node:
    return sqrt((1 - x) * (1 + x))


atan2 = Formula(
    "atan2",
    _atan2,
    (
        lambda g, _, y, x: _over_squared_radius(g * x, y, x),
        lambda g, _, y, x: _over_squared_radius(-g * y, y, x),
    ),
)
atan = Formula("atan", lambda x: _atan2(x, as_node(1)), (lambda g, y, x: g / (1 + x * x),))
asin = Formula("asin", lambda x: _atan2(x, _other_leg(x)), (lambda g, y, x: g / _other_leg(x),))
acos = Formula("acos", lambda x: _atan2(_other_leg(x), x), (lambda g, y, x: -g / _other_leg(x),))
