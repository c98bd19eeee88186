"""Chooses tensors by patterns of their names."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from .errors import InvalidArgument


def matching(names: Sequence[str], patterns: Sequence[str]) -> set[str]:
    """A pattern that matches nothing is a mistake, and would silently change what is trained."""
    found: set[str] = set()
    for pattern in patterns:
        matches = [name for name in names if name == pattern or fnmatchcase(name, pattern)]
        if not matches:
            raise InvalidArgument(
                f"{pattern!r} matches no floating-point tensor. A pattern covers the whole name, "
                f"and * stands for any text; the names are like {names[0]!r}"
            )
        found.update(matches)
    return found
