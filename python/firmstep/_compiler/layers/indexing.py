"""Reading and writing parts of a tensor, and checking whole numbers."""

import math
from collections.abc import Mapping

import numpy as np

from ..._base.tensors import Array
from ..graph import Constant, Node, constant, scalar_value
from ..primitives.elementwise import absolute, at_most, equal, less, where
from ..primitives.indexing import Scatter, index_select, take
from ..primitives.movement import (
    Assemble,
    Reshape,
    View,
    assemble,
    filled,
    narrow,
    permute,
    reshape,
)
from ..shapes import Shape, full, most
from .arithmetic import Formula

INTEGER_LIMIT = 1 << 24
"""Float32 holds every whole number below this."""


def constant_values(x: Node) -> Array | None:
    """The values of a constant, or of a view of one."""
    if isinstance(x.op, View | Reshape):
        source = constant_values(x.inputs[0])
        return None if source is None else x.op.evaluate(x, source)
    return x.op.values if isinstance(x.op, Constant) else None


def checked_integer(x: Node) -> Node:
    """The whole number `x`. The step is refused if it is so large that float32 may have rounded it.

    An index out of range is what refuses it. A NaN would not do, as a comparison could hide it.
    """
    return x + index_select(constant([0]), 0, where(less(absolute(x), INTEGER_LIMIT), 0, math.inf))


def arange(size: int, axes_after: int = 0) -> Node:
    """0, 1, 2 and so on, along an axis that has `axes_after` more behind it."""
    return constant(np.arange(size).reshape(-1, *[1] * axes_after))


def one_hot(labels: Node, classes: int) -> Node:
    labels = index_select(arange(classes), 0, labels)  # refuses one that is out of range
    return equal(permute(labels, [*range(labels.rank), None]), arange(classes))


_detached_where = Formula(  # x, with no gradient where the mask is true
    "detached where", lambda mask, x: x, (None, lambda g, y, mask, x: where(mask, 0, g))
)


def embedding(table: Node, indices: Node, untrained_row: int | None) -> Node:
    rows = index_select(table, 0, indices)
    if untrained_row is None:
        return rows
    is_untrained = equal(permute(indices, [*range(indices.rank), None]), untrained_row)
    return _detached_where(is_untrained, rows)


def wrap_negative(index: Node, size: int) -> Node:
    """A negative index counts from the end."""
    if (values := constant_values(index)) is not None and (values >= 0).all():
        return index
    return where(less(index, 0), index + size, index)


def gather(x: Node, axis: int, index: Node) -> Node:
    """Along its other axes, `index` may be shorter than `x`."""
    for other, size in enumerate(index.shape):
        if other != axis % x.rank and size != x.shape[other]:
            x = narrow(x, other, 0, most(size))
    return take(x, axis, index)


def scatter_add(shape: Shape, axis: int, index: Node, values: Node) -> Node:
    """Zeros, to which each value is added at its index along `axis`."""
    if 0 in index.shape:
        return filled(shape, 0)
    return Node(Scatter(axis % len(shape)), (values, index), shape)


def index_arrays(x: Node, indices: Mapping[int, Node]) -> Node:
    """As NumPy indexes with an array for each of some axes, in rising order.

    The indices' axes take the place of the indexed ones if those are neighbours, or else lead.
    """
    axes, rank = list(indices), max(index.rank for index in indices.values())
    others = [axis for axis in range(x.rank) if axis not in indices]
    split = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    x = permute(x, [*axes, *others[:split], *[None] * rank, *others[split:]])
    lookups = {}
    for axis, index in enumerate(indices.values()):
        after = len(others) - split
        lead = x.rank - index.rank - after
        index = permute(index, [*[None] * lead, *range(index.rank), *[None] * after])
        along = _counts_along(index, most(x.shape[axis]))
        if along is not None and x.shape[along] == 1:  # as in x[arange(rows), labels]
            x = permute(x, [{axis: along, along: axis}.get(a, a) for a in range(x.rank)])
        else:
            lookups[axis] = wrap_negative(index, most(x.shape[axis]))
    for axis, index in lookups.items():
        x = take(x, axis, index)
    return permute(x, range(len(axes), x.rank))


def _counts_along(index: Node, size: int) -> int | None:
    """The axis along which a constant index runs from 0 to `size`, if that is all it does."""
    values = constant_values(index)
    if values is None or size not in values.shape:
        return None
    return values.shape.index(size) if np.array_equal(values.ravel(), range(size)) else None


def diagonal(x: Node, offset: int) -> Node:
    """Of the last two axes."""
    rows, columns = full(x.shape[-2:])
    size = min(rows + min(offset, 0), columns - max(offset, 0))
    flat = reshape(x, (*x.shape[:-2], rows * columns))
    return narrow(flat, -1, offset if offset > 0 else -offset * columns, size, columns + 1)


def flip(x: Node, axis: int) -> Node:
    return narrow(x, axis, most(x.shape[axis]) - 1, most(x.shape[axis]), -1)


def triangle(x: Node, offset: int, lower: bool) -> Node:
    """Of the last two axes, with zeros elsewhere. It includes the diagonal at `offset`."""
    rows, columns = arange(most(x.shape[-2]), 1) + offset, arange(most(x.shape[-1]))
    return where(at_most(columns, rows) if lower else at_most(rows, columns), x, 0)


def overwrite(whole: Node, part: Node, values: Node) -> Node:
    """`whole`, with new values in `part`, a chain of views that shows no element twice."""
    while part is not whole:
        (source,), op = part.inputs, part.op
        assert isinstance(op, View | Reshape)
        if back := op.inverse(source.shape, part.shape):
            values = Node(back, (values,), source.shape)
        else:
            assert isinstance(op, View)
            values = _with_piece(source, op, values)
        part = source
    return values


def _with_piece(whole: Node, view: View, piece: Node) -> Node:
    """If `whole` is being filled piece by piece, all the pieces go into one `Assemble`."""
    earlier, fill = [], scalar_value(whole.inputs[0]) if isinstance(whole.op, View) else None
    if isinstance(whole.op, Assemble):
        earlier, fill = list(zip(whole.op.views, whole.inputs, strict=True)), whole.op.fill
    if fill is not None:
        joined = assemble(whole.shape, [*earlier, (view, piece)], fill)
        if isinstance(joined.op, Assemble) and joined.op.disjoint:
            return joined
    written = assemble(whole.shape, [(view, filled(piece.shape, 1))])
    return where(written, assemble(whole.shape, [(view, piece)]), whole)
