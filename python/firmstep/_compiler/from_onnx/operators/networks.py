"""Products, convolutions, pooling, norms and losses."""

import math
from collections.abc import Sequence
from typing import Any

from ...._base.errors import InvalidArgument
from ...graph import Node
from ...layers import norms, pooling
from ...layers.activations import log_softmax
from ...layers.einsum import by_equation
from ...layers.losses import cross_entropy
from ...layers.support import require
from ...primitives.convolution import Margins, convolution
from ...primitives.elementwise import sqrt
from ...primitives.movement import permute
from ...primitives.product import matmul
from ...primitives.statistics import centre, variance
from ...shapes import Ints, broadcast_shapes, full, most
from .table import Call, axis_of, operator

_NOT_FOR_INFERENCE = "its training mode; export the model in evaluation mode"


@operator("MatMul")
def _matmul(a: Node, b: Node, start: Node | None = None) -> Node:
    if a.shape[-1] != b.shape[max(b.rank - 2, 0)]:
        raise InvalidArgument(f"the shapes {a.shape} and {b.shape} do not make a product")
    product = matmul(a, b, start)
    if start and broadcast_shapes(start.shape, product.shape) != product.shape:
        raise InvalidArgument(f"a bias of shape {start.shape} does not fit {product.shape}")
    return product


@operator("Gemm")
def _gemm(
    a: Node,
    b: Node,
    c: Node | None = None,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Node:
    require(b.rank == 2 and (a.rank == 2 or not transA), "transposing more than a matrix")
    a, b = (permute(x, [1, 0]) if flip else x for x, flip in ((a, transA), (b, transB)))
    start = c * beta if c and beta != 1 else c
    return _matmul(a, b, start) if alpha == 1 else _matmul(a, b) * alpha + (start or 0)


@operator("Einsum")
def _einsum(*operands: Node, equation: str) -> Node:
    return by_equation(equation, operands)


# ---- Sliding windows ----


def _each(values: Sequence[int] | None, rank: int, default: int = 1) -> Ints:
    """One for each axis. The default is also the least that makes sense."""
    if values and (len(values) != rank or min(values) < default):
        raise InvalidArgument(f"{values} should be of length {rank}, with none under {default}")
    return tuple(values or [default] * rank)


def _spans(sizes: Ints, dilations: Ints) -> list[int]:
    return [(size - 1) * dilation + 1 for size, dilation in zip(sizes, dilations, strict=True)]


def _halved(totals: Sequence[int], auto_pad: str) -> Margins:
    """SAME_UPPER puts an odd element at the end."""
    pairs = [(total // 2, total - total // 2) for total in totals]
    return tuple(pair if auto_pad == "SAME_UPPER" else (pair[1], pair[0]) for pair in pairs)


def _paired(pads: Sequence[int] | None, rank: int) -> Margins:
    pads = _each(pads, 2 * rank, 0)
    return tuple(zip(pads[:rank], pads[rank:], strict=True))


def _margins(
    x: Node, spans: Sequence[int], strides: Ints, pads: Sequence[int] | None, auto_pad: str
) -> Margins:
    if not auto_pad.startswith("SAME"):
        return _paired(pads, len(spans))
    geometry = zip(full(x.shape[2:]), spans, strides, strict=True)
    totals = [(math.ceil(n / stride) - 1) * stride + span - n for n, span, stride in geometry]
    return _halved([max(total, 0) for total in totals], auto_pad)


def _check_channels(x: Node, weight: Node, channels: int) -> None:
    if x.rank != weight.rank or x.shape[1] != channels:
        raise InvalidArgument(f"a weight of shape {weight.shape} does not fit an input {x.shape}")


@operator("Conv")
def _conv(
    x: Node,
    weight: Node,
    bias: Node | None = None,
    auto_pad: str = "NOTSET",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Node:
    _check_channels(x, weight, most(weight.shape[1]) * group)
    strides, dilations = _each(strides, x.rank - 2), _each(dilations, x.rank - 2)
    margins = _margins(x, _spans(full(weight.shape[2:]), dilations), strides, pads, auto_pad)
    return convolution(x, weight, bias, strides, margins, dilations, group)


@operator("ConvTranspose")
def _conv_transpose(
    x: Node,
    weight: Node,
    bias: Node | None = None,
    auto_pad: str = "NOTSET",
    dilations: Any = None,
    group: int = 1,
    kernel_shape: Any = None,
    output_padding: Any = None,
    output_shape: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Node:
    _check_channels(x, weight, most(weight.shape[0]))
    rank, lengths = x.rank - 2, full(x.shape[2:])
    strides, dilations = _each(strides, rank), _each(dilations, rank)
    require(max(strides) <= 1 << 16, "a stride of over 65,536 here")
    extras, margins = _each(output_padding, rank, 0), _paired(pads, rank)
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape or [n * stride for n, stride in zip(lengths, strides, strict=True)]
        spans = _spans(full(weight.shape[2:]), dilations)
        geometry = zip(lengths, strides, spans, extras, wanted[-rank:], strict=True)
        totals = [(n - 1) * stride + span + extra - end for n, stride, span, extra, end in geometry]
        halves = _halved([max(total, 0) for total in totals], auto_pad)
        margins = tuple((a, total - a) for (a, _), total in zip(halves, totals, strict=True))
    margins = tuple((a, b - extra) for (a, b), extra in zip(margins, extras, strict=True))
    return convolution(x, weight, bias, strides, margins, dilations, group, transposed=True)


def _window(
    x: Node, sizes: Any, strides: Any, pads: Any, dilations: Any, auto_pad: str, ceil_mode: int
) -> pooling.Window:
    sizes, strides, dilations = (_each(given, x.rank - 2) for given in (sizes, strides, dilations))
    spans = _spans(sizes, dilations)
    margins, positions = _margins(x, spans, strides, pads, auto_pad), []
    for n, span, stride, margin in zip(full(x.shape[2:]), spans, strides, margins, strict=True):
        steps = (math.ceil if ceil_mode else math.floor)((n + sum(margin) - span) / stride)
        starts_outside = ceil_mode and steps * stride >= n + margin[0]
        positions.append(steps if starts_outside else steps + 1)
    return pooling.Window(sizes, strides, margins, dilations, tuple(positions))


@operator("MaxPool")
def _max_pool(
    x: Node,
    kernel_shape: Any,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Any = None,
    pads: Any = None,
    storage_order: int = 0,
    strides: Any = None,
) -> Node:
    window = _window(x, kernel_shape, strides, pads, dilations, auto_pad, ceil_mode)
    return pooling.max_pool(x, window)


@operator("AveragePool")
def _average_pool(
    x: Node,
    kernel_shape: Any,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Any = None,
    pads: Any = None,
    strides: Any = None,
) -> Node:
    window = _window(x, kernel_shape, strides, pads, dilations, auto_pad, ceil_mode)
    return pooling.average_pool(x, window, bool(count_include_pad))


# ---- Norms and dropout, which always act as in inference ----


@operator("BatchNormalization")
def _batch_norm(
    x: Node,
    gain: Node,
    bias: Node,
    means: Node,
    variances: Node,
    call: Call,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Node:
    require(not training_mode and call.outputs == 1, _NOT_FOR_INFERENCE)
    require(spatial, "statistics for each position")
    return norms.frozen_norm(x, means, variances, gain, bias, epsilon)


@operator("InstanceNormalization")
def _instance_norm(x: Node, gain: Node, bias: Node, epsilon: float = 1e-5) -> Node:
    return norms.channel_norm(x, range(2, x.rank), gain, bias, epsilon)


@operator("GroupNormalization")
def _group_norm(
    x: Node, gain: Node, bias: Node, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Node:
    require(gain.shape == x.shape[1:2], "a gain for each group; export with opset 21 or later")
    return norms.group_norm(x, num_groups, gain, bias, epsilon)


@operator("LayerNormalization")
def _layer_norm(
    x: Node,
    gain: Node,
    bias: Node | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Node, Node, Node]:
    axes = range(axis_of(x.rank, axis), x.rank)
    result = norms.layer_norm(x, len(axes), gain, bias, epsilon)
    return result, centre(x, axes), 1 / sqrt(variance(x, axes) + epsilon)


@operator("RMSNormalization")
def _rms_norm(
    x: Node, gain: Node, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Node:
    return norms.rms_norm(x, x.rank - axis_of(x.rank, axis), gain, epsilon)


@operator("Dropout", tensors=1)
def _dropout(x: Node, ratio: Any = None, training_mode: Any = False, seed: int = 0) -> Node:
    require(not training_mode or ratio == 0, _NOT_FOR_INFERENCE)
    return x


# ---- Losses, for a model that has its own ----


def _loss(normalised: bool) -> Any:
    def translate(
        x: Node,
        labels: Node,
        weights: Node | None = None,
        ignore_index: Any = math.nan,  # which equals no label
        reduction: str = "mean",
    ) -> tuple[Node, Node]:
        loss = cross_entropy(x, labels, weights, reduction, ignore_index, normalised=normalised)
        return loss, log_softmax(x, [1])

    return translate


operator("SoftmaxCrossEntropyLoss")(_loss(normalised=False))
operator("NegativeLogLikelihoodLoss")(_loss(normalised=True))
