"""One parameter's state in the core, and the tensors over it that its entry shows."""

import weakref
from functools import cached_property
from itertools import zip_longest
from typing import Any, TypeGuard

import torch
from torch import Tensor

from .._base.arguments import step_count
from .._base.errors import InvalidArgument
from .._base.tensors import Array
from ._core import Core, Slot
from ._decoded import Int8Entry
from ._internals import local
from ._moments import moments_of, state_dtype_of
from ._settings import plain

FLOAT32_LIMIT = 2**24  # where a float32 "step" stops counting, as torch's does
_ADAM_KEYS = ("step", "exp_avg", "exp_avg_sq")


class Views:
    def __init__(self, core: Core, slot: Slot) -> None:
        self.core, self.slot = core, slot
        self.tensors: dict[str, Tensor] = {}
        #: Tensors in shared memory, which the arena is not. They stay in the entry, and are copied
        #: in before each step and out after it.
        self.shared: dict[str, Tensor] = {}
        self._moments = moments_of(slot.parameter, core.algorithm.moments)
        self._addresses: dict[str, int] = {}  # whoever holds a tensor can move it

    @cached_property
    def _memory(self) -> list[Array]:
        return self.core.moments(self.slot)

    def _is_live(self, key: str, tensor: Tensor | None) -> bool:
        handed_out = tensor is not None and tensor is self.tensors.get(key)
        return handed_out and local(tensor).data_ptr() == self._addresses.get(key)

    def count(self, entry: dict[str, Any]) -> int:
        """The entry's step count. The core's goes on where the entry's has stopped."""
        step = step_count(plain("step", entry.get("step", 0)))
        if step == FLOAT32_LIMIT and self._is_live("step", entry["step"]):
            return max(step, int(self.core.inspect(self.slot).step))
        return step

    # ---- From torch to the core ----

    def read(self, entry: Any, check_live: bool) -> tuple[int, dict[str, Tensor]]:
        """The entry's step count and moments, checked."""
        if not isinstance(entry, dict):
            raise self._refusal("must be a dict")
        sources = {}
        for moment in self._moments:
            if (source := moment.find(entry)) is None:
                continue
            if not isinstance(source, Tensor):
                raise self._refusal(f"has no tensor under {moment.key!r}, but {source!r:.40}")
            if not (live := self._is_live(moment.key, source)) or check_live:
                moment.check(source, self.slot.name)
            if not live and self.core.holds(local(source).data_ptr()):
                source = source.clone()  # or it might be overwritten before its turn
            if is_shared(source) and state_dtype_of(source) != self.core.state_dtype:
                raise self._refusal(f"is in shared memory, so it must be {self.core.state_dtype}")
            sources[moment.key] = source
        if "betas" not in self.core.algorithm.settings:
            if not sources and ("exp_avg" in entry or "exp_avg_int8" in entry):
                raise self._refusal("is Adam's, not SGD's")
        elif sources or "step" in entry:
            for key in _ADAM_KEYS:
                if key not in (entry if key == "step" else sources):
                    raise self._refusal(f"lacks {key!r}")
        return self.count(entry) if sources else 0, sources

    def _refusal(self, fault: str) -> InvalidArgument:
        return InvalidArgument(f"the state of parameter {self.slot.name!r} {fault}")

    def load(self, core: Core, slot: Slot, step: int, sources: dict[str, Tensor]) -> None:
        """Cannot fail, after `read`. A moment without a source becomes zero."""
        if core is not self.core:
            self.core, self.slot, self._addresses, self._memory = core, slot, {}, core.moments(slot)
        self.shared = {key: source for key, source in sources.items() if is_shared(source)}
        for moment, memory in zip_longest(self._moments, self._memory):
            if self._is_live(key := moment.key, source := sources.get(key)):
                continue
            if key in self.shared and source is self.tensors.get(key):
                del self.tensors[key]
            elif source is not self.tensors.get(key) or memory is None:
                self.release(key)
            if memory is not None and source is not None:
                self._keep(key, moment.store(source, memory, core.state_dtype))
            elif memory is not None:
                memory[...] = 0
        core.set_history(slot, step, bool(sources and self._memory))

    def release(self, key: str) -> None:
        """Whoever still holds the view, as an earlier state dict does, is left with a copy."""
        if key in self.tensors:
            reference = weakref.ref(local(self.tensors.pop(key)))
            if (held := reference()) is not None:
                held.data = held.clone()

    def _keep(self, key: str, view: Tensor) -> Tensor:
        """A tensor that was handed out before becomes this view, and so stays live."""
        if (kept := self.tensors.setdefault(key, view)) is not view:
            local(kept).data = local(view)
        self._addresses[key] = local(view).data_ptr()
        return kept

    # ---- From the core to torch ----

    def show(self, entry: dict[str, Any], count: Array) -> dict[str, Any]:
        """Puts the views in the place of the entry's moments, and leaves the user's own keys."""
        state_dtype, shown = self.core.state_dtype, {}
        if state_dtype == "int8":
            entry = entry if isinstance(entry, Int8Entry) else Int8Entry(entry)
            entry.moments = self._moments
        # torch's SGD counts no steps. Ours must for small state, whose rounding depends on them.
        if "betas" in self.core.algorithm.settings or state_dtype != "float32":
            if is_shared(counter := entry.get("step")):
                self.shared["step"] = counter
            if "step" in self.shared or counter is not self.tensors.get("step"):
                self.tensors.pop("step", None)
            shown["step"] = self._shown("step", self._keep("step", torch.from_numpy(count)))
        for moment, memory in zip(self._moments, self._memory, strict=False):
            if moment.key not in self.tensors:
                self._keep(moment.key, moment.wrap(memory, state_dtype))
            shown[moment.key_for(state_dtype)] = self._shown(moment.key, self.tensors[moment.key])
        entry.update(shown)  # first and at once, so that an interrupt leaves a whole entry
        if len(entry) > len(shown):
            for key in {key for moment in self._moments for key in moment.all_keys} - shown.keys():
                dict.pop(entry, key, None)
        return entry

    def _shown(self, key: str, view: Tensor) -> Tensor:
        if key in self.shared:
            local(self.shared[key]).detach().copy_(local(view))
        return self.shared.get(key, view)


def is_shared(value: object) -> TypeGuard[Tensor]:
    part = local(value)
    return isinstance(part, Tensor) and part.is_cpu and part.is_shared()  # type: ignore[no-untyped-call]
