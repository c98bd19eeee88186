"""The executor's elementwise functions, beyond the arithmetic that nodes have as operators."""

import math

import numpy as np

from ..graph import Function, Node, Operand

# The derivatives take (g, y, arguments): the result's gradient, the result, and the arguments.

fused = Function("fused", lambda a, b, c: a * b + c)
less = Function("less", np.less)
at_most = Function("at_most", np.less_equal)
equal = Function("equal", np.equal)
floor = Function("floor", np.floor)
round_to_even = Function("round", np.round)
detach = Function("copy", lambda x: x)

where: Function = Function(
    "where",
    np.where,
    (None, lambda g, y, c, a, b: where(c, g, 0), lambda g, y, c, a, b: where(c, 0, g)),
)
gate = Function("gate", lambda y, g: np.where(y <= 0, 0, g))
relu = Function("relu", lambda x: np.where(x < 0, 0, x), (lambda g, y, x: gate(y, g),))
maximum = Function(
    "maximum",
    np.maximum,
    (lambda g, y, a, b: _share(g, a, b), lambda g, y, a, b: _share(g, b, a)),
)
absolute = Function("absolute", np.abs, (lambda g, y, x: g * sign(x),))
sqrt = Function("sqrt", np.sqrt, (lambda g, y, x: g / (2 * y),))
exp = Function("exp", np.exp, (lambda g, y, x: g * y,))
expm1 = Function("expm1", np.expm1, (lambda g, y, x: g * (y + 1),))
log = Function("log", np.log, (lambda g, y, x: g / x,))
log1p = Function("log1p", np.log1p, (lambda g, y, x: g / (x + 1),))
tanh = Function("tanh", np.tanh, (lambda g, y, x: g * (1 - y * y),))
sigmoid = Function("sigmoid", lambda x: 1 / (1 + np.exp(-x)), (lambda g, y, x: g * ((1 - y) * y),))
erf = Function(
    "erf",
    np.vectorize(math.erf, otypes=[float]),
    (lambda g, y, x: g * (2 / math.sqrt(math.pi)) * exp(-(x * x)),),
)
sin: Function = Function("sin", np.sin, (lambda g, y, x: g * cos(x),))
cos: Function = Function("cos", np.cos, (lambda g, y, x: -g * sin(x),))


def sign(x: Operand) -> Node:
    return less(0, x) - less(x, 0)


def _share(g: Node, own: Node, other: Node) -> Node:
    """As in torch, a tie gives each side half."""
    return where(less(own, other), 0, where(equal(own, other), 0.5 * g, g))
