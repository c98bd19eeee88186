"""Activations. At a kink, each has the gradient that torch gives it."""

import math
from collections.abc import Sequence

from ..graph import Node, Operand
from ..primitives.elementwise import (
    at_most,
    erf,
    exp,
    expm1,
    less,
    log1p,
    relu,
    sigmoid,
    tanh,
    where,
)
from ..primitives.movement import narrow
from ..primitives.statistics import log_normaliser
from ..shapes import most
from .arithmetic import Formula


def leaky_relu(x: Node, slope: Operand) -> Node:
    return where(less(0, x), x, x * slope)


def hardtanh(x: Node, low: float, high: float) -> Node:
    """Unlike a clamp, it gives no gradient to a value that lies on a bound."""
    return where(at_most(high, x), high, where(at_most(x, low), low, x) if low else relu(x))


def hardsigmoid(x: Node) -> Node:
    return hardtanh(x + 3, 0, 6) * (1 / 6)


def hardswish(x: Node) -> Node:
    return x * hardsigmoid(x)


elu = Formula(
    "elu",
    lambda x, alpha, rate: where(less(0, x), x, expm1(x * rate) * alpha),
    (lambda g, y, x, alpha, rate: where(less(0, x), g, g * ((y + alpha) * rate)), None, None),
)
_softplus = Formula(
    "softplus",
    lambda x, limit: where(less(limit, x), x, log1p(exp(x))),
    (lambda g, y, x, limit: where(less(limit, x), g, g * sigmoid(x)), None),
)


def softplus(x: Node, beta: float = 1, threshold: float = 20) -> Node:
    return _softplus(x * beta, threshold) / beta


def mish(x: Node) -> Node:
    return x * tanh(softplus(x))


def _normal_cdf(x: Node) -> Node:
    return erf(x * math.sqrt(0.5)) * 0.5 + 0.5


def _normal_density(x: Node) -> Node:
    return exp(x * x * -0.5 - math.log(2 * math.pi) / 2)


gelu = Formula(
    "gelu",
    lambda x: x * _normal_cdf(x),
    (lambda g, y, x: g * (x * _normal_density(x) + _normal_cdf(x)),),
)


def _gated_slope(gate: Node, growth: Node) -> Node:
    """The derivative of x * sigmoid(u), where `gate` is sigmoid(u) and `growth` is x * du/dx."""
    return gate * (growth * (1 - gate) + 1)


silu = Formula("silu", lambda x: x * sigmoid(x), (lambda g, y, x: g * _gated_slope(sigmoid(x), x),))


def _cubic(x: Node, weight: float = 1) -> Node:
    """The approximate GELU is x * sigmoid(u). This is u or, with a `weight` of 3, x * du/dx."""
    linear = 2 * math.sqrt(2 / math.pi)
    return x * (x * x * (weight * 0.044715 * linear) + linear)


tanh_gelu = Formula(  # (1 + tanh(u)) / 2 is sigmoid(2 u)
    "tanh gelu",
    lambda x: x * sigmoid(_cubic(x)),
    (lambda g, y, x: g * _gated_slope(sigmoid(_cubic(x)), _cubic(x, 3)),),
)


GELUS = {"none": gelu, "tanh": tanh_gelu}
"""By the `approximate` option of torch and ONNX."""


def glu(x: Node, axis: int) -> Node:
    half = most(x.shape[axis]) // 2
    return narrow(x, axis, 0, half) * sigmoid(narrow(x, axis, half, half))


def log_softmax(x: Node, axes: Sequence[int]) -> Node:
    peak, rest = log_normaliser(x, axes)
    return x - peak - rest
