"""Operations whose addresses come from data: lookups and their gradient."""

from dataclasses import dataclass

import numpy as np

from ..._base.tensors import Array
from ..graph import Lowering, Node, Op, constant
from ..shapes import Ints, Rows, Shape, broadcast_shapes, full, rows_first, with_ones
from ..steps import Access, Expression, Step, map_step, natural_order
from .elementwise import equal, where
from .movement import permute


@dataclass(frozen=True)
class Take(Op):
    """Reads `x` with `index` in place of its own position along `axis`. Other axes broadcast.

    An index outside the axis refuses the step.
    """

    axis: int

    reads_memory = True

    def gradient(self, node: Node, index: int, g: Node) -> Node | None:
        x, indices = node.inputs
        size = x.shape[self.axis]
        if index == 1:
            return None
        if node.shape != with_ones(x.shape, [self.axis]) or isinstance(size, Rows):
            return Node(Scatter(self.axis), (g, indices), x.shape)
        # One pick from each row, as in a cross entropy. As arithmetic, it fuses with what follows.
        positions = constant(np.arange(size).reshape(-1, *[1] * (x.rank - self.axis - 1)))
        return where(equal(positions, indices), g, 0)

    def evaluate(self, node: Node, *inputs: Array) -> Array:
        return np.take_along_axis(inputs[0], inputs[1].astype(np.int64), self.axis)

    def lower(self, node: Node, to: Lowering, *inputs: Expression) -> Expression:
        x = node.inputs[0]
        table, indices = map(to.readable, node.inputs)
        in_place = table.buffer.region == "work" and x.shape[-1] != 1
        order = natural_order(x.shape, table) if in_place else tuple(range(node.rank))
        result = to.place(node, order := rows_first(node.shape, order))
        shape, (table, result_rows, indices) = _lookup(
            self.axis, x.shape, node.shape, order, table, result, indices
        )
        to.add(Step("take", shape, (result_rows,), (table, indices)))
        return result


@dataclass(frozen=True)
class Scatter(Op):
    """The gradient of `Take`: zeros, to which each value is added at its index."""

    axis: int

    reads_memory = True

    def gradient(self, node: Node, index: int, g: Node) -> Node | None:
        return None if index else take(g, self.axis, node.inputs[1])

    def evaluate(self, node: Node, *inputs: Array) -> Array:
        values, indices = inputs
        result = np.zeros(full(node.shape), values.dtype)
        places = list(np.indices(result.shape, sparse=True))
        places[self.axis] = indices.astype(np.int64)
        np.add.at(result, tuple(np.broadcast_to(p, values.shape) for p in places), values)
        return result

    def lower(self, node: Node, to: Lowering, *inputs: Expression) -> Expression:
        source = node.inputs[0]
        values, indices = map(to.stored, node.inputs)
        order = natural_order(source.shape, values)
        result = to.place(node, rows_first(node.shape, order))
        to.add(map_step(node.shape, result, to.scalar(0, node.rank)))
        shape, (table, values, indices) = _lookup(
            self.axis, node.shape, source.shape, order, result, values, indices
        )
        to.add(Step("scatter", shape, (table,), (values, indices)))
        return result


def _lookup(
    axis: int, table_shape: Shape, shape: Shape, order: Ints, table: Access, *others: Access
) -> tuple[Shape, list[Access]]:
    """The loops of both kernels. The first is the table's axis, at which the index points."""
    loops: list[int | None] = [a for a in order if shape[a] != 1] or [None]
    sizes = (table_shape[axis], *(1 if a is None else shape[a] for a in loops))
    table = table.along([axis, *(None if a == axis else a for a in loops)])
    return sizes, [table, *(other.along([None, *loops]) for other in others)]


def take(x: Node, axis: int, index: Node) -> Node:
    """`index` has the rank of `x`."""
    axis %= x.rank
    return Node(Take(axis), (x, index), broadcast_shapes(with_ones(x.shape, [axis]), index.shape))


def index_select(x: Node, axis: int, index: Node) -> Node:
    """The axes of `index` replace `axis`, as in an embedding or NumPy's take."""
    axis %= x.rank
    if not index.rank:
        picked = index_select(x, axis, permute(index, [None]))
        return permute(picked, [a for a in range(x.rank) if a != axis])
    x = permute(x, [*range(axis), *[None] * (index.rank - 1), *range(axis, x.rank)])
    after = x.rank - axis - index.rank
    spread = permute(index, [*[None] * axis, *range(index.rank), *[None] * after])
    return take(x, axis + index.rank - 1, spread)
