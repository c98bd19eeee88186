"""Converts training data, for sessions and engines."""

from typing import Any

import numpy as np

from .errors import InvalidArgument
from .tensors import Array
from .torch_memory import check_memory, is_torch, resolved


def as_numbers(value: Any, what: str) -> Array:
    """Training data, which unlike a parameter may be copied, and of any numeric type."""
    try:
        if is_torch(value):
            check_memory(value := resolved(value))
        # torch converts no tensor that requires a gradient.
        array = np.asarray(value.detach() if hasattr(value, "detach") else value)
    except (BufferError, TypeError, ValueError, RuntimeError) as cause:
        raise InvalidArgument(f"{what} must be an array of numbers: {cause}") from None
    if array.dtype.kind not in "biuf":
        raise InvalidArgument(
            f"{what} must be an array of numbers, not {type(value).__name__} of {array.dtype}"
        )
    if isinstance(value, np.ndarray) and hasattr(value, "mask") and value.mask.any():
        raise InvalidArgument(f"{what} has masked values; fill them or drop their rows")
    return array


def as_input_of(dtype: np.dtype[Any], given: Array, what: str) -> Array:
    """A row-major copy for an engine. A float may be rounded, but a label must keep its value."""
    try:
        with np.errstate(invalid="ignore", over="raise"):
            array = np.array(given, dtype, order="C")
    except FloatingPointError:
        largest = np.abs(given[np.isfinite(given)]).max()
        raise InvalidArgument(f"{what} is {dtype}, which cannot hold {largest}") from None
    if dtype.kind != "f" and (lost := given[array != given]).size:
        raise InvalidArgument(f"{what} is {dtype}, which cannot hold {lost[0]}")
    return array
