"""One parameter's moments in the arena, and the tensors over them that `optimizer.state` shows."""

import weakref
from typing import Any

import torch
from torch import Tensor

from .._base.tensors import Array
from ._core import Core
from ._moments import Int8Entry, Moment
from ._roster import Member
from ._tensors import local


class Views:
    def __init__(self, core: Core, member: Member) -> None:
        self.core = core
        self._member = member
        self._slot, self._memory = core.locate(member.name, member.group)
        self.tensors: dict[str, Tensor] = {}
        self._addresses: dict[str, int] = {}  # whoever holds a tensor can move it
        self._counter: Tensor | None = None
        # torch's SGD counts no steps. Ours must for small state, whose rounding depends on them.
        self._counts = core.algorithm == "adamw" or core.state_dtype != "float32"

    def history(self) -> tuple[int, bool]:
        """The step count, and whether the moments hold anything."""
        return self.core.history(self._slot)

    def is_live(self, key: str, tensor: Tensor | None) -> bool:
        handed_out = tensor is not None and tensor is self.tensors.get(key)
        return handed_out and local(tensor).data_ptr() == self._addresses[key]

    def load(self, step: int, sources: dict[str, Tensor]) -> bool:
        """A moment without a source becomes zero. Returns whether there is anything to show."""
        for moment, memory in zip(self._member.moments, self._memory, strict=False):
            if not self.is_live(moment.key, source := sources.get(moment.key)):
                self.release(moment.key)
                if source is None:
                    memory[...] = 0
                else:
                    self._hand_out(moment, moment.store(source, memory, self.core.state_dtype))
        warm = bool(sources and self._memory)
        self.core.set_history(self._slot, step, warm)
        return warm

    def release(self, key: str) -> None:
        """Whoever still holds the view, as an earlier state dict does, is left with a copy."""
        if key in self.tensors:
            reference = weakref.ref(local(self.tensors.pop(key)))
            if (held := reference()) is not None:
                held.data = held.clone()

    def show(self, entry: dict[str, Any], step: Array) -> dict[str, Any]:
        """Puts the views in the place of the entry's moments, and leaves the user's own keys."""
        moments, state_dtype = self._member.moments, self.core.state_dtype
        if state_dtype == "int8":
            entry = entry if isinstance(entry, Int8Entry) else Int8Entry(entry)
            entry.moments = moments
        shown = {"step": self._count(step, entry.get("step"))} if self._counts else {}
        for moment, memory in zip(moments, self._memory, strict=False):
            if moment.key not in self.tensors:
                self._hand_out(moment, moment.wrap(memory, state_dtype))
            shown[moment.key_for(state_dtype)] = self.tensors[moment.key]
        entry.update(shown)  # first and at once, so that an interrupt leaves a whole entry
        if len(entry) > len(shown):
            for key in {key for moment in moments for key in moment.all_keys} - shown.keys():
                entry.pop(key, None)
        return entry

    def _count(self, step: Array, present: object) -> Tensor:
        if self._counter is not None and present is self._counter:
            self._counter.data = torch.from_numpy(step)  # so that it goes on counting
        else:
            self._counter = torch.from_numpy(step)
        return self._counter

    def _hand_out(self, moment: Moment, tensor: Tensor) -> None:
        self.tensors[moment.key] = tensor
        self._addresses[moment.key] = local(tensor).data_ptr()
