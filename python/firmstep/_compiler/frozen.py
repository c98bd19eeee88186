"""Stores large frozen weights as int8, with a scale for each output channel."""

import numpy as np

from .graph import Constant, Graph, Node, Op, constant, multiply, rewrite
from .primitives.convolution import Convolution
from .primitives.indexing import Take
from .primitives.movement import View, permute, reshape, view
from .primitives.product import Product
from .shapes import elements, with_ones
from .simplify import LARGE


def quantise(graph: Graph) -> dict[str, Node]:
    """The scale is applied to a layer's result, so the weight is never widened in memory."""
    parts: dict[tuple[Op, int], tuple[Node, Node]] = {}

    def split(weight: Node, axis: int) -> tuple[Node, Node]:
        assert isinstance(weight.op, Constant)
        if (weight.op, axis) not in parts:
            values = weight.op.values
            others = tuple(a for a in range(weight.rank) if a != axis)
            scale = np.abs(values).max(others, keepdims=True) / np.float32(127)
            codes = np.rint(values / np.where(scale, scale, 1)).astype(np.int8)
            parts[weight.op, axis] = Node(Constant(codes), (), weight.shape), constant(scale)
        return parts[weight.op, axis]

    def rule(node: Node) -> Node:
        op, (*inputs,) = node.op, node.inputs
        if isinstance(op, Product):
            for index, labels in enumerate((op.a, op.b)):
                kept = [a for a, x in enumerate(labels) if x is not None and x < node.rank]
                if _is_large_weight(inputs[index]) and len(kept) == 1:
                    inputs[index], scale = split(inputs[index], kept[0])
                    spread = [kept[0] if a == labels[kept[0]] else None for a in range(node.rank)]
                    return _scaled(node, inputs, permute(scale, spread))
        if isinstance(op, Convolution) and not op.transposed and _is_large_weight(inputs[1]):
            inputs[1], scale = split(inputs[1], 0)
            return _scaled(node, inputs, reshape(scale, scale.shape[:-1]))
        if isinstance(op, Take):
            source = inputs[0]
            if not isinstance(source.op, View):
                source = permute(source, range(source.rank))
            seen = source.op
            assert isinstance(seen, View)
            table, axis = source.inputs[0], seen.axes[op.axis]
            if _is_large_weight(table) and axis:
                codes, scale = split(table, axis[0])
                others = [a for a in range(node.rank) if a != op.axis]
                starts = [n if a == axis[0] else 0 for a, n in enumerate(seen.starts)]
                scales = view(scale, with_ones(inputs[0].shape, others), seen.axes, starts)
                rows = Node(op, (Node(seen, (codes,), inputs[0].shape), inputs[1]), node.shape)
                shape = tuple(
                    n if m != 1 else 1 for n, m in zip(node.shape, inputs[1].shape, strict=True)
                )
                return multiply(rows, Node(op, (scales, inputs[1]), shape))
        return node

    return rewrite(graph, rule)


def _is_large_weight(node: Node) -> bool:
    if not (isinstance(node.op, Constant) and node.rank > 1 and elements(node.shape) > LARGE):
        return False
    values = node.op.values
    # Whole numbers are indices or a mask, which rounding would ruin.
    is_whole = all(np.array_equal(row, np.rint(row)) for row in values)
    return values.dtype == np.float32 and not is_whole and bool(np.isfinite(values).all())


def _scaled(node: Node, inputs: list[Node], scale: Node) -> Node:
    """Any third input is a bias, which must not be scaled."""
    result = Node(node.op, tuple(inputs[:2]), node.shape) * scale
    return result + inputs[2] if inputs[2:] else result
