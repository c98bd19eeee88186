"""Views, and the operators that copy or rearrange values without computing any."""

import itertools
from collections.abc import Sequence
from functools import reduce
from typing import Any

from ...graph import Node, Operand, as_node
from ...layers.indexing import diagonal, flip, triangle
from ...layers.resampling import pad_from_inside, repeat
from ...layers.support import require
from ...primitives.elementwise import where
from ...primitives.movement import (
    broadcast,
    concatenate,
    narrow,
    pad,
    permute,
    reshape,
    select,
    stack,
    windows,
)
from ...shapes import elements, full, most
from .call import Call, Rules, cast


def _reshape(x: Node, *_: Any, call: Call) -> Node:
    return x if x.shape == call.shape else reshape(x, call.shape)


def _transpose(x: Node, a: int = 0, b: int = -1) -> Node:
    swap = {a % x.rank: b, b % x.rank: a} if x.rank else {}
    return permute(x, [swap.get(axis, axis) for axis in range(x.rank)])


def _to_the_end(x: Node, *axes: int) -> Node:
    axes = tuple(axis % x.rank for axis in axes)
    return permute(x, [*(axis for axis in range(x.rank) if axis not in axes), *axes])


def _slice(x: Node, axis: int, start: int | None, end: int | None, step: int) -> Node:
    kept = range(most(x.shape[axis]))[start:end:step]
    return x if len(kept) == x.shape[axis] else narrow(x, axis, kept.start, len(kept), step)


def _split(x: Node, sizes: int | Sequence[int], axis: int) -> list[Node]:
    length = most(x.shape[axis])
    starts = (
        range(0, length, sizes)
        if isinstance(sizes, int)
        else itertools.accumulate([0, *sizes[:-1]])
    )
    return [_slice(x, axis, a, b, 1) for a, b in itertools.pairwise([*starts, length])]


def _unfold(x: Node, axis: int, size: int, step: int) -> Node:
    order = [*range(x.rank - 1), x.rank]
    order.insert(axis % x.rank, x.rank - 1)
    return permute(windows(_to_the_end(x, axis), (size,), (step,), (1,)), order)


def _cat(pieces: Sequence[Node], axis: int) -> Node:
    pieces = [piece for piece in pieces if 0 not in piece.shape]
    return concatenate(pieces, axis) if pieces[1:] else pieces[0]


def _roll(x: Node, shifts: Sequence[int], axes: Sequence[int]) -> Node:
    if not axes:
        return reshape(_roll(reshape(x, [elements(x.shape)]), shifts, [0]), x.shape)
    for shift, axis in zip(shifts, axes, strict=True):
        if cut := -shift % most(x.shape[axis]):
            x = concatenate([_slice(x, axis, cut, None, 1), _slice(x, axis, 0, cut, 1)], axis)
    return x


def _repeat(x: Node, counts: Sequence[int]) -> Node:
    x = reshape(x, (1,) * (len(counts) - x.rank) + x.shape)
    for axis, times in enumerate(counts):
        x = repeat(x, axis, times, each=False)
    return x


def _repeat_each(x: Node, times: int, axis: int | None, *, output_size: Any = None) -> Node:
    if axis is None:
        x, axis = reshape(x, [elements(x.shape)]), 0
    return repeat(x, axis, times, each=True)


def _pad(x: Node, sizes: Sequence[int], mode: str, value: float | None, *, call: Call) -> Node:
    margins = tuple(zip(sizes[-2::-2], sizes[::-2], strict=True))
    if mode == "constant":
        return pad(x, margins, call.number(value or 0))
    require(min(sizes) >= 0, f"a negative size in {mode} padding")
    modes: Any = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}
    return pad_from_inside(x, margins, modes[mode])


def _shuffle(x: Node, split: Sequence[int], order: Sequence[int], call: Call) -> Node:
    """Splits the last three axes, reorders the parts, and joins them into the result's shape."""
    parts = reshape(x, (*x.shape[:-3], *split))
    return reshape(_to_the_end(parts, *(x.rank - 3 + axis for axis in order)), call.shape)


def _pixel_shuffle(x: Node, factor: int, *, call: Call) -> Node:
    return _shuffle(x, (call.shape[-3], factor, factor, *full(x.shape[-2:])), (3, 1, 4, 2), call)


def _pixel_unshuffle(x: Node, factor: int, *, call: Call) -> Node:
    height, width = call.shape[-2:]
    return _shuffle(x, (most(x.shape[-3]), height, factor, width, factor), (2, 4, 1, 3), call)


def _channel_shuffle(x: Node, groups: int) -> Node:
    grouped = reshape(x, (x.shape[0], groups, most(x.shape[1]) // groups, *x.shape[2:]))
    return reshape(_transpose(grouped, 1, 2), x.shape)


def _copy(x: Node, source: Operand, *_: Any, call: Call) -> Node:
    return broadcast(cast(source, call.dtypes[1], call.dtype), x.shape)


RULES: Rules = {
    "alias detach clone _to_copy": lambda x: x,
    "view _unsafe_view _reshape_alias reshape flatten.using_ints squeeze unsqueeze": _reshape,
    "expand": lambda x, shape, *, implicit=False, call: broadcast(x, call.shape),
    "permute": permute,
    "t transpose": _transpose,
    "select": lambda x, axis, index: select(x, axis, index % x.shape[axis]),
    "slice": _slice,
    "split split_with_sizes unsafe_split unsafe_split_with_sizes": _split,
    "unbind": lambda x, axis: [select(x, axis, index) for index in range(x.shape[axis])],
    "unfold": _unfold,
    "diagonal": lambda x, offset, a, b: diagonal(_to_the_end(x, a, b), offset),
    "cat": _cat,
    "stack": stack,
    "flip": lambda x, axes: reduce(flip, axes, x),
    "roll": _roll,
    "repeat": _repeat,
    "repeat_interleave.self_int": _repeat_each,
    "pad": _pad,
    "constant_pad_nd": lambda x, sizes, value, *, call: _pad(
        x, sizes, "constant", value, call=call
    ),
    "pixel_shuffle": _pixel_shuffle,
    "pixel_unshuffle": _pixel_unshuffle,
    "channel_shuffle": _channel_shuffle,
    "tril": lambda x, offset: triangle(x, offset, lower=True),
    "triu": lambda x, offset: triangle(x, offset, lower=False),
    "copy fill": _copy,
    "zero": lambda x: broadcast(as_node(0), x.shape),
    "where.self": where,
    "masked_fill": lambda x, mask, value, *, call: where(
        mask, cast(value, call.dtypes[2], call.dtype), x
    ),
}
