"""Convolutions of any rank, and their gradients, as products over sliding windows."""

import itertools
import math
from dataclasses import dataclass, replace

from ..graph import Node, Op
from ..shapes import Ints, Shape, full, most
from .movement import assemble, filled, narrow, pad, permute, placed, reshape, windows
from .product import einsum

Margins = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class Convolution(Op):
    """Of (batch, channels, *lengths) with (outputs, channels / groups, *sizes), plus any bias.

    The transposed one is the gradient of that: it runs from the outputs back to the channels.
    """

    strides: Ints
    margins: Margins
    dilations: Ints
    groups: int
    transposed: bool = False

    def gradient(self, node: Node, index: int, g: Node) -> Node:
        x, weight = node.inputs[:2]
        if index == 0:
            return Node(replace(self, transposed=not self.transposed), (g, weight), x.shape)
        if index == 1:
            return self._weight_gradient(*((g, x) if self.transposed else (x, g)), weight.shape)
        return g

    def expand(self, node: Node) -> Node:
        x, weight, *bias = node.inputs
        if self.transposed:
            result = self._backwards(x, weight, full(node.shape[2:]))
            return result + bias[0] if bias else result
        weight = _grouped(weight, 0, self.groups)
        start = reshape(bias[0], weight.shape[:2]) if bias else None
        return self._apply(self._patches(x, full(weight.shape[3:])), weight, start)

    def _patches(self, x: Node, sizes: Ints) -> Node:
        """What each position sees: (batch, *positions, group, *sizes, channel)."""
        padded = _grouped(pad(x, self.margins), 1, self.groups)
        seen, rank = windows(padded, sizes, self.strides, self.dilations), len(sizes)
        return permute(seen, [0, *range(3, 3 + rank), 1, *range(3 + rank, 3 + 2 * rank), 2])

    def _labels(self) -> tuple[list[str], list[str]]:
        ranks = range(len(self.strides))
        return [f"position {i}" for i in ranks], [f"tap {i}" for i in ranks]

    def _apply(self, patches: Node, weight: Node, start: Node | None = None) -> Node:
        """`weight` is (group, output, channel, *sizes). The result lies with its channels last."""
        positions, taps = self._labels()
        result = einsum(
            ["batch", *positions, "group", *taps, "channel"],
            patches,
            ["group", "output", "channel", *taps],
            weight,
            ["batch", *positions, "group", "output"],
            start,
        )
        result = reshape(result, (*result.shape[:-2], math.prod(full(result.shape[-2:]))))
        return permute(result, [0, -1, *range(1, result.rank - 1)])

    def _weight_gradient(self, x: Node, g: Node, shape: Shape) -> Node:
        positions, taps = self._labels()
        result = einsum(
            ["batch", *positions, "group", *taps, "channel"],
            self._patches(x, full(shape[2:])),
            ["batch", "group", "output", *positions],
            _grouped(g, 1, self.groups),
            [*taps, "channel", "group", "output"],
        )
        result = reshape(result, (*result.shape[:-2], shape[0]))
        return permute(result, [-1, -2, *range(len(taps))])

    def _backwards(self, g: Node, weight: Node, lengths: Ints) -> Node:
        """With a stride of s, every s-th element of the result meets the same taps. Each such
        phase is an ordinary convolution with those taps alone, so no zeros are multiplied."""
        shape = (g.shape[0], most(weight.shape[1]) * self.groups, *lengths)
        geometry = zip(
            lengths, full(weight.shape[2:]), self.strides, self.margins, self.dilations, strict=True
        )
        phases = [_phases(n, size, s, before, d) for n, size, s, (before, _), d in geometry]
        if not all(phases):
            return filled(shape, 0)
        margins = [
            (max(0, *(-p.first_seen for p in axis)), max(0, *(p.last_seen + 1 - n for p in axis)))
            for axis, n in zip(phases, full(g.shape[2:]), strict=True)
        ]
        padded, grouped = pad(g, margins), _grouped(weight, 0, self.groups)
        pieces = []
        for phase in itertools.product(*phases):
            seen, taps = padded, permute(grouped, [0, 2, 1, *range(3, grouped.rank)])
            for axis, (p, (before, _)) in enumerate(zip(phase, margins, strict=True), 2):
                seen = narrow(seen, axis, p.first_seen + before, p.last_seen - p.first_seen + 1)
                taps = narrow(taps, axis + 1, p.taps[0], len(p.taps), p.taps.step)
            ones, dilations = (1,) * len(phase), tuple(p.dilation for p in phase)
            plain = Convolution(ones, ((0, 0),) * len(phase), dilations, self.groups)
            patches = plain._patches(seen, full(taps.shape[3:]))
            starts = (0, 0, *(p.start for p in phase))
            pieces.append(placed(plain._apply(patches, taps), starts, (1, 1, *self.strides)))
        return pieces[0][1] if pieces[0][1].shape == shape else assemble(shape, pieces)


@dataclass(frozen=True)
class _Phase:
    """Along one axis: `count` results from `start` on, and the taps and inputs that they meet."""

    start: int
    count: int
    taps: range
    dilation: int
    first_seen: int

    @property
    def last_seen(self) -> int:
        return self.first_seen + self.count - 1 + (len(self.taps) - 1) * self.dilation


def _phases(length: int, size: int, stride: int, before: int, dilation: int) -> list[_Phase]:
    phases, common = [], math.gcd(stride, dilation)
    for start in range(min(stride, length)):
        met = [tap for tap in range(size) if (start + before - tap * dilation) % stride == 0]
        if met:
            taps = range(met[-1], -1, -stride // common)
            first_seen = (start + before - met[-1] * dilation) // stride
            count = len(range(start, length, stride))
            phases.append(_Phase(start, count, taps, dilation // common, first_seen))
    return phases


def _grouped(x: Node, axis: int, groups: int) -> Node:
    return reshape(
        x, (*x.shape[:axis], groups, most(x.shape[axis]) // groups, *x.shape[axis + 1 :])
    )


def convolution(
    x: Node,
    weight: Node,
    bias: Node | None,
    strides: Ints,
    margins: Margins,
    dilations: Ints,
    groups: int,
    transposed: bool = False,
) -> Node:
    """`margins` is the padding (before, after) of each length, and the weight lies as in torch.

    A transposed convolution cuts its margins off the result, so output padding lowers `after`.
    """
    lengths = []
    geometry = full(x.shape[2:]), full(weight.shape[2:]), strides, margins, dilations
    for length, size, stride, margin, dilation in zip(*geometry, strict=True):
        span = (size - 1) * dilation + 1 - sum(margin)
        lengths.append(
            (length - 1) * stride + span if transposed else (length - span) // stride + 1
        )
    channels = most(weight.shape[1]) * groups if transposed else weight.shape[0]
    inputs = (x, weight, reshape(bias, (channels, *[1] * len(lengths)))) if bias else (x, weight)
    op = Convolution(strides, margins, dilations, groups, transposed)
    return Node(op, inputs, (x.shape[0], channels, *lengths))
