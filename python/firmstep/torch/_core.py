"""One optimizer of the C core, over torch's parameters."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from .._base.errors import BAD_NUMBERS, Error, NonFiniteGradient
from .._base.tensors import Array, TensorTable, address_of, encode_name
from .._optimizer.group import Group
from .._optimizer.handle import Handle, Mark
from .._optimizer.optimizer import StepInfo
from .._optimizer.specs import GroupSpecs
from .._settings import ALGORITHMS
from ..lowlevel import ffi, lib
from ._threads import threads_for, torch_threads


@dataclass(eq=False)
class Slot:
    """A trained parameter, and the core's record of it."""

    parameter: Tensor
    name: str
    array: Array | None  # None while the core has let go of the parameter's memory
    group: Any = None  # its fstep_group
    cdata: Any = None  # its fstep_slot


class Spec(NamedTuple):
    """Parameters to add: as a new group with these settings, or to the fstep_group `join`."""

    settings: Mapping[str, Any]
    slots: list[Slot]
    join: Any = None


class Core:
    def __init__(self, algorithm: str, specs: list[Spec], options: Mapping[str, Any]) -> None:
        self.algorithm = ALGORITHMS[algorithm]
        self.slots: dict[int, Slot] = {}  # by the id of the parameter
        self.handle = Handle(algorithm, self._to_c(specs), **options)
        self._keep(specs, self.handle.groups())
        self.state_dtype = self.handle.state_dtype
        self.report, self._error = ffi.new("fstep_report *"), ffi.new("fstep_error *")
        self._info = ffi.new("fstep_slot_info *")
        self._start, self._size = address_of(self.handle.arena), self.handle.arena.size
        # The moments are views of `_bytes`, which keeps the handle alive. So no other optimizer is
        # let into the same `arena=` while a state dict still holds one of them.
        holder = ffi.gc(ffi.cast("char *", self._start), lambda _, handle=self.handle: None)
        self._bytes = ffi.buffer(holder, self._size)
        self._follows_torch = options.get("threads") is None
        self._threads: object = None

    # ---- Parameters ----

    def add(self, specs: list[Spec]) -> None:
        before = len(self.handle.groups())
        self.handle.add(self._to_c(specs))
        self._keep(specs, self.handle.groups()[before:])

    def _to_c(self, specs: list[Spec]) -> GroupSpecs:
        taken, repeats = {"", *(slot.name for slot in self.slots.values())}, itertools.count(2)
        for slot in (slot for spec in specs for slot in spec.slots):
            while slot.name in taken:  # torch allows a name twice
                slot.name += f"#{next(repeats)}"
            taken.add(slot.name)
        groups = [{**s.settings, "params": {one.name: one.array for one in s.slots}} for s in specs]
        converted = GroupSpecs(self.algorithm, list(groups), {}, lambda array, _: array)
        for target, spec in zip(converted.cdata, specs, strict=True):
            target.join = spec.join or ffi.NULL
        return converted

    def _keep(self, specs: list[Spec], new_groups: list[Any]) -> None:
        for spec in specs:
            group = spec.join or new_groups.pop(0)
            for slot in spec.slots:
                slot.group = group
                slot.cdata = lib.fstep_find_slot(self.handle.cdata, encode_name(slot.name))
                self.slots[id(slot.parameter)] = slot

    def move(self, slot: Slot, array: Array) -> None:
        self.handle.move(slot.name, array)
        slot.array = array

    def let_go(self, slot: Slot) -> None:
        """Forgets the parameter's memory, which may then be freed or serve another."""
        if (array := slot.array) is not None:
            slot.array = None
            self.handle.let_go(slot.name)
            self.handle.params[slot.name] = _zeros(array.shape)

    def rewind(self, mark: Mark) -> None:
        """Releases the parameters, groups and state that were added since the mark."""
        self.abort()  # an interrupt may have left a step prepared
        self.handle.rewind(mark)
        self.slots = {k: slot for k, slot in self.slots.items() if slot.name in self.handle.params}

    def group(self, cdata: Any) -> Group:
        return Group(self.handle, cdata)

    # ---- State ----

    def reserve(self, slots: list[Slot]) -> None:
        """Reserves the state of these parameters, if it was deferred."""
        if self.handle.deferred_bytes:
            names, params = [slot.name for slot in slots], self.handle.params
            table = TensorTable("gradient", names, [_zeros(params[name].shape) for name in names])
            self.handle.call(lib.fstep_allocate_state_for, table.cdata, table.count)

    def moment_count(self, group: Any) -> int:
        return int(lib.fstep_moment_count(self.algorithm.cdata, lib.fstep_get_hyper(group)))

    def moments(self, slot: Slot) -> list[Array]:
        """Those that are reserved: float32 laid out like the parameter, or else encoded bytes."""
        info, like = self.inspect(slot), self.handle.params[slot.name]
        plain = self.state_dtype == "float32"
        shape, dtype = (like.shape, like.dtype) if plain else (info.moment_bytes, np.dtype("uint8"))
        if not like.size:  # which has no state in the core, but has in torch
            return [np.empty(shape, dtype)] * self.moment_count(slot.group)
        strides = like.strides if plain else None
        starts = ffi.unpack(ffi.cast("uintptr_t *", info.moments), info.moment_count)
        return [np.ndarray(shape, dtype, self._bytes, at - self._start, strides) for at in starts]

    def holds(self, address: int) -> bool:
        return 0 <= address - self._start < self._size

    def inspect(self, slot: Slot) -> Any:
        """Its fstep_slot_info, until the next call."""
        lib.fstep_inspect_slot(self.handle.cdata, slot.cdata, self._info)
        return self._info

    def set_history(self, slot: Slot, step: int, warm: bool) -> None:
        """`warm` says that the moments hold values from earlier steps. Only fails inside a step."""
        lib.fstep_set_slot_history(self.handle.cdata, slot.cdata, step, warm, ffi.NULL)

    # ---- Stepping ----

    def follow_torch_threads(self) -> None:
        if self._follows_torch and (threads := torch_threads()) != self._threads:
            self.handle.use_threads(threads_for(*threads))
            self._threads = threads

    def step(self, table: TensorTable) -> StepInfo:
        failed = lib.fstep_step(
            self.handle.cdata, table.cdata, table.count, self.report, self._error
        )
        if failed and not (self.handle.skips and self._error.reason in BAD_NUMBERS):
            raise self._refusal(table)
        return StepInfo(self.report.grad_norm, not failed)

    def prepare(self, table: TensorTable) -> None:
        """The first half of a step, which fills in `report`. `commit` or `abort` must follow."""
        if lib.fstep_prepare(self.handle.cdata, table.cdata, table.count, self.report, self._error):
            raise self._refusal(table)

    def commit(self, table: TensorTable, clip_factor: float) -> None:
        if lib.fstep_commit(self.handle.cdata, clip_factor, self._error):
            raise self._refusal(table)

    def abort(self) -> None:
        lib.fstep_abort(self.handle.cdata)

    def _refusal(self, table: TensorTable) -> Error:
        refusal = self.handle.refusal(self._error, table)
        if isinstance(refusal, NonFiniteGradient):
            return NonFiniteGradient(f'{refusal}; nonfinite="skip" leaves such steps out')
        return refusal


def _zeros(shape: tuple[int, ...]) -> Array:
    """Zeros that take no memory."""
    return np.broadcast_to(np.float32(0), shape)
