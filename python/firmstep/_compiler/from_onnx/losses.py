"""Puts a loss on a model's output, which in an inference graph is often a probability already."""

import math
import operator
from collections.abc import Mapping
from typing import Any

from ..._base.errors import InvalidArgument
from ..graph import (
    Constant,
    Input,
    Node,
    Op,
    add,
    divide,
    multiply,
    nodes_of,
    scalar_value,
    subtract,
)
from ..layers import losses
from ..layers.activations import log_softmax, softplus
from ..layers.arithmetic import clamp, square
from ..layers.indexing import one_hot
from ..primitives.elementwise import absolute, log, sigmoid, where
from ..primitives.movement import Assemble, Reduce, Reshape, View, permute, reshape
from ..primitives.statistics import Softmax
from ..shapes import elements, full
from ..simplify import LARGE

_ARITHMETIC: dict[Op, Any] = {add: operator.add, multiply: operator.mul, divide: operator.truediv}
_TINY = 1e-30


def own_loss(output: Node, runs: int) -> Node:
    """A model that was exported for one row is run once for each, and its losses are averaged."""
    if elements(output.shape) != runs:
        raise InvalidArgument(
            f"the model's first output has the shape {output.shape}, so it is no loss; "
            f"give loss=, as one of {', '.join(losses.NAMED_LOSSES)}"
        )
    return losses.reduced(output, "mean")


def named_loss(name: str, output: Node, targets: Node) -> Node:
    if name == "cross_entropy":
        return _cross_entropy(output, targets)
    losses.check_targets(name, full(output.shape), full(targets.shape))
    targets = reshape(targets, output.shape)
    if name != "binary_cross_entropy":
        each = (square if name == "mse" else absolute)(output - targets)
    elif _logarithm(output) and not _before_sigmoid(output):
        each = losses.binary_cross_entropy(output, targets)
    else:
        logits = _before_sigmoid(output) or output
        each = losses.binary_cross_entropy_of_logits(logits, targets, None)
    return losses.reduced(each, "mean")


def holds_probabilities(output: Node) -> bool:
    return _logarithm(output) is not None


def _cross_entropy(output: Node, targets: Node) -> Node:
    """Logarithms of probabilities serve as logits, so a final LogSoftmax needs no care."""
    are_labels = isinstance(targets.op, Input) and targets.op.dtype == "int64"
    axis = losses.class_axis(full(output.shape), full(targets.shape), are_labels)
    order = [0, axis, *(a for a in range(1, output.rank) if a != axis)]
    logits = permute(_logarithm(output) or output, order)
    if are_labels:
        targets = reshape(targets, logits.shape[:1] + logits.shape[2:])
    if _before_sigmoid(output):
        if output.shape[1:] != (2,):
            raise InvalidArgument(
                "the model ends in a Sigmoid, which scores each class by itself; "
                "use binary_cross_entropy, with a target of 0 or 1 for each class"
            )
        # scikit-learn's two classes have mirrored weights, and this keeps them so.
        wanted = one_hot(targets, 2) if are_labels else targets
        return named_loss("binary_cross_entropy", output, wanted)
    if are_labels:
        return losses.cross_entropy(logits, targets, None, "mean", ignored_label=-100)
    return losses.soft_cross_entropy(logits, permute(targets, order), None, "mean", 0)


def _before_sigmoid(x: Node) -> Node | None:
    """The z for which `x` is sigmoid(z), if the graph shows one."""
    if isinstance(x.op, View | Reshape):
        inner = _before_sigmoid(x.inputs[0])
        return inner and Node(x.op, (inner,), x.shape)
    if x.op == subtract and scalar_value(x.inputs[0]) == 1:
        inner = _before_sigmoid(x.inputs[1])
        return inner and -inner
    return x.inputs[0] if x.op == sigmoid else None


def _logarithm(x: Node) -> Node | None:
    """The logarithm of `x` if it holds probabilities. It stays finite where they round to 0."""
    if logits := _before_sigmoid(x):
        return -softplus(-logits)
    if isinstance(x.op, Softmax):
        return log_softmax(x.inputs[0], x.op.axes)
    if _only_moves(x.op):
        inner = [found for piece in x.inputs if (found := _logarithm(piece))]
        return Node(x.op, tuple(inner), x.shape) if len(inner) == len(x.inputs) else None
    is_normalised = x.op == divide and not isinstance(x.inputs[1].op, Constant)
    if is_normalised and (numerator := _logarithm(x.inputs[0])):
        return numerator - log(x.inputs[1])
    low, high = _bounds(x)
    return log(clamp(x, _TINY, None)) if low >= 0 and high <= 1 + 1e-6 else None


def _only_moves(op: Op) -> bool:
    """Unlike padding, it adds no values of its own."""
    return isinstance(op, View | Reshape) or (isinstance(op, Assemble) and not op.has_gaps)


def _bounds(x: Node) -> tuple[float, float]:
    """The least and most that `x` can be. They show that an average, say, is a probability."""
    known: dict[Node, tuple[float, float]] = {}
    for node in nodes_of([x]):
        known[node] = _bounds_given(node, known)
    return known[x]


def _bounds_given(x: Node, known: Mapping[Node, tuple[float, float]]) -> tuple[float, float]:
    op, unknown = x.op, (-math.inf, math.inf)
    if isinstance(op, Constant) and 0 < op.values.size <= LARGE:
        return float(op.values.min()), float(op.values.max())
    if isinstance(op, Softmax) or op == sigmoid or (op == divide and _is_sum_of(*x.inputs)):
        return 0, 1
    if op not in (*_ARITHMETIC, where) and not (_only_moves(op) or isinstance(op, Reduce)):
        return unknown
    parts = []
    for part in x.inputs[1:] if op == where else x.inputs:
        parts.append(known[part])
        if parts[-1] == unknown or (op == divide and parts[1:] and parts[1][0] <= 0):
            return unknown
    if op in _ARITHMETIC:
        ends = [_ARITHMETIC[op](a, b) for a in parts[0] for b in parts[1]]
    else:
        is_sum = isinstance(op, Reduce) and op.mode == "sum"
        terms = elements(x.inputs[0].shape) // elements(x.shape) if is_sum else 1
        ends = [end * terms for part in parts for end in part]
    return min(ends), max(ends)


def _is_sum_of(x: Node, total: Node) -> bool:
    """Whether `total` is the sum of `x`, as in a softmax. Either may have an epsilon added."""
    if isinstance(total.op, Reduce) and total.op.mode == "sum":
        return total.inputs[0] in (x, *(x.inputs if x.op == add else ()))
    is_guarded = total.op == add or isinstance(total.op, View)
    return is_guarded and any(_is_sum_of(x, part) for part in total.inputs)
