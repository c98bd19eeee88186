"""Scaled dot-product attention."""

import math
from collections.abc import Callable

import numpy as np

from ..graph import Node, constant
from ..primitives.elementwise import less, where
from ..primitives.movement import reshape
from ..primitives.product import einsum, matmul
from ..primitives.statistics import softmax
from ..shapes import most


def causal_bias(queries: int, keys: int) -> Node:
    later = less(constant(np.arange(queries)[:, None]), constant(np.arange(keys)))
    return where(later, -math.inf, 0)


def attention(
    q: Node, k: Node, v: Node, bias: Node | None, scale: float, dropout: Callable[[Node], Node]
) -> Node:
    """Of (..., heads, length, width). A query whose bias is all minus infinity gives zeros.

    Where `k` and `v` have fewer heads than `q`, each serves a group of neighbours.
    """
    if min(q.rank, k.rank) > 2 and 1 < (groups := most(k.shape[-3])) < most(q.shape[-3]):
        q, k, v = (_grouped(x, groups) for x in (q, k, v))
        bias = _grouped(bias, groups) if bias and bias.rank > 2 else bias
        mixed = attention(q, k, v, bias, scale, dropout)
        heads = groups * most(q.shape[-3])
        return reshape(mixed, (*mixed.shape[:-4], heads, *mixed.shape[-2:]))
    q_axes, k_axes = range(2 - q.rank, 0), range(2 - k.rank, 0)
    result_axes = [*max(q_axes, k_axes, key=len), "query", "key"]
    scores = einsum(
        [*q_axes, "query", "width"], q * scale, [*k_axes, "key", "width"], k, result_axes
    )
    return matmul(dropout(softmax(scores + (bias or 0), [-1], safe=True)), v)


def _grouped(x: Node, groups: int) -> Node:
    heads = most(x.shape[-3])
    split = (groups, heads // groups) if heads > 1 else (1, 1)
    return reshape(x, (*x.shape[:-3], *split, *x.shape[-2:]))
