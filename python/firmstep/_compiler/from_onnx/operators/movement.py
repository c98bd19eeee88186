"""Operators that reshape, cut, join and look up."""

import itertools
import math
from typing import Any

import numpy as np

from ...._base.errors import InvalidArgument
from ...._base.tensors import Array
from ...graph import Node, constant
from ...layers.indexing import (
    arange,
    constant_values,
    gather,
    index_arrays,
    triangle,
    wrap_negative,
)
from ...layers.resampling import pad_from_inside, repeat
from ...layers.support import require
from ...primitives.indexing import index_select
from ...primitives.movement import broadcast, concatenate, narrow, pad, permute, reshape, select
from ...shapes import broadcast_shapes, elements, full, most
from .table import Call, axis_of, operator


@operator("Shape")
def _shape(x: Node, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@operator("Size")
def _size(x: Node) -> Array:
    return np.array(elements(x.shape), np.int64)


@operator("Reshape", tensors=1)
def _reshape(x: Node, shape: list[int], call: Call, allowzero: int = 0) -> Node:
    sizes = [most(x.shape[a]) if n == 0 and not allowzero else n for a, n in enumerate(shape)]
    if sizes[:1] == [call.declared_rows] and x.shape[:1] == (call.rows,):
        sizes[0] = call.rows  # a short batch, in a model that was exported for a fixed one
    if -1 in sizes:
        sizes[sizes.index(-1)] = elements(x.shape) // -math.prod(sizes)
    return reshape(x, sizes)


@operator("Flatten")
def _flatten(x: Node, axis: int = 1) -> Node:
    return reshape(x, (elements(x.shape[:axis]), elements(x.shape[axis:])))


@operator("Squeeze", tensors=1)
def _squeeze(x: Node, axes: list[int] | None = None) -> Node:
    ones = [axis for axis, size in enumerate(x.shape) if size == 1]
    gone = ones if axes is None else [axis_of(x.rank, axis) for axis in np.ravel(axes).tolist()]
    return reshape(x, [size for axis, size in enumerate(x.shape) if axis not in gone])


@operator("Unsqueeze", tensors=1)
def _unsqueeze(x: Node, axes: list[int]) -> Node:
    rank, old = x.rank + np.size(axes), iter(range(x.rank))
    new = [axis_of(rank, axis) for axis in np.ravel(axes).tolist()]
    return permute(x, [None if axis in new else next(old) for axis in range(rank)])


@operator("Transpose")
def _transpose(x: Node, perm: list[int] | None = None) -> Node:
    if perm and sorted(perm) != list(range(x.rank)):
        raise InvalidArgument(f"{perm} is no order of {x.rank} axes")
    return permute(x, perm or range(x.rank)[::-1])


@operator("Expand", tensors=1)
def _expand(x: Node, shape: list[int]) -> Node:
    return broadcast(x, broadcast_shapes(x.shape, tuple(shape)))


@operator("Tile", tensors=1)
def _tile(x: Node, repeats: list[int]) -> Node:
    for axis, times in enumerate(repeats):
        x = repeat(x, axis, times, each=False)
    return x


@operator("Concat")
def _concat(*pieces: Node, axis: int) -> Node:
    axis = axis_of(pieces[0].rank, axis)
    if len({(*x.shape[:axis], None, *x.shape[axis + 1 :]) for x in pieces}) > 1:
        raise InvalidArgument(f"the shapes {[x.shape for x in pieces]} do not join on axis {axis}")
    return concatenate([x for x in pieces if x.shape[axis]], axis)


@operator("Split", tensors=1)
def _split(
    x: Node, split: list[int] | None = None, *, call: Call, axis: int = 0, num_outputs: int = 0
) -> list[Node]:
    length = most(x.shape[axis])
    each = math.ceil(length / call.outputs)
    split = split or [min(each, length - part * each) for part in range(call.outputs)]
    if sum(split) != length:
        raise InvalidArgument(f"the parts {split} do not add up to {length}")
    starts = itertools.accumulate(split, initial=0)
    return [narrow(x, axis, start, size) for start, size in zip(starts, split, strict=False)]


@operator("Slice", tensors=1)
def _slice(
    x: Node,
    starts: list[int],
    ends: list[int],
    axes: list[int] | None = None,
    steps: list[int] | None = None,
) -> Node:
    cuts = starts, ends, axes or range(len(starts)), steps or [1] * len(starts)
    for start, end, axis, step in zip(*cuts, strict=True):
        length = most(x.shape[axis])
        taken = range(length)[max(start, -length) : end : step]
        x = narrow(x, axis, taken.start, len(taken), step if len(taken) > 1 else 1)
    return x


@operator("Pad", tensors=1)
def _pad(
    x: Node,
    pads: list[int],
    value: Any = None,
    axes: list[int] | None = None,
    mode: Any = "constant",
) -> Node:
    margins, half = [(0, 0)] * x.rank, len(pads) // 2
    for axis, before, after in zip(axes or range(x.rank), pads[:half], pads[half:], strict=True):
        margins[axis] = before, after
    if mode == "constant":
        return pad(x, margins, np.ravel(value or 0).item())
    require(mode in ("reflect", "edge", "wrap"), f"the mode {mode}")
    require(min(pads) >= 0, f"negative pads in the mode {mode}")
    return pad_from_inside(x, tuple(margins), mode)


@operator("Gather")
def _gather(x: Node, index: Node, axis: int = 0) -> Node:
    length, fixed = most(x.shape[axis]), constant_values(index)
    if fixed is None:
        return index_select(x, axis, wrap_negative(index, length))
    if not (-length <= fixed.min() and fixed.max() < length):
        raise InvalidArgument(f"an index lies outside the axis, whose size is {length}")
    if fixed.ndim == 0:
        return select(x, axis, int(fixed) % length)
    return index_select(x, axis, constant(fixed % length))


@operator("GatherElements")
def _gather_elements(x: Node, index: Node, axis: int = 0) -> Node:
    return gather(x, axis, wrap_negative(index, most(x.shape[axis])))


@operator("GatherND")
def _gather_nd(x: Node, index: Node, batch_dims: int = 0) -> Node:
    rows = [arange(most(x.shape[a]), index.rank - 2 - a) for a in range(batch_dims)]
    parts = [select(index, -1, part) for part in range(most(index.shape[-1]))]
    return index_arrays(x, dict(enumerate(rows + parts)))


@operator("Trilu", tensors=1)
def _triangle(x: Node, k: Any = None, upper: int = 1) -> Node:
    return triangle(x, np.ravel(k or 0).item(), lower=not upper)


@operator("DepthToSpace")
def _depth_to_space(x: Node, blocksize: int, mode: str = "DCR") -> Node:
    (rows, channels, height, width), n = full(x.shape), blocksize
    depth = channels // n**2
    if mode == "DCR":
        x = permute(reshape(x, (rows, n, n, depth, height, width)), [0, 3, 4, 1, 5, 2])
    else:
        x = permute(reshape(x, (rows, depth, n, n, height, width)), [0, 1, 4, 2, 5, 3])
    return reshape(x, (rows, depth, height * n, width * n))


@operator("SpaceToDepth")
def _space_to_depth(x: Node, blocksize: int, mode: str = "DCR") -> Node:
    (rows, channels, height, width), n = full(x.shape), blocksize
    order = [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4]
    x = permute(reshape(x, (rows, channels, height // n, n, width // n, n)), order)
    return reshape(x, (rows, channels * n * n, height // n, width // n))
