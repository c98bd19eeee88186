"""Sums of products: matrix products, and the inside of every convolution."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np

from ..._base.tensors import Array
from ..graph import Lowering, Node, Op
from ..shapes import Ints, Rows, Shape, Size, elements, most, rows_first
from ..steps import Access, Apply, Expression, Step
from .movement import filled, permute, sum_over

Labels = tuple[int | None, ...]

_RECURRENT = 6  # uses of one weight


@dataclass(frozen=True)
class Product(Op):
    """An Einstein sum of two inputs, which starts from a third, such as a bias, if there is one.

    `a` and `b` give the loop that walks each axis, or None for an axis of size 1. The result's
    axes are the first loops. The rest are summed over, in order, as one chain of multiply-adds.
    """

    a: Labels
    b: Labels

    reads_memory = True

    def loops(self, node: Node) -> Shape:
        sizes: dict[int | None, Size] = dict(enumerate(node.shape))
        for labels, operand in zip((self.a, self.b), node.inputs, strict=False):
            sizes.update(zip(labels, operand.shape, strict=True))
        return tuple(sizes[loop] for loop in range(len(sizes.keys() - {None})))

    def gradient(self, node: Node, index: int, g: Node) -> Node:
        if index == 2:
            return g
        own, other = (self.a, self.b) if index == 0 else (self.b, self.a)
        return einsum(range(node.rank), g, other, node.inputs[1 - index], own)

    def expand(self, node: Node) -> Node:
        """A small weight's gradient is found for each row, so that threads can share the rows."""
        summed = self.loops(node)[node.rank :]
        in_a_row = elements(summed[1:])
        many_rows = isinstance(summed[0], Rows) or most(summed[0]) >= 16
        if not (many_rows and 16 <= in_a_row >= elements(node.shape) / 64) or node.inputs[2:]:
            return node
        if any(isinstance(size, Rows) for size in node.shape):
            return node
        a, b = node.inputs
        rows = einsum(self.a, a, self.b, b, [node.rank, *range(node.rank)])
        return permute(sum_over(rows, [0]), range(1, rows.rank))

    def evaluate(self, node: Node, *inputs: Array) -> Array:
        a, b, *start = inputs
        labels = [[loop for loop in axes if loop is not None] for axes in (self.a, self.b)]
        kept = [axis for axis, size in enumerate(node.shape) if size != 1]
        result = np.einsum(a.squeeze(), labels[0], b.squeeze(), labels[1], kept, optimize=True)
        return np.asarray(result.reshape(node.shape) + sum(start))

    def lower(self, node: Node, to: Lowering, *inputs: Expression) -> Expression:
        loops = self.loops(node)
        operands = [to.readable(x) for x in node.inputs[:2]]
        if all(operand.buffer.dtype != "float32" for operand in operands):
            operands[0] = to.stored(node.inputs[0])
        home = to.home(node)
        kept = [axis for axis in range(node.rank) if loops[axis] != 1]
        usual = min(kept, key=lambda axis: abs(home.strides[axis]) if home else -axis)
        for index, (x, labels) in enumerate(zip(node.inputs, (self.a, self.b), strict=False)):
            # A weight that each time step would transpose is transposed once instead.
            along = labels.index(usual) if usual in labels else None
            recurs = operands[index].buffer.region == "state" and to.reader_count(x) > _RECURRENT
            if recurs and along is not None and operands[index].strides[along] != 1:
                operands[index] = to.stored(x, (*(a for a in range(x.rank) if a != along), along))
        a, b = (
            operand.along([x.index(i) if i in x else None for i in range(len(loops))])
            for x, operand in zip((self.a, self.b), operands, strict=True)
        )
        choices = [(n, x, y) for n in kept for x, y in ((a, b), (b, a))]
        n, a, b = min(choices, key=lambda choice: _cost(loops, node.rank, usual, *choice))

        others = [axis for axis in range(node.rank) if axis != n]
        lanes = n if a.strides[n] in (0, 1) else None
        result = to.place(node, (*rows_first(node.shape, others), n))
        outer = [axis for axis in kept if axis != lanes]
        outer.sort(key=lambda axis: (not b.strides[axis], -abs(result.strides[axis])))
        order = [*outer, *range(node.rank, len(loops)), lanes]

        spread = [axis if axis < node.rank else None for axis in range(len(loops))]
        start, later = to.scalar(0, node.rank), None
        if node.inputs[2:]:
            bias = to.readable(node.inputs[2])
            bias = bias._replace(strides=(0,) * (node.rank - len(bias.strides)) + bias.strides)
            # The kernel starts all the rows that share a vector of `b` from the same values.
            if any(bias.strides[axis] and not b.strides[axis] for axis in outer):
                later = bias
            else:
                start = bias
        step = Step("product", loops, (result.along(spread),), (a, b, start.along(spread)))
        to.add(step.looping(order))
        return Apply("add", (result, later)) if later else result


def _cost(loops: Shape, rank: int, usual: int, n: int, a: Access, b: Access) -> float:
    """Roughly the cycles for a multiply-add, if vectors run along loop `n` and are read from `b`.

    The kernel packs `b`, and uses each vector for every row that only `a` has.
    """
    if a.buffer.dtype != "float32":
        return math.inf
    if a.strides[n] not in (0, 1) or not b.strides[n]:
        return 1e9  # one lane at a time
    rows = elements(loops[axis] for axis in range(rank) if not b.strides[axis])
    packing = 1 if b.strides[n] == 1 else 4 if b.strides[-1] == 1 else 16
    transposing_later = 0 if n == usual else 8 / elements(loops[rank:])
    size = most(loops[n]) / (4 if isinstance(loops[n], Rows) else 1)  # slices will cut the rows
    filled_lanes = size / math.ceil(size / 16)
    return (max(0.5, 1 / rows) + packing / rows + transposing_later) / filled_lanes


def einsum(
    a_axes: Sequence[Hashable],
    a: Node,
    b_axes: Sequence[Hashable],
    b: Node,
    result_axes: Sequence[Hashable],
    start: Node | None = None,
) -> Node:
    """As in einsum("ik", a, "jk", b, "ij"). An axis of size 1 broadcasts.

    The axes that the result lacks are summed in the order in which `a` has them, the batch first.
    """
    a_sizes, b_sizes = (
        {label: size for label, size in zip(axes, x.shape, strict=True) if size != 1}
        for axes, x in ((a_axes, a), (b_axes, b))
    )
    sizes = a_sizes | b_sizes
    if any(a_sizes.get(label, size) != size for label, size in sizes.items()):
        raise ValueError(f"the shapes {a.shape} and {b.shape} do not make a product")
    summed = [label for label in sizes if label not in result_axes]
    summed.sort(key=lambda label: not isinstance(sizes[label], Rows))
    loops = [*result_axes, *summed]
    shape = tuple(sizes.get(label, 1) for label in result_axes)
    if 0 in sizes.values():
        return filled(shape, 0) + (start or 0)
    shared = a_sizes.keys() & b_sizes.keys()

    # The kernel gains by using a value for many results. Without that, plain arithmetic is better.
    if not summed or shared == sizes.keys() or not shared.issuperset(summed):
        x, y = (
            permute(z, [list(axes).index(label) if label in own else None for label in loops])
            for axes, z, own in ((a_axes, a, a_sizes), (b_axes, b, b_sizes))
        )
        result = permute(sum_over(x * y, range(len(shape), len(loops))), range(len(shape)))
        return result + start if start else result
    a_loops, b_loops = (
        tuple(loops.index(label) if label in own else None for label in axes)
        for axes, own in ((a_axes, a_sizes), (b_axes, b_sizes))
    )
    return Node(Product(a_loops, b_loops), (a, b, start) if start else (a, b), shape)


def linear(x: Node, weight: Node, bias: Node | None = None) -> Node:
    """x @ weight.T + bias."""
    lead: Ints = tuple(range(x.rank - 1))
    return einsum([*lead, "in"], x, ["out", "in"], weight, [*lead, "out"], bias)


def matmul(a: Node, b: Node, start: Node | None = None) -> Node:
    """As in NumPy: leading axes broadcast, and a vector counts as one row or one column."""
    a_axes = [*range(2 - a.rank, 0), "m", "k"][-a.rank :]
    b_axes = [*range(2 - b.rank, 0), "k", "n"][: b.rank]
    lead = range(2 - max(a.rank, b.rank), 0)
    result = [*lead, *("m" if a.rank > 1 else ""), *("n" if b.rank > 1 else "")]
    return einsum(a_axes, a, b_axes, b, result, start)
