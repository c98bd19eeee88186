"""Losses. A `reduction` is "none", "mean" or "sum"."""

from ..._base.errors import InvalidArgument
from ..graph import Node, Operand
from ..primitives.elementwise import absolute, equal, less, log, log1p, where
from ..primitives.indexing import index_select, take
from ..primitives.movement import count, permute, reshape, select, sum_over
from ..primitives.statistics import log_normaliser
from ..shapes import Ints, with_ones
from .activations import log_softmax, softplus
from .arithmetic import Formula, clamp, square
from .norms import per_channel

NAMED_LOSSES = ("cross_entropy", "binary_cross_entropy", "mse", "l1")


def reduced(losses: Node, reduction: str, weights: Node | None = None) -> Node:
    """A mean divides by the sum of `weights`, or else by the number of losses."""
    if reduction == "none":
        return losses
    axes = range(losses.rank)
    total = sum_over(losses, axes)
    if reduction == "mean":
        total /= sum_over(weights, axes) if weights else count(losses, axes)
    return reshape(total, ())


def smooth_l1(difference: Node, beta: float) -> Node:
    size = absolute(difference)
    if not beta:
        return size
    return where(less(size, beta), square(difference) * (0.5 / beta), size - 0.5 * beta)


def binary_cross_entropy_of_logits(x: Node, target: Node, positive_weight: Node | None) -> Node:
    weight: Operand = (positive_weight - 1) * target + 1 if positive_weight else 1
    return (1 - target) * x + weight * softplus(-x)


def _at_least(x: Node, low: float) -> Node:
    return clamp(x, low, None)


binary_cross_entropy = Formula(  # of probabilities, with torch's bounds
    "binary cross entropy",
    lambda p, t: (t - 1) * _at_least(log1p(-p), -100) - t * _at_least(log(p), -100),
    (
        lambda g, y, p, t: g * (p - t) / _at_least((1 - p) * p, 1e-12),
        lambda g, y, p, t: g * (log1p(-p) - log(p)),
    ),
)


def cross_entropy(
    x: Node,
    labels: Node,
    weights: Node | None,
    reduction: str,
    ignored_label: int,
    smoothing: float = 0,
    normalised: bool = False,
) -> Node:
    """The classes lie along axis 1. `x` holds logits or, if `normalised`, log-probabilities."""
    labels = permute(labels, [0, None, *range(1, labels.rank)])
    ignored = equal(labels, ignored_label)
    labels = where(ignored, 0, labels)
    peak, rest = (0, 0) if normalised else log_normaliser(x, [1])
    weight = index_select(weights, 0, labels) if weights else 1
    losses = (peak - take(x, 1, labels) + rest) * weight
    if smoothing:
        every = (peak - x + rest) * (per_channel(weights, x) if weights else 1)
        losses = losses * (1 - smoothing) + sum_over(every, [1]) * (smoothing / count(x, [1]))
    losses, shares = (select(where(ignored, 0, value), 1, 0) for value in (losses, weight))
    return reduced(losses, reduction, shares)


def soft_cross_entropy(
    x: Node, probabilities: Node, weights: Node | None, reduction: str, smoothing: float
) -> Node:
    targets = probabilities * (1 - smoothing) + smoothing / count(x, [1])
    terms = log_softmax(x, [1]) * targets * (per_channel(weights, x) if weights else 1)
    return reduced(-select(sum_over(terms, [1]), 1, 0), reduction)


def class_axis(logits: Ints, targets: Ints, are_labels: bool) -> int:
    """Which axis of the logits holds the classes: the second, or the last."""
    shapes = f"logits of shape {logits} and targets of shape {targets}"
    axes = {1, len(logits) - 1} if len(logits) > 1 else set()
    if are_labels:
        fit = [a for a in axes if targets in (logits[:a] + logits[a + 1 :], with_ones(logits, [a]))]
    else:
        fit = list(axes) if targets == logits else []
    if not fit:
        raise InvalidArgument(
            f"cross_entropy cannot pair {shapes}; give whole-number labels, in the shape of the "
            "logits less the axis of classes, or probabilities, in the shape of the logits"
        )
    if len(fit) > 1:
        raise InvalidArgument(
            f"with {shapes}, the classes could be axis 1 or the last; compute the loss in the model"
        )
    if logits[fit[0]] == 1:
        raise InvalidArgument("cross_entropy over one class is always 0; use binary_cross_entropy")
    return fit[0]


def check_targets(loss: str, outputs: Ints, targets: Ints) -> None:
    """Each output needs a target of its own. Only axes of size 1 may differ."""
    if [n for n in outputs if n != 1] != [n for n in targets if n != 1]:
        raise InvalidArgument(
            f"{loss} needs targets in the output's shape {outputs}, not {targets}"
        )
