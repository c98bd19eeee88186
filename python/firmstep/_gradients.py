"""Marshals each step's gradients. For a small model this costs more than the arithmetic."""

from collections.abc import Collection, Mapping
from operator import attrgetter
from typing import Any

import numpy as np

from ._errors import InvalidArgument
from ._tensors import Array, Tensors, TensorTable, address_of, as_array, named
from .lowlevel import ffi

_layout_of = attrgetter("dtype", "shape", "strides")
_buffer_of = ffi.from_buffer


def by_name(gradients: Tensors, parameters: Collection[str]) -> Mapping[str, Any]:
    """A sequence of gradients follows the order of the parameters."""
    if isinstance(gradients, Mapping):
        return gradients
    pairs = named(gradients, "gradient")
    if all(name == str(index) for index, (name, _) in enumerate(pairs)):
        if len(pairs) != len(parameters):
            raise InvalidArgument(
                f"got {len(pairs)} gradients for {len(parameters)} parameters; "
                "put None where a parameter has none"
            )
        return {name: gradient for name, (_, gradient) in zip(parameters, pairs, strict=True)}
    if len(mapping := dict(pairs)) < len(pairs):
        raise InvalidArgument("two gradients have the same name")
    return mapping


def present(gradients: Mapping[str, Any]) -> tuple[list[str], list[Array]]:
    pairs = [(name, g) for name, g in named(gradients, "gradient") if g is not None]
    return [name for name, _ in pairs], [as_array(g, "gradient", name) for name, g in pairs]


class GradientCache:
    """Keeps the last table: new gradients nearly always differ from the old in address alone."""

    def __init__(self) -> None:
        self._build([], [])

    def describe(self, gradients: Mapping[str, Any]) -> tuple[TensorTable, object]:
        """The table, and an object that must be kept for as long as the table is in use."""
        names, arrays = list(gradients), list(gradients.values())
        try:
            if self._matches(names, arrays) and self._row_major:
                return self._table, self._point_at(arrays)
        except (AttributeError, TypeError):  # None, or a tensor that is not NumPy's
            pass
        names, arrays = present(gradients)
        if not self._matches(names, arrays):
            self._build(names, arrays)
        elif self._row_major:
            self._point_at(arrays)
        else:
            self._table.addresses[:] = list(map(address_of, arrays))
        return self._table, arrays

    def _matches(self, names: list[str], arrays: list[Any]) -> bool:
        return (names, list(map(_layout_of, arrays))) == self._signature

    def _point_at(self, arrays: list[Any]) -> object:
        # Each loop runs in C. The buffer protocol is the quickest way to an array's address.
        self._pointers[0 : len(arrays)] = buffers = list(map(_buffer_of, arrays))
        self._table.addresses[:] = self._addresses
        return buffers

    def _build(self, names: list[str], arrays: list[Array]) -> None:
        self._signature: object = None  # an interrupted build must match nothing
        self._table = TensorTable("gradient", names, arrays)
        self._row_major = all(a.flags.c_contiguous and a.dtype == np.float32 for a in arrays)
        self._pointers = ffi.new("void *[]", len(arrays))
        self._addresses = np.frombuffer(ffi.buffer(self._pointers), np.uintp)
        self._signature = (names, list(map(_layout_of, arrays)))
