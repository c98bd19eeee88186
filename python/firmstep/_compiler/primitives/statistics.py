"""Normalisation and softmax. Their own gradients are cheaper and safer than their parts'."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..graph import Node, Op, Operand, as_node
from ..shapes import Ints, with_ones
from .elementwise import absolute, detach, equal, exp, log, sqrt, where
from .movement import (
    Reshape,
    broadcast,
    count,
    long_axes,
    max_over,
    outer_axis,
    reshape,
    sum_over,
    view,
)


@dataclass(frozen=True)
class Centre(Op):
    """The mean, summed as distances from the first value: data at 1013 ± 1 keeps its digits."""

    axes: Ints

    def gradient(self, node: Node, index: int, g: Node) -> Node:
        (x,) = node.inputs
        return broadcast(g / count(x, self.axes), x.shape)

    def expand(self, node: Node) -> Node:
        (x,) = node.inputs
        last, rest = outer_axis(x.shape, self.axes)
        return _centre(_centre(x, rest), last) if rest else _centre(x, last)


def _centre(x: Node, axes: Ints) -> Node:
    first = view(x, with_ones(x.shape, axes), [(axis, 1) for axis in range(x.rank)])
    return first + sum_over(x - first, axes) / count(x, axes)


@dataclass(frozen=True)
class Variance(Op):
    """The mean square distance from the mean."""

    axes: Ints

    def gradient(self, node: Node, index: int, g: Node) -> Node:
        (x,) = node.inputs
        return (x - centre(x, self.axes)) * (2 * g / count(x, self.axes))

    def expand(self, node: Node) -> Node:
        """The spread within rows plus that between them, so that a row is read while in cache."""
        (x,) = node.inputs
        last, rest = outer_axis(x.shape, self.axes)
        if not rest:
            return _variance(x, last)
        within = sum_over(_variance(x, rest), last) / count(x, last)
        return within + _variance(_centre(x, rest), last)


def _variance(x: Node, axes: Ints) -> Node:
    distance = x - _centre(x, axes)
    return sum_over(distance * distance, axes) / count(x, axes)


def centre(x: Node, axes: Sequence[int]) -> Node:
    axes = long_axes(x, axes)
    return Node(Centre(axes), (x,), with_ones(x.shape, axes)) if axes else x


def variance(x: Node, axes: Sequence[int]) -> Node:
    axes = long_axes(x, axes)
    return Node(Variance(axes), (x,), with_ones(x.shape, axes)) if axes else x - x


@dataclass(frozen=True)
class Normalize(Op):
    """gain * (x - mean) / sqrt(variance + eps), where `gain` does not vary along the axes."""

    axes: Ints
    eps: float

    def _parts(self, x: Node) -> tuple[Node, Node]:
        return x - centre(x, self.axes), 1 / sqrt(variance(x, self.axes) + self.eps)

    def gradient(self, node: Node, index: int, g: Node) -> Node:
        x, gain = node.inputs
        distance, scale = self._parts(x)
        along = sum_over(g * distance, self.axes) * scale
        if index == 1:
            return along
        total, factor = sum_over(g, self.axes), scale * gain
        share = -factor / count(x, self.axes)
        return g * factor + (distance * (along * scale * share) + total * share)

    def expand(self, node: Node) -> Node:
        x, gain = node.inputs
        distance, scale = self._parts(x)
        return distance * (scale * gain)


def normalize(x: Node, axes: Sequence[int], eps: float, gain: Operand = 1) -> Node:
    return Node(Normalize(long_axes(x, axes), eps), (x, as_node(gain)), x.shape)


def group_norm_by_channels(node: Node) -> Node:
    """A group is often too few channels to fill a vector, so this starts from each one's own."""
    op = node.op
    if not (isinstance(op, Normalize) and isinstance(node.inputs[0].op, Reshape)):
        return node
    x, gain = node.inputs[0].inputs[0], node.inputs[1]
    splits_channels = x.rank > 2 and (x.shape[0], x.shape[2:]) == (node.shape[0], node.shape[3:])
    if not splits_channels or gain.rank or op.axes != long_axes(node, range(2, node.rank)):
        return node
    groups, lengths = node.shape[:3], tuple(range(2, x.rank))
    means, variances = (reshape(f(x, lengths), groups) for f in (centre, variance))
    spread = sum_over(variances, [2]) / count(variances, [2]) + variance(means, [2])
    middle, scale = (
        reshape(broadcast(y, groups), with_ones(x.shape, lengths))
        for y in (centre(means, [2]), gain / sqrt(spread + op.eps))
    )
    return reshape((x - middle) * scale, node.shape)


def _peak(x: Node, axes: Ints) -> Node:
    """What to subtract so that exp cannot overflow."""
    peak = max_over(x, axes)
    return where(equal(absolute(peak), math.inf), 0, peak)


@dataclass(frozen=True)
class Softmax(Op):
    """With `safe`, a row that is all minus infinity gives zeros and not NaN, as attention wants."""

    axes: Ints
    safe: bool

    def gradient(self, node: Node, index: int, g: Node) -> Node:
        return node * (g - sum_over(g * node, self.axes))

    def expand(self, node: Node) -> Node:
        (x,) = node.inputs
        powers = exp(x - _peak(x, self.axes))
        total = sum_over(powers, self.axes)
        return powers * (where(equal(total, 0), 0, 1 / total) if self.safe else 1 / total)


def softmax(x: Node, axes: Sequence[int], safe: bool = False) -> Node:
    return Node(Softmax(long_axes(x, axes), safe), (x,), x.shape)


def log_normaliser(x: Node, axes: Sequence[int]) -> tuple[Node, Node]:
    """(peak, rest), whose sum is log(sum(exp(x))). Subtracting each in turn loses no digits."""
    peak = detach(_peak(x, long_axes(x, axes)))  # it cancels out
    return peak, log(sum_over(exp(x - peak), axes))
