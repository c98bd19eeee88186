"""Refuses a model that is far too large while it is being read, before it costs memory or time."""

import itertools
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from .._base.errors import InvalidArgument
from .graph import Node, checking_nodes
from .shapes import elements

MOST_NODES = 1 << 18
_MOST_ELEMENTS = 1 << 31  # for each row of the batch
_LONGEST_TABLE = 1 << 24


def within_limits(rows: int) -> AbstractContextManager[None]:
    """For one pass through a model, on a batch of this many rows."""
    count = itertools.count(1)

    def check(node: Node) -> None:
        if next(count) > MOST_NODES:
            raise InvalidArgument(
                f"the model has over {MOST_NODES:,} operations; each step of a recurrent layer "
                "counts by itself, so try shorter sequences"
            )
        if elements(node.shape) > rows * _MOST_ELEMENTS:
            raise InvalidArgument(
                f"it makes a tensor of the shape {node.shape}, which is too large"
            )

    return checking_nodes(check)


def check_table(length: int) -> None:
    """For a table of positions, such as resizing needs, before it is filled in."""
    if length > _LONGEST_TABLE:
        raise InvalidArgument(f"it needs {length:,} positions along an axis, and 2^24 are the most")


@contextmanager
def refusing_deep_chains() -> Iterator[None]:
    """A few passes follow a chain of views by recursion."""
    try:
        yield
    except RecursionError:
        raise InvalidArgument(
            "cannot compile the model: it has a chain that is too long to follow, such as "
            "hundreds of reshapes or slices in a row"
        ) from None
