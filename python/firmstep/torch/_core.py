"""The NumPy optimizer, with the few extra calls that following torch takes."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from .._base.address_space import reserve
from .._base.errors import Error, NonFiniteGradient
from .._base.tensors import Array, TensorTable, address_of, as_parameter, encode_name
from .._optimizer import optimizer as _optimizer
from .._optimizer.group import Group
from .._optimizer.specs import GroupSpecs
from ..lowlevel import ffi, lib
from ._threads import torch_threads, use_torch_threads


class Core(_optimizer.Optimizer):
    _may_be_empty = True  # every tensor may be frozen, or belong to another rank

    def __init__(self, groups: list[dict[str, Any]], options: Mapping[str, Any]) -> None:
        super().__init__(groups, {}, **options)
        self.moments = self._algorithm.moments
        self._info = ffi.new("fstep_slot_info *")
        self._start, self._size = address_of(self._handle.arena), self._handle.arena.size
        # While a state dict holds a view of this, no other optimizer is let into the same `arena=`.
        holder = ffi.gc(ffi.cast("char *", self._start), lambda _, handle=self._handle: None)
        self._bytes = ffi.buffer(holder, self._size)
        self._follows_torch = options.get("threads") is None
        self._followed: object = None

    @cached_property
    def state_dtype(self) -> str:
        return super().state_dtype

    @property
    def lock(self) -> Any:
        return self._handle.lock

    def follow_torch_threads(self) -> None:
        if self._follows_torch and (threads := torch_threads()) != self._followed:
            use_torch_threads(self._handle, *threads)
            self._followed = threads

    def add(self, groups: list[dict[str, Any]], joins: list[Group | None]) -> list[Group]:
        """Adds the tensors of all groups or of none, and returns the group that each went to."""
        specs = GroupSpecs(self._algorithm, list(groups), {}, as_parameter)
        for spec, group in zip(specs.cdata, joins, strict=True):
            if group is not None:
                spec.join = group.cdata
        before = len(self.groups)
        self._handle.add(specs)
        created = iter(self.groups[before:])
        return [group or next(created) for group in joins]

    def mark(self) -> tuple[Any, int, int]:
        return lib.fstep_get_mark(self._handle.cdata), len(self._params), len(self.groups)

    def rewind(self, mark: tuple[Any, int, int]) -> None:
        """Releases the tensors, groups and state that were added since the mark."""
        arena, tensors, groups = mark
        self.abort()  # an interrupt may have left a step prepared
        self._handle.call(lib.fstep_rewind, arena)
        del self._groups[groups:]
        while len(self._params) > tensors:
            self._params.popitem()

    def move(self, name: str, array: Array) -> None:
        table = TensorTable("parameter", [name], [array])
        self._handle.call(lib.fstep_move_parameter, table.cdata, describe=table.describe)
        self._params[name] = array

    def park(self, name: str) -> None:
        """Lets go of a tensor's memory, for addresses that nothing else has and nothing touches."""
        if (array := self._params[name]).size:
            nowhere = reserve(array.nbytes)
            self.move(name, np.ndarray(array.shape, array.dtype, nowhere, strides=array.strides))

    def holds(self, address: int) -> bool:
        return 0 <= address - self._start < self._size

    def vacate(self) -> None:
        """Lets another core into the arena, though a traceback may keep this one alive."""
        self._handle.vacate()

    def allocate_state_for(self, names: list[str]) -> None:
        zeros = [np.broadcast_to(np.float32(0), self._params[name].shape) for name in names]
        table = TensorTable("gradient", names, zeros)
        self._handle.call(lib.fstep_allocate_state_for, table.cdata, table.count)

    def moment_count(self, group: Group) -> int:
        return 2 + int(group.amsgrad) if self.algorithm == "adamw" else int(group.momentum != 0)

    def locate(self, name: str, group: Group) -> tuple[Any, list[Array]]:
        """The slot, and its moments: float32 laid out like the parameter, or else encoded bytes."""
        slot, info = lib.fstep_find_slot(self._handle.cdata, encode_name(name)), self._info
        lib.fstep_inspect_slot(self._handle.cdata, slot, info)
        like = self._params[name]
        plain = self.state_dtype == "float32"
        shape, dtype = (like.shape, like.dtype) if plain else (info.moment_bytes, np.dtype("uint8"))
        if not like.size:  # which has no state in the core, but has in torch
            return slot, [np.empty(shape, dtype)] * self.moment_count(group)
        strides = like.strides if plain else None
        starts = ffi.unpack(ffi.cast("uintptr_t *", info.moments), info.moment_count)
        return slot, [
            np.ndarray(shape, dtype, self._bytes, start - self._start, strides) for start in starts
        ]

    def history(self, slot: Any) -> tuple[int, bool]:
        lib.fstep_inspect_slot(self._handle.cdata, slot, self._info)
        return self._info.step, self._info.warm

    def set_history(self, slot: Any, step: int, warm: bool) -> None:
        """Cannot fail outside a step."""
        lib.fstep_set_slot_history(self._handle.cdata, slot, step, warm, ffi.NULL)

    @property
    def deferred_bytes(self) -> int:
        with self._handle.lock:
            return int(lib.fstep_deferred_bytes(self._handle.cdata))

    def _describe(self, gradients: Any) -> tuple[TensorTable, object]:
        """Here `step` takes a table that is ready for C."""
        return gradients, None

    def prepare(self, table: TensorTable) -> Any:
        """The first half of a step. Returns its report."""
        arguments = table.cdata, table.count, self._report
        self._handle.call(lib.fstep_prepare, *arguments, describe=table.describe)
        return self._report

    def would_take(self, table: TensorTable) -> bool:
        try:
            report = self.prepare(table)
        except Error:
            return False
        finally:
            self.abort()
        return bool(report.clip_factor <= report.safe_factor)

    def abort(self) -> None:
        lib.fstep_abort(self._handle.cdata)

    def commit(self, table: TensorTable, clip_factor: float) -> None:
        self._handle.call(lib.fstep_commit, clip_factor, describe=table.describe)

    def skips(self, error: Exception) -> bool:
        return self._skip and isinstance(error, NonFiniteGradient)


class AdamWCore(Core):
    algorithm = "adamw"


class SGDCore(Core):
    algorithm = "sgd"
