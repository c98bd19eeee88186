"""The first maximum in each window, which is what max pooling and argmax need."""

from dataclasses import dataclass

import numpy as np

from ..._base.tensors import Array
from ..graph import Lowering, Node, Op
from ..shapes import Ints, Shape, full, memory_order, most, rows_first
from ..steps import Access, Expression, Step, map_step
from .movement import View


@dataclass(frozen=True)
class Pick(Op):
    """Searches the last axes of a view, of these `sizes`. As in torch, NaN beats every number.

    It gives the maximum or, with `position`, its row-major place in the window.
    """

    view: View
    sizes: Ints
    position: bool = False

    reads_memory = True

    def gradient(self, node: Node, index: int, g: Node) -> Node | None:
        if self.position:
            return None
        places = Node(Pick(self.view, self.sizes, position=True), node.inputs, node.shape)
        return Node(Unpick(self.view, self.sizes), (g, places), node.inputs[0].shape)

    def evaluate(self, node: Node, *inputs: Array) -> Array:
        seen = self.view.of_array(inputs[0], (*node.shape, *self.sizes))
        flat = seen.reshape(*full(node.shape), -1)
        return np.asarray(flat.argmax(-1) if self.position else flat.max(-1), flat.dtype)

    def lower(self, node: Node, to: Lowering, *inputs: Expression) -> Expression:
        (x,) = node.inputs
        loops = (*node.shape, *self.sizes)
        seen = self.view.follow(to.stored(x), x.shape, loops)
        order = memory_order(node.shape, seen.strides[: node.rank])
        other = to.twin(node, Pick(self.view, self.sizes, not self.position))
        own, others = to.place(node, order), to.place(other, order)
        results = (others, own) if self.position else (own, others)
        results, order_of_loops = _loops(node.shape, self.sizes, order, seen, *results)
        to.add(Step("pick", loops, results, (seen,)).looping(order_of_loops))
        return own


@dataclass(frozen=True)
class Unpick(Op):
    """The gradient of `Pick`: zeros, to which each value is added at its place in its window."""

    view: View
    sizes: Ints

    reads_memory = True

    def evaluate(self, node: Node, *inputs: Array) -> Array:
        values, places = inputs
        result = np.zeros(full(node.shape), values.dtype)
        seen = self.view.of_array(result, (*values.shape, *self.sizes))
        for place, tap in enumerate(np.ndindex(self.sizes)):
            seen[(..., *tap)] += np.where(places == place, values, 0)
        return result

    def lower(self, node: Node, to: Lowering, *inputs: Expression) -> Expression:
        g, shape = node.inputs[0], node.inputs[0].shape
        places = to.stored(node.inputs[1])
        order, loops = memory_order(shape, places.strides), (*shape, *self.sizes)
        values = to.stored(g)
        if memory_order(shape, values.strides)[-1:] != order[-1:]:
            values = to.stored(g, order)
        walked = [axis[0] for a in order if (axis := self.view.axes[a])]
        others = [axis for axis in range(node.rank) if axis not in walked]
        result = to.place(node, rows_first(node.shape, [*others, *walked]))
        to.add(map_step(node.shape, result, to.scalar(0, node.rank)))
        seen = self.view.follow(result, node.shape, loops)
        operands, order_of_loops = _loops(shape, self.sizes, order, seen, values, places)
        *outer, lanes = order_of_loops
        taps = zip(self.sizes, seen.strides[len(shape) :], strict=True)
        if lanes is not None and any(n > 1 and abs(s) < most(shape[lanes]) for n, s in taps):
            # Windows overlap along the vector, whose width would decide the order of their sums.
            outer.insert(-len(self.sizes), lanes)
            order_of_loops = [*outer, None]
        to.add(Step("unpick", loops, (seen,), operands).looping(order_of_loops))
        return result


def _loops(
    shape: Shape, sizes: Ints, order: Ints, seen: Access, values: Access, places: Access
) -> tuple[tuple[Access, Access], list[int | None]]:
    """Both kernels loop over the windows, then within one, and last along a vector if any fits."""
    outer = [axis for axis in order if shape[axis] != 1]
    dense = outer and all(a.strides[outer[-1]] == 1 for a in (seen, values, places))
    lanes = outer.pop() if dense else None
    spread = [*range(len(shape)), *[None] * len(sizes)]
    within = range(len(shape), len(spread))
    return (values.along(spread), places.along(spread)), [*outer, *within, lanes]


def first_maximum(seen: Node, axes: int) -> tuple[Node, Node]:
    """The values and places, over the last `axes` axes of a view such as `windows` gives."""
    if not isinstance(seen.op, View):
        raise TypeError("first_maximum searches a view")
    shape, sizes = seen.shape[:-axes], full(seen.shape[-axes:])
    values, places = (Node(Pick(seen.op, sizes, p), seen.inputs, shape) for p in (False, True))
    return values, places
