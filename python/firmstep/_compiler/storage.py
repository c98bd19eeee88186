"""Gives weights, buffers and constants their memory, each in the order that its product likes."""

from collections.abc import Hashable, Iterable

import numpy as np

from .graph import Constant, Input, Node, Noise, Op, State
from .primitives.movement import Reshape, View
from .primitives.product import Product
from .shapes import Ints, dense_strides, elements
from .simplify import LARGE
from .steps import Access, Buffer

_WORTH_HALVING = 1024  # elements


class Storage:
    """What all of a program's routines share. `nodes` are those whose wishes count."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self._orders: dict[Op, Ints] = {}
        self._buffers: dict[Hashable, Buffer] = {}
        for node in nodes:
            if isinstance(node.op, Product):
                for index in range(2):
                    self._note_order(node, node.op, index)

    def _note_order(self, node: Node, op: Product, index: int) -> None:
        """A product runs fastest if it walks its weights in order, with the results' axis last."""
        chain = [node.inputs[index]]
        while isinstance(chain[-1].op, View | Reshape):
            chain.append(chain[-1].inputs[0])
        leaf = chain.pop()
        if not isinstance(leaf.op, State | Constant):
            return
        own = dense_strides(leaf.shape)
        seen: Access | None = Access(Buffer(0), 0, own)
        for view in reversed(chain):
            assert isinstance(view.op, View | Reshape)
            seen = seen and view.op.follow(seen, view.inputs[0].shape, view.shape)
        lanes = max(axis for axis, size in enumerate(node.shape) if size != 1)
        strides = dict(zip(op.b if index else op.a, seen.strides, strict=True)) if seen else {}
        if not strides.get(lanes):
            return
        loops = sorted(
            (loop for loop in strides if loop is not None), key=lambda x: (x == lanes, x)
        )
        turns = {
            next(axis for axis, stride in enumerate(own) if 0 < stride <= abs(strides[loop])): turn
            for turn, loop in enumerate(loops)
            if strides[loop]
        }
        order = tuple(sorted(range(leaf.rank), key=lambda axis: turns.get(axis, -1)))
        self._orders.setdefault(leaf.op, order)

    def order(self, leaf: Node) -> Ints:
        """Its axes in memory, from the slowest."""
        return self._orders.get(leaf.op, tuple(range(leaf.rank)))

    def access(self, leaf: Node) -> Access:
        op, order = leaf.op, self.order(leaf)
        key: Hashable = op
        if isinstance(op, Constant) and op.values.size <= LARGE:
            key = op.values.transpose(order).tobytes(), op.values.dtype
        if key not in self._buffers:
            self._buffers[key] = _buffer_for(leaf, order)
        return Access(self._buffers[key], 0, dense_strides(leaf.shape, order))


def _buffer_for(leaf: Node, order: Ints) -> Buffer:
    op, size = leaf.op, elements(leaf.shape)
    if isinstance(op, Input):
        return Buffer(size, "input", op.dtype, op.number)
    if isinstance(op, Noise):
        return Buffer(size, "noise", number=op.stream)
    assert isinstance(op, State | Constant)
    values, dtype = np.asarray(op.values), op.values.dtype.name
    if (
        isinstance(op, Constant)
        and dtype == "float32"
        and values.ndim > 1
        and size > _WORTH_HALVING
    ):
        halves = values[..., None].view("<u2")
        if not halves[..., 0].any():  # as for any model that was published in bfloat16
            values, dtype = halves[..., 1], "bfloat16"
    region = "state" if isinstance(op, State) else "constant"
    return Buffer(size, region, dtype, values=values.transpose(order), layer=leaf.layer)
