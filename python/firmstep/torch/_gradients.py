"""Describes each step's gradients to the core. For a small model, this is most of the step."""

from itertools import compress, repeat
from operator import attrgetter, is_not
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._base.errors import InvalidArgument
from .._base.tensors import TensorTable
from .._base.torch_memory import resolved
from ..lowlevel import ffi
from ._core import Slot
from ._internals import guard, is_sharded, local
from ._tensors import addresses, is_placed_like, view_of

Described = tuple[list[int], TensorTable, list[Tensor]]
"""The indices of the slots to step, their gradients' table, and the tensors that it points at."""

_ENTRY = np.dtype((np.void, ffi.sizeof("fstep_tensor")))  # copies faster than one with fields
_grad_of = attrgetter("grad")
_kind_of = attrgetter("__class__", "layout", "is_cpu", "dtype")


class Gradients:
    """Autograd lays a gradient out like its parameter. So every parameter is described once, and
    a step copies the entries of those that have a gradient, and fills in the addresses."""

    def __init__(self, slots: list[Slot]) -> None:
        self._slots = slots
        self._parameters = [slot.parameter for slot in slots]
        self._everyone = list(range(len(slots)))
        self._sharded = any(map(is_sharded, self._parameters))
        self._layouts = _layouts(list(map(local, self._parameters)))
        arrays: list[Any] = [slot.array for slot in slots]
        self._usual = TensorTable("gradient", [slot.name for slot in slots], arrays)
        self._usual_entries = np.frombuffer(ffi.buffer(self._usual.cdata), _ENTRY)
        self._all_entries = self._usual_entries.copy()
        self._chosen: list[int] | None = None

    def describe_all(self) -> Described:
        gradients = list(map(_grad_of, self._parameters))
        if self._chosen is self._everyone and not self._sharded and self._are_as_before(*gradients):
            self._addresses[:] = addresses(gradients)
            return self._everyone, self._table, gradients
        present = list(map(is_not, gradients, repeat(None)))
        chosen = list(compress(self._everyone, present))
        return self.describe(chosen, list(compress(gradients, present)))

    def describe(self, chosen: list[int], gradients: list[Tensor]) -> Described:
        if self._sharded:
            gradients = list(map(self._local, chosen, gradients))
        if chosen != self._chosen or not self._are_as_before(*gradients):
            self._choose(chosen, gradients)
        self._addresses[:] = addresses(gradients)
        return chosen, self._table, gradients

    def _local(self, index: int, gradient: Tensor) -> Tensor:
        slot = self._slots[index]
        if not is_placed_like(slot.parameter, gradient):
            raise InvalidArgument(f"gradient {slot.name!r} is not sharded like its parameter")
        return local(gradient)

    def _choose(self, chosen: list[int], gradients: list[Tensor]) -> None:
        self._chosen = None  # a refused or interrupted choice must match nothing
        if _are_plain(gradients) and _layouts(gradients) == [self._layouts[i] for i in chosen]:
            self._table, self._usual.count = self._usual, len(chosen)
            self._usual_entries[: len(chosen)] = self._all_entries[chosen]
        else:
            names = [self._slots[index].name for index in chosen]
            if sharded := list(compress(names, map(is_sharded, gradients))):
                raise InvalidArgument(f"gradient {sharded[0]!r} is sharded, unlike its parameter")
            gradients[:] = map(resolved, gradients)
            arrays = list(map(view_of, gradients, repeat("gradient"), names))
            self._table = TensorTable("gradient", names, arrays)
        self._addresses = self._table.addresses[: len(chosen)]
        self._are_as_before = guard(gradients)
        self._chosen = self._everyone if chosen == self._everyone else chosen


def _are_plain(tensors: list[Tensor]) -> bool:
    """Autograd leaves some gradients negated lazily, and gives some zeros no memory at all."""
    if set(map(_kind_of, tensors)) != {(Tensor, torch.strided, True, torch.float32)}:
        return False
    return not any(map(Tensor.is_neg, tensors)) and all(addresses(tensors))


def _layouts(tensors: list[Tensor]) -> list[Any]:
    return list(zip(map(Tensor.size, tensors), map(Tensor.stride, tensors), strict=True))
