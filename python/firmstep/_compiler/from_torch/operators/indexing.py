"""Lookups, and writes at indices."""

from collections.abc import Sequence

import numpy as np
import torch

from ...._base.errors import InvalidArgument
from ...._tracing.layers import SHAPE_FROM_DATA
from ...graph import Node, Operand, constant
from ...layers import indexing
from ...layers.indexing import (
    INTEGER_LIMIT,
    arange,
    constant_values,
    gather,
    index_arrays,
    scatter_add,
    wrap_negative,
)
from ...layers.support import require
from ...primitives.elementwise import maximum, where
from ...primitives.indexing import index_select
from ...primitives.movement import assemble, broadcast, filled, narrow, permute, placed, reshape
from ...shapes import elements, full, most
from .call import Call, Rules

_MASKS = (torch.bool, torch.uint8)


def _arrays(indices: Sequence[Node | None], call: Call) -> dict[int, Node]:
    """By axis. A constant mask becomes the indices at which it is true."""
    found: list[Node | None] = []
    for index, dtype in zip(indices, call.dtypes[1], strict=True):
        if index is None or dtype not in _MASKS:
            found.append(index)
        elif (mask := constant_values(index)) is None:
            raise InvalidArgument(f"in indexing with a mask, {SHAPE_FROM_DATA}")
        else:
            found += map(constant, np.nonzero(mask))
    return {axis: index for axis, index in enumerate(found) if index}


def _embedding(table: Node, indices: Node, padding: int, by_frequency: bool, sparse: bool) -> Node:
    require(not by_frequency, "an embedding with scale_grad_by_freq")
    return indexing.embedding(table, indices, padding if padding >= 0 else None)


def _one_hot(labels: Node, classes: int) -> Node:
    require(classes > 0, "one_hot without num_classes")
    return indexing.one_hot(labels, classes)


def _scatter_add(x: Node, axis: int, index: Node, values: Operand) -> Node:
    """`index` may be shorter than `x` and `values`."""
    values = values if isinstance(values, Node) else filled(index.shape, values)
    for other, size in enumerate(index.shape):
        values = values if size == values.shape[other] else narrow(values, other, 0, most(size))
    shape = tuple(x.shape[a] if a == axis % x.rank else n for a, n in enumerate(index.shape))
    added = scatter_add(shape, axis, index, values)
    return x + (added if shape == x.shape else assemble(x.shape, [placed(added, [0] * x.rank)]))


def _scatter(x: Node, axis: int, index: Node, values: Operand, *, call: Call) -> Node:
    """Torch leaves open which of several values for one place wins. Here they are averaged."""
    hits = _scatter_add(filled(x.shape, 0), axis, index, 1)
    if not isinstance(values, Node):
        return where(hits, call.number(values), x)
    return where(hits, _scatter_add(filled(x.shape, 0), axis, index, values) / maximum(hits, 1), x)


def _along(index: Node, axis: int, shape: Sequence[int]) -> Node:
    """A vector of indices, the same for every position on the other axes."""
    sizes = [size if a == axis % len(shape) else 1 for a, size in enumerate(shape)]
    return broadcast(reshape(index, sizes), tuple(shape))


def _index_add(x: Node, axis: int, index: Node, values: Node, *, alpha: float = 1) -> Node:
    return _scatter_add(x, axis, _along(index, axis, full(values.shape)), values * alpha)


def _index_put(
    x: Node, indices: Sequence[Node | None], values: Node, accumulate: bool, *, call: Call
) -> Node:
    (axis, index), *others = [(axis, index) for axis, index in enumerate(indices) if index]
    after = x.rank - axis - index.rank
    if not others and call.dtypes[1][axis] in _MASKS and values.rank <= after:
        mask = permute(index, [*range(index.rank), *[None] * after])
        return where(mask, x + values if accumulate else values, x)
    arrays = _arrays(indices, call)
    if len(arrays) == 1 and arrays[axis].rank == 1:
        index = wrap_negative(arrays[axis], most(x.shape[axis]))
        shape = full((*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]))
        arguments = x, axis, _along(index, axis, shape), broadcast(values, shape)
    else:  # the same indices, in a table of positions, give the place of each value
        require(
            elements(x.shape) <= INTEGER_LIMIT,
            "assigning through several indices into 2^24 elements",
        )
        places = index_arrays(reshape(arange(elements(x.shape)), x.shape), arrays)
        arguments = _flat(x), 0, _flat(places), _flat(broadcast(values, places.shape))
    result = _scatter_add(*arguments) if accumulate else _scatter(*arguments, call=call)
    return reshape(result, x.shape)


def _flat(x: Node) -> Node:
    return reshape(x, [elements(x.shape)])


RULES: Rules = {
    "embedding": _embedding,
    "index_select": lambda x, axis, index, *, call: reshape(
        index_select(x, axis, index), call.shape
    ),
    "index _unsafe_index": lambda x, indices, *, call: index_arrays(x, _arrays(indices, call)),
    "gather": lambda x, axis, index, *, sparse_grad=False: gather(x, axis, index),
    "one_hot": _one_hot,
    "scatter": _scatter,
    "scatter_add": _scatter_add,
    "index_add": _index_add,
    "index_put": _index_put,
}
ADDING = {_scatter_add, _index_add, _index_put}
"""The rules here that can make a whole number larger."""
