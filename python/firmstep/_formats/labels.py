"""Turns labels, as people write them, into the numbers of a model's classes."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from .._base.errors import InvalidArgument
from .._base.tensors import Array

_MISSING = {"na", "n/a", "nan", "null", "?", "#n/a", "#value!", "#ref!", "#div/0!"}
_LISTED = 12


class Labels(NamedTuple):
    values: Array
    """Text or numbers, one for each row."""
    place: Callable[[int], str]
    """Says where a row's label is in the file."""


def listed(names: Sequence[str]) -> str:
    """A long list shows its two ends."""
    if len(names) <= _LISTED:
        return ", ".join(map(repr, names))
    return f"{listed(names[:3])}, {len(names) - 5:,} more, {listed(names[-2:])}"


def class_name(label: object) -> str:
    """One spelling for what looks the same on a screen, and for 3, 3.0 and 3.000e+00."""
    name = unicodedata.normalize("NFC", str(label)).strip()
    if re.fullmatch(r"-?\d+\.\d*(e\+?\d+)?", name, re.IGNORECASE) and float(name).is_integer():
        return str(int(float(name)))
    return name


def encode(labels: Labels, classes: Sequence[str] | None, count: int) -> tuple[Array, list[str]]:
    """Each row's class, and the names of the `count` classes. None takes those from the labels."""
    seen: dict[object, int] = {}  # the first row of each value
    values = labels.values.tolist()
    first_rows = np.fromiter(map(seen.setdefault, values, range(len(values))), np.int64)
    names = {row: class_name("" if v is None else labels.values[row]) for v, row in seen.items()}
    first_row_of = {name: row for row, name in reversed(names.items())}

    def fault(name: str, cause: str) -> InvalidArgument:
        return InvalidArgument(f"{labels.place(first_row_of[name])}: {cause}")

    distinct = list(dict.fromkeys(names.values()))
    for name in distinct:
        if not name or (name.casefold() in _MISSING and name not in (classes or ())):
            raise fault(name, f"the label is missing ({name!r}); give it one, or remove the row")
    if classes is None:
        sizes = np.bincount(first_rows)
        rarest_first = sorted(distinct, key=lambda name: sizes[first_row_of[name]])
        classes = _classes_among(rarest_first, count, fault)
    numbers = {class_name(name): number for number, name in enumerate(classes)}
    if unknown := [name for name in distinct if name not in numbers]:
        cause = f"{unknown[0]!r} is none of the model's classes, which are {listed(classes)}"
        raise fault(unknown[0], cause)
    by_first_row = np.zeros(max(names) + 1, np.int64)
    by_first_row[list(names)] = [numbers[name] for name in names.values()]
    return by_first_row[first_rows], list(classes)


def _classes_among(
    rarest_first: list[str], count: int, fault: Callable[[str, str], InvalidArgument]
) -> list[str]:
    """Labels from 0 to `count` - 1 are the classes' own numbers. Any others are sorted."""
    own_numbers = list(map(str, range(count)))
    if set(rarest_first) <= set(own_numbers):
        return own_numbers
    spellings: dict[str, str] = {}
    for name in reversed(rarest_first):
        plain = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if (usual := spellings.setdefault(plain, name)) != name:
            cause = f"{name!r} looks like {usual!r}; mend it, or list both in --classes"
            raise fault(name, cause)
    whole = all(re.fullmatch(r"-?\d{1,18}", name) for name in rarest_first)
    classes = sorted(rarest_first, key=(lambda name: (int(name), name)) if whole else None)
    if len(classes) != count:
        found = f"the model has {count:,} classes, but the data {len(classes):,}: {listed(classes)}"
        if len(classes) < count:
            raise InvalidArgument(f"{found}; name them all, in order, with --classes")
        raise fault(rarest_first[0], f"{rarest_first[0]!r} is the rarest label, and {found}")
    return classes
