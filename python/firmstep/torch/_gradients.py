"""Describes each step's gradients to the core. For a small model, this is most of the step."""

from collections.abc import Mapping

import numpy as np
from torch import Tensor

from .._base.errors import InvalidArgument
from .._base.tensors import Array, TensorTable
from ..lowlevel import ffi
from ._roster import Member
from ._tensors import addresses, guard, is_placed_like, is_sharded, layouts, local, view_of

_ENTRY = np.dtype((np.void, ffi.sizeof("fstep_tensor")))  # copies faster than one with fields


class Gradients:
    """Every member is described once. A step copies the entries of those that have a gradient,
    and fills in the addresses."""

    def __init__(self, members: list[Member], arrays: Mapping[str, Array]) -> None:
        self._members = members
        self._sharded = any(is_sharded(member.parameter) for member in members)
        # Autograd lays a gradient out like its parameter, so that is the first guess.
        self._layouts = layouts([local(member.parameter) for member in members])
        names = [member.name for member in members]
        self._table = TensorTable("gradient", names, [arrays[name] for name in names])
        self._chosen_entries = _entries(self._table)
        self._entries = self._chosen_entries.copy()
        self._relaid: dict[int, TensorTable] = {}  # they own the entries' strides
        self._chosen: list[int] | None = None

    def describe(self, chosen: list[int], gradients: list[Tensor]) -> TensorTable:
        """`chosen` has the index of each gradient's member. The caller keeps the tensors alive."""
        if self._sharded:
            gradients = list(map(self._local, chosen, gradients))
        try:
            found = addresses(gradients)
        except RuntimeError:  # a sparse tensor has none
            self._examine_all(chosen, gradients)
            raise
        if chosen != self._chosen or not self._are_as_before(*gradients):
            self._choose(chosen, gradients)
            found = addresses(gradients)  # which resolving a negation changes
        self._addresses[:] = found
        return self._table

    def _local(self, index: int, gradient: Tensor) -> Tensor:
        member = self._members[index]
        if not is_placed_like(member.parameter, gradient):
            raise InvalidArgument(f"gradient {member.name!r} is not sharded like its parameter")
        return local(gradient)

    def _choose(self, chosen: list[int], gradients: list[Tensor]) -> None:
        self._chosen = None  # a refused or interrupted choice must match nothing
        expected = list(map(self._layouts.__getitem__, chosen))
        if set(map(type, gradients)) != {Tensor} or layouts(gradients) != expected:
            self._examine_all(chosen, gradients)
        self._table.count = count = len(chosen)
        self._chosen_entries[:count] = self._entries[chosen]
        self._addresses = self._table.addresses[:count]
        self._are_as_before = guard(gradients)
        self._chosen = chosen

    def _examine_all(self, chosen: list[int], gradients: list[Tensor]) -> None:
        self._chosen = None
        for index, gradient in zip(chosen, gradients, strict=True):
            name = self._members[index].name
            if is_sharded(gradient):
                raise InvalidArgument(f"gradient {name!r} is sharded, and its parameter is not")
            if gradient.is_neg():  # as autograd can leave it, after a complex conjugate
                gradient.data = gradient.resolve_neg()
            array = view_of(gradient, "gradient", name)
            if (layout := layouts([gradient])[0]) != self._layouts[index]:
                table = TensorTable("gradient", [name], [array])
                self._layouts[index] = None
                self._relaid[index], self._entries[index] = table, _entries(table)[0]
                self._layouts[index] = layout


def _entries(table: TensorTable) -> Array:
    return np.frombuffer(ffi.buffer(table.cdata), _ENTRY)
