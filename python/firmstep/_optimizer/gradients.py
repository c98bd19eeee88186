"""Marshals each step's gradients. For a small model this costs more than the arithmetic."""

from collections.abc import Collection, Iterator, Mapping
from operator import attrgetter
from typing import Any

import numpy as np

from .._base.errors import InvalidArgument
from .._base.tensors import (
    Array,
    Tensors,
    TensorTable,
    address_of,
    as_array,
    as_values,
    is_pair,
    named,
)
from .._base.torch_memory import watch_all
from ..lowlevel import ffi

_layout_of = attrgetter("dtype", "shape", "strides")
_dtype_of, _shape_of = attrgetter("dtype"), attrgetter("shape")
_buffer_of = ffi.from_buffer


def by_name(gradients: Tensors, parameters: Collection[str]) -> Mapping[str, Any]:
    """A sequence of gradients follows the order of the parameters."""
    if isinstance(gradients, Mapping):
        return gradients
    if isinstance(gradients, Iterator):
        gradients = list(gradients)
    pairs = named(gradients, "gradient")
    if not any(map(is_pair, gradients)):
        if len(pairs) != len(parameters):
            raise InvalidArgument(
                f"got {len(pairs)} gradients for {len(parameters)} parameters; "
                "put None where a parameter has none"
            )
        return {name: gradient for name, (_, gradient) in zip(parameters, pairs, strict=True)}
    if len(mapping := dict(pairs)) < len(pairs):
        raise InvalidArgument("two gradients have the same name")
    return mapping


def _present(gradients: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [(name, g) for name, g in named(gradients, "gradient") if g is not None]


def present(gradients: Mapping[str, Any]) -> tuple[list[str], list[Array]]:
    pairs = _present(gradients)
    return [name for name, _ in pairs], [as_values(g, "gradient", name) for name, g in pairs]


class Binding:
    """Gradients that the caller refills between steps."""

    def __init__(self, gradients: Mapping[str, Any]) -> None:
        self._given = dict(_present(gradients))
        self._describe()

    def _describe(self) -> None:
        arrays = [as_array(g, "gradient", name) for name, g in self._given.items()]
        self.table, self._alive = TensorTable("gradient", list(self._given), arrays), arrays
        self.watched = watch_all(self._given.items())

    def follow_torch(self) -> None:
        if any(watch.has_moved() for watch in self.watched.values()):
            self._describe()


class GradientCache:
    """Keeps the last table: new gradients nearly always differ from the old in address alone."""

    def __init__(self) -> None:
        self._layouts: object = None
        self._row_major: object = None

    def describe(self, gradients: Mapping[str, Any]) -> tuple[TensorTable, object]:
        """The table, and an object that must be kept for as long as the table is in use."""
        if buffers := self._repoint(list(gradients), list(gradients.values())):
            return self._table, buffers
        names, arrays = present(gradients)
        if buffers := self._repoint(names, arrays):
            return self._table, buffers
        if (names, list(map(_layout_of, arrays))) == self._layouts:
            self._table.addresses[:] = list(map(address_of, arrays))
        else:
            self._build(names, arrays)
        return self._table, arrays

    def _repoint(self, names: list[str], arrays: list[Any]) -> list[Any] | None:
        """The quick way, for row-major arrays. Every loop runs in C."""
        try:
            signature = names, list(map(_dtype_of, arrays)), list(map(_shape_of, arrays))
            if signature != self._row_major:
                return None
            buffers = list(map(_buffer_of, arrays))  # refuses any other strides
        except (AttributeError, BufferError, RuntimeError, TypeError, ValueError):
            return None
        self._pointers[0 : len(buffers)] = buffers
        self._table.addresses[:] = self._addresses
        return buffers

    def _build(self, names: list[str], arrays: list[Array]) -> None:
        self._layouts = self._row_major = None  # an interrupted build must match nothing
        self._table = TensorTable("gradient", names, arrays)
        self._pointers = ffi.new("void *[]", len(arrays))
        self._addresses = np.frombuffer(ffi.buffer(self._pointers), np.uintp)
        self._layouts = names, self._table.layouts
        if all(array.flags.c_contiguous for array in arrays):
            self._row_major = names, list(map(_dtype_of, arrays)), self._table.shapes
