"""Scaled dot-product attention."""

import math
from collections.abc import Callable

import numpy as np

from ..graph import Constant, Node, constant, nodes_of
from ..primitives.movement import Reshape, View, concatenate, narrow, reshape, view
from ..primitives.product import einsum, matmul
from ..primitives.statistics import softmax
from ..shapes import full, most
from ..simplify import evaluate

_BLOCK = 128  # a long sequence has its scores computed for this many queries at a time


def attention(
    q: Node,
    k: Node,
    v: Node,
    bias: Node | None,
    scale: float,
    causal: bool,
    dropout: Callable[[Node], Node],
) -> Node:
    """`q`, `k` and `v` are (..., heads, length, width). A fully masked query gives zeros.

    Where `k` and `v` have fewer heads than `q`, each serves a group of adjacent heads of `q`.
    """
    if min(q.rank, k.rank) > 2 and 1 < (groups := most(k.shape[-3])) < most(q.shape[-3]):
        q, k, v = (_grouped(x, groups) for x in (q, k, v))
        bias = _grouped(bias, groups) if bias and bias.rank > 2 else bias
        mixed = attention(q, k, v, bias, scale, causal, dropout)
        heads = groups * most(q.shape[-3])
        return reshape(mixed, (*mixed.shape[:-4], heads, *mixed.shape[-2:]))
    q, queries, keys = q * scale, most(q.shape[-2]), most(k.shape[-2])
    if queries < 2 * _BLOCK:
        bias = _causal_bias(0, queries, keys) + (bias or 0) if causal else bias
        return _attend(q, k, v, bias, dropout)

    # In blocks, so that a causal one skips the keys that come after it.
    blocks = []
    for first in range(0, queries, _BLOCK):
        count = min(_BLOCK, queries - first)
        seen = min(keys, first + count) if causal else keys
        part = bias and _part(_part(bias, -2, first, count), -1, 0, seen)
        part = _causal_bias(first, count, seen) + (part or 0) if causal else part
        pair = narrow(k, -2, 0, seen), narrow(v, -2, 0, seen)
        blocks.append(_attend(narrow(q, -2, first, count), *pair, part, dropout))
    return concatenate(blocks, -2)


def is_causal(allowed: Node) -> bool:
    """Whether this mask is a constant that lets each query see just the keys up to its own."""
    nodes = nodes_of([allowed])
    if allowed.rank < 2 or not all(isinstance(x.op, Constant | View | Reshape) for x in nodes):
        return False
    values, (queries, keys) = evaluate({"": allowed}, {})[""], full(allowed.shape[-2:])
    return min(queries, keys) > 1 and bool((values == np.tri(queries, keys, dtype=bool)).all())


def _attend(q: Node, k: Node, v: Node, bias: Node | None, dropout: Callable[[Node], Node]) -> Node:
    q_axes, k_axes = range(2 - q.rank, 0), range(2 - k.rank, 0)
    result_axes = [*max(q_axes, k_axes, key=len), "query", "key"]
    scores = einsum([*q_axes, "query", "width"], q, [*k_axes, "key", "width"], k, result_axes)
    return matmul(dropout(softmax(scores + (bias or 0), [-1], safe=True)), v)


def _causal_bias(first: int, queries: int, keys: int) -> Node:
    """Each row is the one below it, moved left by one. So one line of values serves them all."""
    line = np.where(np.arange(keys + queries - 1) < first + queries, 0, -math.inf)
    return view(constant(line), (queries, keys), [(0, -1), (0, 1)], [queries - 1])


def _part(bias: Node, axis: int, first: int, count: int) -> Node:
    return (
        narrow(bias, axis, first, count) if bias.rank >= -axis and bias.shape[axis] != 1 else bias
    )


def _grouped(x: Node, groups: int) -> Node:
    heads = most(x.shape[-3])
    split = (groups, heads // groups) if heads > 1 else (1, 1)
    return reshape(x, (*x.shape[:-3], *split, *x.shape[-2:]))
