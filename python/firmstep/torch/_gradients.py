"""Describes each step's gradients to the core. For a small model, this is most of the step."""

from typing import Any

import numpy as np
from torch import Tensor

from .._errors import InvalidArgument
from .._tensors import Array, TensorTable
from ..lowlevel import ffi
from ._roster import Member
from ._tensors import addresses, is_placed_like, is_sharded, layouts, local, view_of

_ENTRY = np.dtype((np.void, ffi.sizeof("fstep_tensor")))


class Gradients:
    """Every member is described once. A step copies the entries of those that have a gradient,
    and fills in the addresses."""

    def __init__(self, members: list[Member], arrays: list[Array]) -> None:
        self._members = members
        self._sharded = any(is_sharded(member.parameter) for member in members)
        # Autograd lays a gradient out like its parameter, so that is the first guess.
        self._layouts = layouts([local(member.parameter) for member in members])
        self._types = {Tensor}
        self._table = TensorTable("gradient", [member.name for member in members], arrays)
        self._chosen_entries = _entries(self._table)
        self._entries = self._chosen_entries.copy()
        self._relaid: dict[int, TensorTable] = {}
        self._chosen: list[int] | None = None
        self._expected: list[Any] = []

    def describe(self, chosen: list[int], gradients: list[Tensor]) -> TensorTable:
        """`chosen` has the index of each gradient's member. The caller keeps the tensors alive."""
        if self._sharded:
            gradients = list(map(self._local, chosen, gradients))
        if chosen != self._chosen:
            self._choose(chosen)
        try:
            usual = self._types.issuperset(map(type, gradients))
            if usual and layouts(gradients) == self._expected:
                return self._point_at(gradients)
        except RuntimeError:  # a sparse tensor has no address, and may have no strides
            pass
        for index, gradient in zip(chosen, gradients, strict=True):
            self._examine(index, gradient)
        self._choose(chosen)
        return self._point_at(gradients)

    def _local(self, index: int, gradient: Tensor) -> Tensor:
        member = self._members[index]
        if not is_placed_like(member.parameter, gradient):
            raise InvalidArgument(f"gradient {member.name!r} is not sharded like its parameter")
        return local(gradient)

    def _choose(self, chosen: list[int]) -> None:
        self._chosen = None  # an interrupted choice must match nothing
        self._chosen_entries[: len(chosen)] = self._entries[chosen]
        self._table.count = len(chosen)
        self._expected = list(map(self._layouts.__getitem__, chosen))
        self._chosen = chosen

    def _examine(self, index: int, gradient: Tensor) -> None:
        self._chosen = None
        name = self._members[index].name
        if is_sharded(gradient):
            raise InvalidArgument(f"gradient {name!r} is sharded, and its parameter is not")
        array = view_of(gradient, "gradient", name)
        self._types.add(type(gradient))
        if (layout := layouts([gradient])[0]) != self._layouts[index]:
            table = TensorTable("gradient", [name], [array])
            self._layouts[index] = None
            self._relaid[index], self._entries[index] = table, _entries(table)[0]
            self._layouts[index] = layout

    def _point_at(self, gradients: list[Tensor]) -> TensorTable:
        self._table.addresses[: len(gradients)] = addresses(gradients)
        return self._table


def _entries(table: TensorTable) -> Array:
    return np.frombuffer(ffi.buffer(table.cdata), _ENTRY)
