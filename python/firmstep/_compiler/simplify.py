"""Passes that leave every result as it is, and make the graph smaller or simpler."""

from collections.abc import Hashable, Mapping

import numpy as np

from .._base.tensors import Array
from .graph import (
    Constant,
    Graph,
    Node,
    State,
    add,
    constant,
    divide,
    multiply,
    nodes_of,
    rewrite,
    scalar_value,
    subtract,
)
from .primitives.elementwise import detach, fused, relu
from .primitives.largest import Pick
from .primitives.movement import Assemble, Reshape, View, permute, reshape
from .primitives.product import Product
from .shapes import Rows, elements

LARGE = 1 << 16
"""A constant with more elements is never folded, copied or compared with others."""


def simplify(graph: Graph) -> dict[str, Node]:
    """Folds constants, drops operations that do nothing, and does equal work once."""
    known: dict[Hashable, Node] = {}

    def rule(node: Node) -> Node:
        while (simpler := _simpler(node)) is not node:
            node = simpler
        op: Hashable = node.op
        if isinstance(op, Constant) and op.values.size <= LARGE:
            op = op.values.tobytes()
        return known.setdefault((op, node.inputs, node.shape), node)

    with np.errstate(all="ignore"):
        return rewrite(graph, rule)


def _simpler(node: Node) -> Node:
    op, inputs = node.op, node.inputs
    if isinstance(op, View):
        return _simpler_view(node, op)
    if isinstance(op, Reshape):
        return reshape(inputs[0].inputs[0], node.shape) if inputs[0].op == op else node
    if inputs and all(map(_is_known, inputs)) and _is_small(node) and op.expand(node) is node:
        return constant(op.evaluate(node, *map(_value, inputs)))
    if op in (add, subtract, multiply, divide):
        a, b = inputs
        neutral = 0 if op in (add, subtract) else 1
        if scalar_value(b) == neutral and a.shape == node.shape:
            return a
        if op in (add, multiply) and scalar_value(a) == neutral and b.shape == node.shape:
            return b
    if isinstance(op, Product):
        return _without_transposes(node, op)
    if isinstance(op, Pick) and not op.position and inputs[0].op == relu:
        return relu(Node(op, inputs[0].inputs, node.shape))  # the same, on fewer values
    return node


def _is_small(node: Node) -> bool:
    return not any(isinstance(n, Rows) for n in node.shape) and elements(node.shape) <= LARGE


def _is_known(node: Node) -> bool:
    """Views of constants are left as views, so that a frozen weight is stored once."""
    while isinstance(node.op, View | Reshape) and _is_small(node):
        node = node.inputs[0]
    return isinstance(node.op, Constant) and not any(isinstance(n, Rows) for n in node.shape)


def _value(node: Node) -> Array:
    if isinstance(node.op, Constant):
        return node.op.values.astype(np.float32, copy=False)
    return node.op.evaluate(node, _value(node.inputs[0]))


def _simpler_view(node: Node, op: View) -> Node:
    (x,) = node.inputs
    if node.shape == x.shape and op == permute(x, range(x.rank)).op:
        return x
    if isinstance(x.op, View):
        return Node(op.after(x.op), x.inputs, node.shape)
    if isinstance(x.op, Assemble) and x.op.disjoint:  # such as the last of a stack of states
        piece = x.op.pieces_by_view.get(op)
        if piece is not None and x.inputs[piece].shape == node.shape:
            return x.inputs[piece]
    return node


def _without_transposes(node: Node, op: Product) -> Node:
    """A product can walk its inputs in any order, and its gradients then come out in theirs."""
    for index, (labels, x) in enumerate(zip((op.a, op.b), node.inputs, strict=False)):
        if isinstance(x.op, View) and (back := x.op.inverse(x.inputs[0].shape, x.shape)):
            direct = tuple(labels[axis[0]] if axis else None for axis in back.axes)
            inputs = (*node.inputs[:index], x.inputs[0], *node.inputs[index + 1 :])
            return Node(
                Product(op.a, direct) if index else Product(direct, op.b), inputs, node.shape
            )
    return node


def expand(graph: Graph) -> dict[str, Node]:
    """Replaces convolutions, normalisations and the like by the operations that have kernels."""
    while True:
        graph = simplify(graph)
        if all(node.op.expand(node) is node for node in nodes_of(graph.values())):
            return graph
        graph = rewrite(graph, lambda node: node.op.expand(node))


def contract(graph: Graph) -> dict[str, Node]:
    """Turns a * b + c into one function, which rounds once.

    That changes bits, so it is settled here, where no budget has a say.
    """

    def rule(node: Node) -> Node:
        if node.op == add:
            for term, other in (node.inputs, node.inputs[::-1]):
                if term.op == multiply and term.shape == node.shape:
                    return fused(*term.inputs, other)
        return node

    return rewrite(graph, rule)


def without_detach(graph: Graph) -> dict[str, Node]:
    """Once the gradients are derived, it has done its job."""
    return rewrite(graph, lambda node: node.inputs[0] if node.op == detach else node)


def evaluate(graph: Graph, leaves: Mapping[object, Array]) -> dict[str, Array]:
    """Runs a graph in NumPy, given the value of each leaf's operation."""
    values: dict[Node, Array] = {}
    graph = expand(graph)
    with np.errstate(all="ignore"):
        for node in nodes_of(graph.values()):
            if node.inputs:
                values[node] = node.op.evaluate(node, *(values[x] for x in node.inputs))
            elif isinstance(node.op, Constant | State):
                values[node] = leaves.get(node.op, node.op.values)
            else:
                values[node] = leaves[node.op]
    return {name: values[node] for name, node in graph.items()}
