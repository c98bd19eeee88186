"""Reductions, sorting and products."""

from collections.abc import Callable, Sequence
from typing import Any

from ...graph import Node
from ...layers import arithmetic, scans
from ...layers.activations import log_softmax
from ...layers.arithmetic import as_bool, clamp, logical_not, max_with_index, mean, norm, safe_sqrt
from ...layers.einsum import by_equation
from ...layers.sorting import sort
from ...primitives.elementwise import detach
from ...primitives.movement import broadcast, max_over, permute, reshape, sum_over
from ...primitives.product import linear, matmul
from ...primitives.statistics import centre, softmax
from ...shapes import broadcast_shapes, elements
from .call import Call, Rule, Rules

Axes = Sequence[int] | int | None


def _axes(x: Node, axes: Axes) -> Sequence[int]:
    """None, or an empty list, means all."""
    axes = [axes] if isinstance(axes, int) else axes
    return axes if axes and x.rank else range(x.rank)


def _reduction(reduce: Callable[[Node, Sequence[int]], Node]) -> Rule:
    def rule(x: Node, axes: Axes = None, keepdim: bool = False, *, call: Call) -> Node:
        return reshape(reduce(x, _axes(x, axes)), call.shape)

    return rule


def _extreme(sign: int) -> Rule:
    """The maximum and its index or, with a `sign` of -1, the minimum."""

    def rule(x: Node, axis: int | None, keepdim: bool, *, call: Call) -> list[Node]:
        if axis is None or not x.rank:
            x, axis = reshape(x, [elements(x.shape)]), 0
        values, places = max_with_index(x * sign, axis)
        return [reshape(values * sign, call.shape), reshape(places, call.shape)]

    return rule


def _position(sign: int) -> Rule:
    return lambda x, axis, keepdim, *, call: _extreme(sign)(x, axis, keepdim, call=call)[1]


def _variance(root: bool, with_mean: bool) -> Rule:
    def rule(
        x: Node, axes: Axes, *, correction: float = 1, keepdim: bool = False, call: Call
    ) -> list[Node]:
        variance = arithmetic.corrected_variance(x, _axes(x, axes), correction)
        results = [safe_sqrt(variance) if root else variance, centre(x, _axes(x, axes))]
        return [reshape(result, call.shape) for result in results[: 1 + with_mean]]

    return rule


def _norm(
    x: Node, order: float | None, axes: Axes = None, keepdim: bool = False, *, call: Call
) -> Node:
    return reshape(norm(x, _axes(x, axes), 2 if order is None else order), call.shape)


def _cosine_similarity(a: Node, b: Node, axis: int, eps: float, *, call: Call) -> Node:
    """As in torch, a length below `eps` is raised to it, and keeps its gradient."""
    shape = broadcast_shapes(a.shape, b.shape)

    def direction(x: Node) -> Node:
        length = norm(broadcast(x, shape), [axis], 2)
        return x / (length + detach(clamp(length, eps, None) - length))

    return reshape(sum_over(direction(a) * direction(b), [axis]), call.shape)


def _add_product(start: Node, a: Node, b: Node, *, beta: float = 1, alpha: float = 1) -> Node:
    return matmul(a * alpha, b, start * beta if beta else None)


def _sort(x: Node, dim: int = -1, descending: bool = False, *, stable: Any = None) -> Any:
    return sort(x, dim, descending)


def _distances(a: Node, b: Node, order: float, _: Any, *, call: Call) -> Node:
    """Between each row of `a` and each row of `b`."""
    a = permute(a, [*range(a.rank - 1), None, -1])
    b = permute(b, [*range(b.rank - 2), None, -2, -1])
    return reshape(norm(a - b, [-1], order), call.shape)


RULES: Rules = {
    "sum": _reduction(sum_over),
    "mean": _reduction(mean),
    "amax max.default": _reduction(max_over),
    "amin min.default": _reduction(arithmetic.min_over),
    "any": _reduction(lambda x, axes: max_over(as_bool(x), axes)),
    "all": _reduction(lambda x, axes: logical_not(max_over(logical_not(x), axes))),
    "logsumexp": _reduction(arithmetic.log_sum_exp),
    "max.dim": _extreme(1),
    "min.dim": _extreme(-1),
    "argmax": _position(1),
    "argmin": _position(-1),
    "var.correction": _variance(root=False, with_mean=False),
    "std.correction": _variance(root=True, with_mean=False),
    "var_mean.correction": _variance(root=False, with_mean=True),
    "std_mean.correction": _variance(root=True, with_mean=True),
    "linalg_vector_norm norm": _norm,
    "cosine_similarity": _cosine_similarity,
    "cdist": _distances,
    "prod": _reduction(scans.product_over),
    "cumsum": scans.cumulative_sum,
    "cumprod": scans.cumulative_product,
    "sort": _sort,
    "topk": lambda x, count, axis, largest, _: sort(x, axis, largest, count),
    "softmax _softmax": lambda x, axis, *_: softmax(x, _axes(x, axis)),
    "log_softmax _log_softmax": lambda x, axis, *_: log_softmax(x, _axes(x, axis)),
    "linear": lambda x, weight, bias: (
        linear(x, weight, bias) if weight.rank > 1 else matmul(x, weight, bias)
    ),
    "matmul mm bmm mv dot vdot": matmul,
    "addmm addmv baddbmm": _add_product,
    "bilinear": lambda a, b, weight, bias: (
        by_equation("...i,oij,...j->...o", [a, weight, b]) + (bias or 0)
    ),
    "einsum": lambda equation, operands, *, path=None: by_equation(equation, operands),
}
