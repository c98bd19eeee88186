"""Checks the type of what a caller passes. The core checks the ranges."""

import numbers
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np

from .errors import InvalidArgument

K = TypeVar("K")
T = TypeVar("T")


def choose(setting: str, value: object, choices: Mapping[str, T]) -> T:
    if not isinstance(value, str) or value not in choices:
        raise InvalidArgument(f"{setting} must be one of {list(choices)}, not {value!r}")
    return choices[value]


def key_of(choices: Mapping[K, T], value: T) -> K:
    return next(name for name, choice in choices.items() if choice == value)


def number(setting: str, value: Any) -> float:
    try:
        if not isinstance(value, str | bytes | bool):
            return float(value)
    except (TypeError, ValueError, OverflowError):
        pass
    raise InvalidArgument(f"{setting} must be a number, not {value!r}")


def at_least(minimum: int, name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise InvalidArgument(f"{name} must be an integer of at least {minimum}, not {value!r}")
    return int(value)


def flag(setting: str, value: object) -> bool:
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise InvalidArgument(f"{setting} must be True or False, not {value!r}")
    return bool(value)


def step_count(value: Any) -> int:
    if not (0 <= number("a step count", value) < 2**64 and value == int(value)):
        raise InvalidArgument(f"a step count must be a whole number, not {value!r}")
    return int(value)
