"""Finds which sizes follow the batch, by comparing a model's graphs for several numbers of rows."""

from collections.abc import Mapping, Sequence

import numpy as np

from .graph import Constant, Graph, Input, Node, constant, in_layer, nodes_of
from .primitives.convolution import Convolution
from .primitives.indexing import Take
from .primitives.largest import Pick
from .primitives.movement import Assemble, Reshape, View, broadcast, count, filled, permute, reshape
from .primitives.product import Product, einsum
from .shapes import Rows, Shape, elements, full


class FixedRows(Exception):
    """The model works only with the example's number of rows. The message names the layer."""


def follow_rows(graphs: Mapping[int, Graph]) -> dict[str, Node]:
    """The first of these graphs, which are keyed by their rows, with `Rows` in its shapes."""
    lists = [nodes_of(graph.values()) for graph in graphs.values()]
    follower = _Follower(list(graphs))
    new: dict[Node, Node] = {}
    if len(set(map(len, lists))) > 1:
        raise FixedRows("the model")
    for node, *others in zip(*lists, strict=True):
        inputs = tuple(new[x] for x in node.inputs)
        if any(tuple(new[x] for x in other.inputs) != inputs for other in others):
            raise FixedRows(node.layer)
        try:
            with in_layer(node.layer):
                new.update(dict.fromkeys([node, *others], follower.follow([node, *others], inputs)))
        except FixedRows:
            raise FixedRows(node.layer) from None
    first, *rest = ({name: new[node] for name, node in g.items()} for g in graphs.values())
    if any(other != first for other in rest):
        raise FixedRows("the model")
    for node in first.values():
        if not follower.has_rows_in_order(node):
            raise FixedRows(node.layer)
    return first


def _require(condition: object) -> None:
    if not condition:
        raise FixedRows


def _rows_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if isinstance(size, Rows)]


class _Follower:
    """A short batch must be a prefix of every axis that follows the batch. A model that reshapes
    (time, batch) into one axis breaks that, so we keep such an axis as (batch, time) instead.
    Nothing but a later reshape can tell, and it looks the number of time steps up in `_ahead`.
    """

    def __init__(self, rows: Sequence[int]) -> None:
        self._rows = rows
        self._ahead: dict[Node, int] = {}  # absent where the order along the axis does not matter

    def follow(self, nodes: Sequence[Node], inputs: tuple[Node, ...]) -> Node:
        op, shape = nodes[0].op, self._shape(nodes)
        if isinstance(op, Constant):
            return self._constant(nodes, shape)
        _require(all(_essence(node) == _essence(nodes[0]) for node in nodes))
        if isinstance(op, Reshape) and _rows_axes(shape):
            return self._reshape(inputs[0], shape)
        if isinstance(op, Product):  # so that the batch leads its sums
            node = einsum(op.a, inputs[0], op.b, inputs[1], range(len(shape)), *inputs[2:])
        else:
            node = Node(op, inputs, shape)
        aheads = {self._ahead[x] for x in inputs if x in self._ahead}
        aheads |= {1} if isinstance(op, Input) else set()
        _check_use_of_rows(node, aheads)
        if aheads and _rows_axes(shape):
            self._ahead[node] = aheads.pop()
        return node

    def has_rows_in_order(self, node: Node) -> bool:
        """Its rows come one after another in row-major order, as they must in a result."""
        axes = _rows_axes(node.shape)
        return not axes or (axes == [0] and self._ahead.get(node, 1) == 1)

    def _shape(self, nodes: Sequence[Node]) -> Shape:
        _require(len({node.rank for node in nodes}) == 1)
        shape: list[int | Rows] = []
        for sizes in zip(*(full(node.shape) for node in nodes), strict=True):
            each = sizes[0] // self._rows[0]
            follows = sizes == tuple(each * rows for rows in self._rows)
            _require(follows or len(set(sizes)) == 1)
            shape.append(Rows(self._rows[0], each) if follows else sizes[0])
        return tuple(shape)

    def _constant(self, nodes: Sequence[Node], shape: Shape) -> Node:
        values, *others = (node.op.values for node in nodes if isinstance(node.op, Constant))
        _require(len(others) == len(nodes) - 1)
        shared = [tuple(map(slice, np.minimum(values.shape, x.shape))) for x in others]
        pairs = zip(others, shared, strict=True)
        if not all(x is values or np.array_equal(x[at], values[at], True) for x, at in pairs):
            _require(values.size == 1)
            return reshape(self._scalar([x.item() for x in (values, *others)]), shape)
        axes = _rows_axes(shape)
        if not axes:
            return Node(nodes[0].op, (), shape)
        first_row = values[tuple(slice(1 if a in axes else None) for a in range(values.ndim))]
        if (values == first_row).all():
            return broadcast(constant(first_row), shape)
        node = Node(nodes[0].op, (), shape)
        self._ahead[node] = 1
        return node

    def _scalar(self, values: Sequence[float]) -> Node:
        """Such as the divisor of a mean."""
        rows = count(filled((Rows(self._rows[0]),), 0), [0])
        slope = (values[1] - values[0]) / (self._rows[1] - self._rows[0])
        intercept = values[0] - slope * self._rows[0]
        if np.allclose(values, [intercept + slope * n for n in self._rows], 1e-6, 0):
            return rows * slope + intercept
        product = values[0] * self._rows[0]
        _require(np.allclose(values, [product / n for n in self._rows], 1e-6, 0))
        return product / rows

    def _reshape(self, x: Node, shape: Shape) -> Node:
        _require(len(_rows_axes(x.shape)) == len(_rows_axes(shape)) == 1)
        (old,), (new,) = _rows_axes(x.shape), _rows_axes(shape)
        before = self._ahead.get(x, 1)
        after, rest = divmod(elements(x.shape[:old]) * before, elements(shape[:new]))
        size = shape[new]
        _require(not rest and isinstance(size, Rows) and size.each % after == 0)
        if before > 1:
            x = _swap(reshape(x, _opened(x.shape, old, before, rows_lead=True)), old)
        if after > 1:
            x = _swap(reshape(x, _opened(shape, new, after, rows_lead=False)), new)
        x = reshape(x, shape)
        self._ahead[x] = after
        return x


def _opened(shape: Shape, axis: int, ahead: int, rows_lead: bool) -> Shape:
    size = shape[axis]
    assert isinstance(size, Rows)
    pair = (Rows(size.limit), ahead) if rows_lead else (ahead, Rows(size.limit))
    return (*shape[:axis], *pair, size.each // ahead, *shape[axis + 1 :])


def _swap(x: Node, axis: int) -> Node:
    return permute(x, [*range(axis), axis + 1, axis, *range(axis + 2, x.rank)])


def _essence(node: Node) -> object:
    return (node.op.views, node.op.fill) if isinstance(node.op, Assemble) else node.op


def _check_use_of_rows(node: Node, aheads: set[int]) -> None:
    op, shapes = node.op, [x.shape for x in node.inputs]
    several = any(len(_rows_axes(shape)) > 1 for shape in (node.shape, *shapes))
    _require(len(aheads) <= 1 and not (several and aheads - {1}))
    if isinstance(op, View):
        _check_view(op, shapes[0], node.shape)
    elif isinstance(op, Pick):
        _check_view(op.view, shapes[0], (*node.shape, *op.sizes))
    elif isinstance(op, Assemble):
        for view, shape in zip(op.views, shapes, strict=True):
            _check_view(view, node.shape, shape)
    elif isinstance(op, Convolution):
        _require(not _rows_axes((*shapes[0][1:], *shapes[1])))
    elif isinstance(op, Take):
        _require(op.axis not in _rows_axes(shapes[0]) or aheads <= {1})


def _check_view(view: View, source: Shape, shape: Shape) -> None:
    """It may take all rows, or only the first."""
    _require(not any(view.starts[axis] for axis in _rows_axes(source)))
    for axis, size in zip(view.axes, shape, strict=True):
        if axis and (isinstance(size, Rows) or isinstance(source[axis[0]], Rows)):
            _require(size == source[axis[0]] and axis[1] == 1)
