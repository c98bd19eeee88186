"""Derives gradients, from the rule that each operation carries."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import reduce

from .graph import Node, State, add, constant, in_layer, nodes_of
from .primitives.movement import (
    Assemble,
    Reduce,
    View,
    assemble,
    broadcast,
    reshape,
    stack,
    sum_over,
    sum_to,
)
from .primitives.product import Product, einsum
from .shapes import broadcast_shapes, elements

_SMALL = 1 << 15  # elements of an operand that it is worth stacking with its like


def gradients(loss: Node) -> dict[str, Node]:
    """Of each trained weight that the loss depends on, by name. Nothing else is derived."""
    nodes = nodes_of([loss])
    leads_to_weight: set[Node] = set()
    for node in nodes:
        trained = isinstance(node.op, State) and node.op.trained
        if trained or not leads_to_weight.isdisjoint(node.inputs):
            leads_to_weight.add(node)

    found: dict[str, Node] = {}
    terms: dict[Node, list[Node]] = defaultdict(list)
    terms[loss].append(broadcast(constant(1), loss.shape))
    for node in reversed(nodes):
        if node not in terms:
            continue
        with in_layer(node.layer):
            g = _total(terms.pop(node))
            if isinstance(node.op, State):
                found[node.op.name] = g
            # Weights first: their gradients are the last to need the layer's saved input.
            for index, x in reversed(list(enumerate(node.inputs))):
                if x in leads_to_weight and (term := node.op.gradient(node, index, g)):
                    term = broadcast(term, broadcast_shapes(term.shape, x.shape))
                    terms[x].append(sum_to(_plain(term), x.shape))
    return found


def _plain(x: Node) -> Node:
    return x.inputs[0] if x.shape == x.inputs[0].shape else x


def _total(terms: Sequence[Node]) -> Node:
    """Adds the gradients from each use of a value. Like terms become one larger operation."""
    groups: dict[Hashable, list[Node]] = defaultdict(list)
    for term in terms:
        groups[_kind(term)].append(term)
    return reduce(
        add, (_joined(group) if len(group) > 1 else group[0] for group in groups.values())
    )


def _kind(term: Node) -> Hashable:
    if isinstance(term.op, Assemble) and term.op.fill == 0:
        return Assemble
    inner = term.inputs[0] if isinstance(term.op, View) else term
    small = all(elements(x.shape) <= _SMALL for x in inner.inputs)
    is_sum = isinstance(inner.op, Reduce) and inner.op.mode == "sum"
    is_product = isinstance(term.op, Product) and len(term.inputs) == 2
    if small and (is_sum or is_product):
        return term.op, inner.op, tuple(x.shape for x in inner.inputs)
    return object()


def _joined(terms: Sequence[Node]) -> Node:
    """The slices of a value make one assembly. The time steps of a weight make one product."""
    first = terms[0]
    if isinstance(first.op, Assemble):
        views = (view for t in terms if isinstance(t.op, Assemble) for view in t.op.views)
        pieces = zip(views, (x for term in terms for x in term.inputs), strict=True)
        return assemble(first.shape, sorted(pieces, key=lambda piece: piece[0].starts))
    if len(terms) < 4:
        return reduce(add, terms)
    if isinstance(first.op, View):
        return Node(first.op, (_joined([term.inputs[0] for term in terms]),), first.shape)
    # In the order of the forward pass and behind the batch, a stack often exists already.
    axis = min(1, *(x.rank for x in first.inputs))
    stacks = [stack(uses[::-1], axis) for uses in zip(*(t.inputs for t in terms), strict=True)]
    if isinstance(first.op, Product):
        a, b = ([*labels[:axis], "use", *labels[axis:]] for labels in (first.op.a, first.op.b))
        return einsum(a, stacks[0], b, stacks[1], range(first.rank))
    assert isinstance(first.op, Reduce)
    axes = [axis, *(other + (other >= axis) for other in first.op.axes)]
    return reshape(sum_over(stacks[0], axes), first.shape)
