"""Einstein sums that are given as text, such as "bij,bjk->bik"."""

from collections.abc import Hashable, Sequence

from ..graph import Node
from ..primitives.movement import permute, sum_over
from ..primitives.product import einsum
from .support import require


def by_equation(equation: str, operands: Sequence[Node]) -> Node:
    """Takes the operands two at a time, from left to right."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = [_labels(term, x.rank) for term, x in zip(left.split(","), operands, strict=True)]
    require(all(len({*term}) == len(term) for term in terms), "a label twice in one einsum operand")
    ellipsis_rank = len({label for term in terms for label in term if isinstance(label, int)})
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    wanted = _labels(right, len(right.replace("...", "")) + ellipsis_rank)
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
