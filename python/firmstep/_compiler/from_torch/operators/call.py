"""What a rule is, and what it may know beyond its arguments."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...graph import Node, Operand, as_node
from ...layers.arithmetic import as_bool, remainder, truncate
from ...layers.indexing import INTEGER_LIMIT, checked_integer
from ...layers.noise import Randomness
from ...shapes import Ints

Rule = Callable[..., Any]
"""Takes the arguments of the operator's schema, with nodes for tensors, and returns its results.

Positional defaults are filled in, and any `dtype` has been applied to the first argument. An option
that the rule does not name is refused. A rule with a parameter named `call` is given a `Call`.
"""

Rules = dict[str, Rule]
"""Each key holds one or more names, with spaces between."""


@dataclass(frozen=True)
class Call:
    """`shape` and `dtype` are those of torch's first result."""

    shape: Ints
    dtype: torch.dtype
    dtypes: Sequence[Any]  # the positional arguments, with each tensor replaced by its dtype
    random: Randomness

    def number(self, value: float) -> float:
        """As the result's type holds it."""
        return float(torch.tensor(value).to(self.dtype))


def in_range_of(x: Node, dtype: torch.dtype) -> Node:
    """A small integer type wraps around. A large one refuses a step that passes 2^24."""
    if dtype.is_floating_point or dtype == torch.bool:
        return x
    limits = torch.iinfo(dtype)
    if limits.max > INTEGER_LIMIT:
        return checked_integer(x)
    return remainder(checked_integer(x - limits.min), 2**limits.bits) + limits.min


def cast(value: Operand, source: Any, target: torch.dtype) -> Node:
    """`source` is the value's dtype, or the value itself if it is a Python number."""
    if not isinstance(value, Node):
        return as_node(torch.tensor(value).to(target).item())
    if source in (target, torch.bool) or target.is_floating_point:
        return value
    if target == torch.bool:
        return as_bool(value)
    if source.is_floating_point:
        return in_range_of(truncate(value), target)
    return value if target.itemsize >= 4 else in_range_of(value, target)


def each(values: Sequence[int], rank: int) -> Ints:
    """One number may stand for all the axes."""
    return tuple(values) * (rank // len(values))
