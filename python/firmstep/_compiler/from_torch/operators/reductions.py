"""Reductions and products."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from ...graph import Node
from ...layers import arithmetic
from ...layers.activations import log_softmax
from ...layers.arithmetic import clamp, largest, length_from_square, mean, negation, norm, truth
from ...primitives.elementwise import detach
from ...primitives.movement import broadcast, max_over, permute, reshape, sum_over
from ...primitives.product import einsum, linear, matmul
from ...primitives.statistics import centre, softmax
from ...shapes import broadcast_shapes, elements
from .call import Call, Rule, Rules, require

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
    def rule(x: Node, axis: int | None, keepdim: bool, *, call: Call) -> list[Node]:
        if axis is None or not x.rank:
            x, axis = reshape(x, [elements(x.shape)]), 0
        values, places = largest(x * sign, axis)
        return [reshape(values * sign, call.shape), reshape(places, call.shape)]

    return rule


def _position(sign: int) -> Rule:
    return lambda x, axis, keepdim, *, call: _extreme(sign)(x, axis, keepdim, call=call)[1]


def _spread(root: bool, with_mean: bool) -> Rule:
    def rule(
        x: Node, axes: Axes, *, correction: float = 1, keepdim: bool = False, call: Call
    ) -> list[Node]:
        spread = arithmetic.corrected_variance(x, _axes(x, axes), correction)
        results = [length_from_square(spread) if root else spread, centre(x, _axes(x, axes))]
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


def _einsum(equation: str, operands: Sequence[Node], *, path: Any = None) -> Node:
    """From left to right, two operands at a time."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = [_labels(term, x.rank) for term, x in zip(left.split(","), operands, strict=True)]
    require(all(len({*term}) == len(term) for term in terms), "a label twice in one einsum operand")
    spread = len({label for term in terms for label in term if isinstance(label, int)})
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    wanted = _labels(right, len(right.replace("...", "")) + spread)
    (axes, result), *rest = zip(terms, operands, strict=True)
    if not rest:
        summed = [axis for axis, label in enumerate(axes) if label not in wanted]
        return permute(sum_over(result, summed), [*map(axes.index, wanted)])
    while rest:
        (other_axes, other), *rest = rest
        needed = {*wanted, *(label for term, _ in rest for label in term)}
        kept = [x for x in dict.fromkeys(axes + other_axes) if x in needed] if rest else wanted
        axes, result = kept, einsum(axes, result, other_axes, other, kept)
    return result


def _labels(term: str, rank: int) -> list[Hashable]:
    """The axes under an ellipsis are numbered from its end, so that they broadcast."""
    before, dots, after = term.partition("...")
    return [*before, *range(len(before + after) - rank if dots else 0, 0), *after]


RULES: Rules = {
    "sum": _reduction(sum_over),
    "mean": _reduction(mean),
    "amax max.default": _reduction(max_over),
    "amin min.default": _reduction(lambda x, axes: -max_over(-x, axes)),
    "any": _reduction(lambda x, axes: max_over(truth(x), axes)),
    "all": _reduction(lambda x, axes: negation(max_over(negation(x), axes))),
    "logsumexp": _reduction(arithmetic.log_sum_exp),
    "max.dim": _extreme(1),
    "min.dim": _extreme(-1),
    "argmax": _position(1),
    "argmin": _position(-1),
    "var.correction": _spread(root=False, with_mean=False),
    "std.correction": _spread(root=True, with_mean=False),
    "var_mean.correction": _spread(root=False, with_mean=True),
    "std_mean.correction": _spread(root=True, with_mean=True),
    "linalg_vector_norm norm": _norm,
    "cosine_similarity": _cosine_similarity,
    "cumsum": arithmetic.running_sum,
    "softmax _softmax": lambda x, axis, *_: softmax(x, _axes(x, axis)),
    "log_softmax _log_softmax": lambda x, axis, *_: log_softmax(x, _axes(x, axis)),
    "linear": lambda x, weight, bias: (
        linear(x, weight, bias) if weight.rank > 1 else matmul(x, weight, bias)
    ),
    "matmul mm bmm mv dot vdot": matmul,
    "addmm addmv baddbmm": _add_product,
    "bilinear": lambda a, b, weight, bias: (
        _einsum("...i,oij,...j->...o", [a, weight, b]) + (bias or 0)
    ),
    "einsum": _einsum,
}
