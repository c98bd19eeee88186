"""Normalisation layers. Channels lie along axis 1."""

from collections.abc import Sequence

from ..graph import Node
from ..primitives.elementwise import detach, sqrt
from ..primitives.movement import reshape
from ..primitives.statistics import centre, normalize
from ..shapes import most
from .arithmetic import corrected_variance, mean, square


def per_channel(values: Node, x: Node) -> Node:
    """A vector, shaped to broadcast along the channels of `x`."""
    return reshape(values, (*values.shape, *[1] * (x.rank - 2)))


def _shifted(x: Node, bias: Node | None) -> Node:
    return x + per_channel(bias, x) if bias else x


def channel_norm(
    x: Node, axes: Sequence[int], gain: Node | None, bias: Node | None, eps: float
) -> Node:
    """Batch norm if `axes` has the batch and the lengths, and instance norm if only the lengths."""
    return _shifted(normalize(x, axes, eps, per_channel(gain, x) if gain else 1), bias)


def running_statistics(
    x: Node, axes: Sequence[int], means: Node, variances: Node, momentum: float
) -> tuple[Node, Node]:
    """The new means and variances, after a `channel_norm` over these axes."""

    def moved(old: Node, seen: Node) -> Node:
        seen = seen if 0 in axes else mean(seen, [0])
        return old * (1 - momentum) + detach(reshape(seen, old.shape)) * momentum

    return moved(means, centre(x, axes)), moved(variances, corrected_variance(x, axes, 1))


def frozen_norm(
    x: Node, means: Node, variances: Node, gain: Node | None, bias: Node | None, eps: float
) -> Node:
    scale = (gain or 1) / sqrt(variances + eps)
    return _shifted((x - per_channel(means, x)) * per_channel(scale, x), bias)


def group_norm(x: Node, groups: int, gain: Node | None, bias: Node | None, eps: float) -> Node:
    grouped = reshape(x, (x.shape[0], groups, most(x.shape[1]) // groups, *x.shape[2:]))
    result = reshape(normalize(grouped, range(2, grouped.rank), eps), x.shape)
    return _shifted(result * per_channel(gain, x) if gain else result, bias)


def layer_norm(x: Node, rank: int, gain: Node | None, bias: Node | None, eps: float) -> Node:
    """Over the last `rank` axes."""
    return normalize(x, range(-rank, 0), eps) * (gain or 1) + (bias or 0)


def rms_norm(x: Node, rank: int, gain: Node | None, eps: float) -> Node:
    return x * (1 / sqrt(mean(square(x), range(-rank, 0)) + eps)) * (gain or 1)
