"""Applies a graph that was made for one row to every row of a batch.

Most exports fix the batch at 1, and write that 1 into their Reshapes and constants, where it looks
like any other 1. So every shape is left as it is, and gets a new first axis for the rows.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..._base.errors import InvalidArgument
from ..graph import Function, Node, in_layer, nodes_of
from ..primitives.convolution import Convolution
from ..primitives.indexing import Take, take
from ..primitives.largest import Pick
from ..primitives.movement import Assemble, Reshape, View, assemble, broadcast, permute, reshape
from ..primitives.product import Product, einsum
from ..shapes import most


def one_row(batch: Node) -> Node:
    """What stands for an input while the graph is made."""
    return Node(batch.op, (), (1, *batch.shape[1:]))


def for_each_row(results: Sequence[Node], singles: Mapping[Node, Node]) -> list[Node]:
    """`singles` maps each input of the batch to its `one_row`."""
    rows = most(next(iter(singles)).shape[0])
    new = {one: reshape(batch, (rows, *one.shape)) for batch, one in singles.items()}
    for node in nodes_of(results):
        if any(x in new for x in node.inputs):
            with in_layer(node.layer):
                new[node] = _with_rows(node, rows, new)
    wanted = [new.get(x) or broadcast(x, (rows, *x.shape)) for x in results]
    return [reshape(x, (rows, *x.shape[2:])) if x.shape[1:2] == (1,) else x for x in wanted]


def _with_rows(node: Node, rows: int, new: Mapping[Node, Node]) -> Node:
    op, shape = node.op, (rows, *node.shape)
    inputs = [new.get(x, x) for x in node.inputs]

    def aligned(x: Node) -> Node:
        """With the rank of the result, so that it broadcasts as before."""
        ones = [None] * (node.rank - x.rank)
        return permute(new[x], [0, *ones, *range(1, x.rank + 1)]) if x in new else x

    def in_every_row(x: Node) -> Node:
        return new.get(x) or broadcast(x, (rows, *x.shape))

    if isinstance(op, Function):
        return op(*map(aligned, node.inputs))
    if isinstance(op, Reshape):
        return reshape(inputs[0], shape)
    if isinstance(op, View):
        return Node(_shifted(op), tuple(inputs), shape)
    if isinstance(op, Pick):
        return Node(replace(op, view=_shifted(op.view)), tuple(inputs), shape)
    if isinstance(op, Assemble):
        pieces = zip(map(_shifted, op.views), map(in_every_row, node.inputs), strict=True)
        return assemble(shape, list(pieces), op.fill)
    if isinstance(op, Take):
        table, index = (new.get(x) or permute(x, [None, *range(x.rank)]) for x in node.inputs)
        return take(table, op.axis + 1, index)
    if isinstance(op, Product):
        a, b = (["row"] * (x in new) for x in node.inputs[:2])
        start = [aligned(x) for x in node.inputs[2:]]
        result = ["row"] * bool(a or b) + [*range(node.rank)]
        if a or b:
            return einsum([*a, *op.a], inputs[0], [*b, *op.b], inputs[1], result, *start)
        return einsum(op.a, inputs[0], op.b, inputs[1], result) + start[0]
    if isinstance(op, Convolution) and not any(x in new for x in node.inputs[1:]):
        images = rows * most(node.shape[0])
        inputs[0] = reshape(inputs[0], (images, *inputs[0].shape[2:]))
        return reshape(Node(op, tuple(inputs), (images, *node.shape[1:])), shape)
    if hasattr(op, "axes"):  # a reduction, a softmax or a norm
        shifted = replace(op, axes=tuple(axis + 1 for axis in op.axes))  # type: ignore[type-var]
        return Node(shifted, (in_every_row(node.inputs[0]), *map(aligned, node.inputs[1:])), shape)
    raise InvalidArgument(
        f"cannot compile {node.layer} for {rows} rows, because the model was exported for one; "
        "export it with a dynamic batch axis, or give an example of one row"
    )


def _shifted(view: View) -> View:
    axes = (axis and (axis[0] + 1, axis[1]) for axis in view.axes)
    return View(((0, 1), *axes), (0, *view.starts))
