"""The layers and losses of torch.nn."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from ...._base.tensors import Array
from ...graph import Node
from ...layers import losses, norms, pooling, resampling
from ...layers.arithmetic import norm, square
from ...layers.attention import attention, is_causal
from ...layers.recurrent import Cell, recurrent
from ...primitives.convolution import convolution
from ...primitives.elementwise import where
from ...primitives.movement import filled, pad, permute, reshape, select, windows
from ...shapes import Ints, most
from .call import Call, Rule, Rules, each

Sizes = Sequence[int]
_REDUCTIONS = ("none", "mean", "sum")


def _convolution(
    x: Node,
    weight: Node,
    bias: Node | None,
    strides: Sizes,
    padding: Sizes,
    dilations: Sizes,
    transposed: bool,
    extra: Sizes,
    groups: int,
) -> Node:
    rank = x.rank - 2
    margins = tuple((p, p - e) for p, e in zip(each(padding, rank), each(extra, rank), strict=True))
    geometry = each(strides, rank), margins, each(dilations, rank)
    return convolution(x, weight, bias, *geometry, groups, transposed)


# ---- Pooling and resizing, over the last `rank` axes ----


def _window(
    rank: int, call: Call, sizes: Sizes, strides: Sizes, padding: Sizes, dilations: Sizes = (1,)
) -> pooling.Window:
    margins = tuple((p, p) for p in each(padding, rank))
    steps = each(strides or sizes, rank)
    return pooling.Window(
        each(sizes, rank), steps, margins, each(dilations, rank), call.shape[-rank:]
    )


def _max_pool(rank: int, x: Node, *geometry: Any, call: Call) -> Node:
    return pooling.max_pool(x, _window(rank, call, *geometry[:4]))


def _average_pool(rank: int, x: Node, *geometry: Any, call: Call) -> Node:
    window = _window(rank, call, *geometry[:3])
    divisor: int | None = geometry[5] if rank > 1 else None
    if divisor:
        return pooling.sum_pool(x, window) / divisor
    return pooling.average_pool(x, window, with_margins=geometry[4])


def _image_to_patches(x: Node, sizes: Sizes, *geometry: Sizes, call: Call) -> Node:
    """The result has a column for each patch, as from `F.unfold`."""
    dilations, padding, strides = geometry
    seen = windows(pad(x, [(p, p) for p in padding]), (*sizes,), (*strides,), (*dilations,))
    return reshape(permute(seen, [*range(x.rank - 2), -2, -1, -4, -3]), call.shape)


def _patches_to_image(x: Node, _: Sizes, sizes: Sizes, *geometry: Sizes, call: Call) -> Node:
    """Adds each patch to its place, which is what the gradient of a sliding window does."""
    dilations, padding, strides = geometry
    image = pad(filled(call.shape, 0), [(p, p) for p in padding])
    seen = windows(image, (*sizes,), (*strides,), (*dilations,))
    patches = reshape(x, (*seen.shape[:-4], *seen.shape[-2:], *seen.shape[-4:-2]))
    added = seen.op.gradient(seen, 0, permute(patches, [*range(image.rank - 2), -2, -1, -4, -3]))
    assert added
    return pad(added, [(-p, -p) for p in padding])


def _resize(
    x: Node, shape: Ints, factors: Sequence[float] | None, along: Callable[..., Node], *how: Any
) -> Node:
    """Torch finds each source in float32, and so must we, to round to the same neighbour."""
    for axis in range(2, x.rank):
        old, new = most(x.shape[axis]), shape[axis]
        step = np.float32(1 / factors[axis - 2]) if factors else np.float32(old) / np.float32(new)
        x = along(x, axis, np.arange(new, dtype=np.float32), step, *how)
    return x


def _nearest(x: Node, axis: int, places: Array, step: Array, shift: float) -> Node:
    """Where the size stays or doubles, torch's plain mode ignores the scale factor."""
    if not shift and (ratio := len(places) / most(x.shape[axis])) in (1, 2):
        step = np.array(1 / ratio)
    return resampling.nearest(x, axis, (places + shift) * step)


def _linear(x: Node, axis: int, places: Array, step: Array, align_corners: bool) -> Node:
    old, new = most(x.shape[axis]), len(places)
    if old == new:
        return x
    sources = np.linspace(0, old - 1, new) if align_corners else (places + 0.5) * step - 0.5
    return resampling.interpolate(x, axis, sources)


# ---- Norms ----


def _channel_norm(
    over_batch: bool,
    x: Node,
    gain: Node | None,
    bias: Node | None,
    means: Node | None,
    variances: Node | None,
    training: bool,
    momentum: float,
    eps: float,
    _: bool,
) -> list[Node]:
    """The result, then the new values of any running statistics."""
    axes = [*[0] * over_batch, *range(2, x.rank)]
    if means and variances and not training:
        return [norms.frozen_norm(x, means, variances, gain, bias, eps)]
    result = norms.channel_norm(x, axes, gain, bias, eps)
    if means and variances:
        return [result, *norms.running_statistics(x, axes, means, variances, momentum)]
    return [result]


def _rms_norm(x: Node, shape: Sizes, gain: Node | None, eps: float | None) -> Node:
    return norms.rms_norm(
        x, len(shape), gain, torch.finfo(torch.float32).eps if eps is None else eps
    )


def _weight_norm(direction: Node, length: Node, _: int) -> Node:
    axes = [a for a in range(direction.rank) if not length.rank or length.shape[a] == 1]
    return direction * (length / norm(direction, axes, 2))


# ---- Sequences ----


def _attention(
    q: Node,
    k: Node,
    v: Node,
    mask: Node | None,
    rate: float,
    causal: bool,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
    call: Call,
) -> Node:
    if mask and call.dtypes[3] == torch.bool and is_causal(mask):  # as transformers spells it out
        mask, causal = None, True
    bias = where(mask, 0, -np.inf) if mask and call.dtypes[3] == torch.bool else mask
    scale = most(q.shape[-1]) ** -0.5 if scale is None else scale
    return attention(q, k, v, bias, scale, causal, lambda x: call.random.dropout(x, rate))


def _recurrent(
    kind: str,
    x: Node,
    initial: Node | list[Node],
    weights: list[Node],
    has_biases: bool,
    layers: int,
    rate: float,
    training: bool,
    bidirectional: bool,
    batch_first: bool,
    *,
    call: Call,
) -> tuple[Node, ...]:
    directions = 1 + bidirectional
    count = len(weights) // (layers * directions)
    groups = [weights[start : start + count] for start in range(0, len(weights), count)]
    cells = [
        Cell(kind, *own) if has_biases else Cell(kind, own[0], own[1], None, None, *own[2:])
        for own in groups
    ]
    return recurrent(
        x,
        int(batch_first),
        [cells[start : start + directions] for start in range(0, len(cells), directions)],
        initial if isinstance(initial, list) else [initial],
        lambda x: call.random.dropout(x, rate if training else 0),
    )


def _cell(kind: str, x: Node, hidden: Node | list[Node], *weights: Any) -> tuple[Node, ...]:
    cell = Cell(kind, *weights)
    return cell.step(
        cell.project_input(x), tuple(hidden) if isinstance(hidden, list) else (hidden,)
    )


# ---- Losses ----


def _cross_entropy(
    normalised: bool,
    x: Node,
    target: Node,
    weights: Node | None,
    reduction: int,
    ignored_label: int,
    smoothing: float = 0,
) -> Node:
    how, is_single = _REDUCTIONS[reduction], x.rank == 1
    if is_single:
        x, target = permute(x, [None, 0]), permute(target, [None, *range(target.rank)])
    if target.rank == x.rank:
        loss = losses.soft_cross_entropy(x, target, weights, how, smoothing)
    else:
        loss = losses.cross_entropy(x, target, weights, how, ignored_label, smoothing, normalised)
    return select(loss, 0, 0) if is_single and loss.rank else loss


def _distance(loss: Callable[..., Node]) -> Rule:
    return lambda x, target, reduction, *size: losses.reduced(
        loss(x - target, *size), _REDUCTIONS[reduction]
    )


def _weighted(loss: Callable[..., Node]) -> Rule:
    return lambda x, target, weight, *rest: losses.reduced(
        loss(x, target, *rest[:-1]) * (weight or 1), _REDUCTIONS[rest[-1]]
    )


RULES: Rules = {
    "convolution": _convolution,
    **{f"max_pool{rank}d": partial(_max_pool, rank) for rank in (1, 2, 3)},
    **{f"avg_pool{rank}d": partial(_average_pool, rank) for rank in (1, 2, 3)},
    "adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d": lambda x, sizes: (
        pooling.adaptive_average_pool(x, tuple(sizes))
    ),
    "adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d": lambda x, sizes: (
        pooling.adaptive_max_pool(x, tuple(sizes)),
        None,  # the indices
    ),
    "im2col": _image_to_patches,
    "col2im": _patches_to_image,
    "upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec": (
        lambda x, _, factors, *, call: _resize(x, call.shape, factors, _nearest, 0)
    ),
    "_upsample_nearest_exact1d.vec _upsample_nearest_exact2d.vec _upsample_nearest_exact3d.vec": (
        lambda x, _, factors, *, call: _resize(x, call.shape, factors, _nearest, 0.5)
    ),
    "upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec": (
        lambda x, _, corners, factors, *, call: _resize(x, call.shape, factors, _linear, corners)
    ),
    "batch_norm": partial(_channel_norm, True),
    "instance_norm": partial(_channel_norm, False),
    "layer_norm": lambda x, shape, gain, bias, eps, _: norms.layer_norm(
        x, len(shape), gain, bias, eps
    ),
    "group_norm": lambda x, groups, gain, bias, eps, _: norms.group_norm(
        x, groups, gain, bias, eps
    ),
    "_weight_norm": _weight_norm,
    "rms_norm": _rms_norm,
    "scaled_dot_product_attention": _attention,
    "gru.input": partial(_recurrent, "gru"),
    "lstm.input": partial(_recurrent, "lstm"),
    "rnn_tanh.input": partial(_recurrent, "tanh"),
    "rnn_relu.input": partial(_recurrent, "relu"),
    "gru_cell": partial(_cell, "gru"),
    "lstm_cell": partial(_cell, "lstm"),
    "rnn_tanh_cell": partial(_cell, "tanh"),
    "rnn_relu_cell": partial(_cell, "relu"),
    "cross_entropy_loss": partial(_cross_entropy, False),
    "nll_loss_nd": partial(_cross_entropy, True),
    "binary_cross_entropy": _weighted(losses.binary_cross_entropy),
    "binary_cross_entropy_with_logits": _weighted(losses.binary_cross_entropy_of_logits),
    "mse_loss": _distance(square),
    "smooth_l1_loss": _distance(losses.smooth_l1),
    "huber_loss": _distance(lambda difference, delta: losses.smooth_l1(difference, delta) * delta),
}
