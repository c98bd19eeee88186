"""Dropout and other random values."""

from typing import Any

from ...graph import Node, Operand
from ...primitives.elementwise import detach, less
from .call import Call, Rules


def _dropout(x: Node, rate: float, training: bool, *, call: Call) -> Node:
    return call.random.dropout(x, rate if training else 0)


def _channel_dropout(x: Node, rate: float, training: bool, *, call: Call) -> Node:
    return call.random.dropout(x, rate if training else 0, (*x.shape[:2], *[1] * (x.rank - 2)))


def _normal(mean: Operand, deviation: Operand, *_: Any, call: Call) -> Node:
    """As in torch, no gradient reaches the mean or the deviation."""
    return detach(call.random.normal(call.shape) * deviation + mean)


def _bernoulli(x: Node, chance: Operand | None = None, *, call: Call) -> Node:
    return less(call.random.uniform(call.shape), x if chance is None else chance)


RULES: Rules = {
    "dropout": _dropout,
    "feature_dropout": _channel_dropout,
    "rand rand_like": lambda _, *, call: call.random.uniform(call.shape),
    "randn randn_like": lambda _, *, call: call.random.normal(call.shape),
    "uniform": lambda _, low, high, *, call: call.random.uniform(call.shape) * (high - low) + low,
    "normal.default": lambda _, mean, deviation, *, call: _normal(mean, deviation, call=call),
    "normal": _normal,
    "bernoulli": _bernoulli,
}
