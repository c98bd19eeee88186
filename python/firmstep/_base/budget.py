"""Budgets as people type them."""

import math
import numbers
import re
import sys

from .errors import InvalidArgument

_SIZE = r"(\d+|\d{1,3}(?:,\d{3})+|\d+(?:_\d+)+)?(\.\d*)?(e\+?\d\d?)?\s*(?:([kmgt])(i?))?(b|bytes?)?"


def parse_budget(budget: float | str) -> int:
    """Bytes from a number, or from text such as "64KiB" (powers of 1024) or "1.5 MB" (of 1000)."""
    if isinstance(budget, str):
        return min(_parse_text(budget), sys.maxsize)
    if isinstance(budget, bool) or not isinstance(budget, numbers.Real):
        raise InvalidArgument(f'budget must be bytes or text such as "64KiB", not {budget!r}')
    if not 0 <= budget < math.inf or budget != int(budget):
        raise InvalidArgument(f"budget must be a whole number of bytes, not {budget!r}")
    return min(int(budget), sys.maxsize)


def _parse_text(budget: str) -> int:
    match = re.fullmatch(_SIZE, budget.strip().lower()) if len(budget) < 100 else None
    if not match or not (match[1] or len(match[2] or "") > 1):
        raise InvalidArgument(
            f'budget {budget!r} is not a size; write it like "65536", "64KiB" or "1.5 MB"'
        )
    whole, fraction, exponent, prefix, binary, suffix = match.groups("")
    if prefix and not binary and not suffix:
        number, letter = budget.strip()[:-1], prefix.upper()
        raise InvalidArgument(
            f'budget {budget!r} is ambiguous; write "{number}{letter}iB" for powers of 1024 '
            f'or "{number}{letter}B" for powers of 1000'
        )
    if prefix and whole.count(",") == 1 and not fraction:
        raise InvalidArgument(
            f"budget {budget!r} is ambiguous; leave the comma out, or write a decimal point"
        )
    unit: int = (1024 if binary else 1000) ** ("kmgt".index(prefix) + 1) if prefix else 1
    digits = int(whole.replace(",", "") + fraction[1:]) * 10 ** int(exponent[1:] or 0)
    nbytes, remainder = divmod(digits * unit, 10 ** len(fraction[1:]))
    if fraction and not prefix and not exponent and (remainder or len(fraction) == 4):
        raise InvalidArgument(f"budget {budget!r} must be a whole number of bytes, or have a unit")
    return int(nbytes)
