"""One parameter's state in the core, and the tensors over it that its entry shows."""

import weakref
from functools import cached_property
from itertools import zip_longest
from typing import Any, NamedTuple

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
from ._tensors import place_of

FLOAT32_LIMIT = 2**24  # where a float32 "step" stops counting, as torch's does
_ADAM_KEYS = ("step", "exp_avg", "exp_avg_sq")


class Checked(NamedTuple):
    """What an entry holds, once it is known to be sound."""

    step: int
    moments: dict[str, Tensor]
    shared: dict[str, Tensor]


class Views:
    def __init__(self, core: Core, slot: Slot) -> None:
        self.core, self.slot = core, slot
        self.tensors: dict[str, Tensor] = {}
        #: Tensors in shared memory, which the arena is not. They stay in the entry, and are copied
        #: in before each step and out after it.
        self.shared: dict[str, Tensor] = {}
        self._moments = moments_of(slot.parameter, core.algorithm.moments)
        self._places: dict[str, object] = {}  # whoever holds a tensor can move or transpose it

    @cached_property
    def _memory(self) -> list[Array]:
        return self.core.moments(self.slot)

    def _is_live(self, key: str, tensor: Tensor | None) -> bool:
        """Whether it is the tensor that was handed out, and still shows the core's state."""
        if tensor is None or tensor is not self.tensors.get(key):
            return False
        return place_of(tensor) == self._places.get(key)

    def count(self, entry: dict[str, Any]) -> int:
        """The entry's step count. The core's goes on where the entry's has stopped."""
        step = step_count(plain("step", entry.get("step", 0)))
        if step == FLOAT32_LIMIT and self._is_live("step", entry["step"]):
            return max(step, int(self.core.inspect(self.slot).step))
        return step

    # ---- From torch to the core ----

    def read(self, entry: Any, loading: bool) -> Checked:
        if not isinstance(entry, dict):
            raise self._refusal("must be a dict")
        sources = {}
        for moment in self._moments:
            if (source := moment.find(entry)) is None:
                continue
            if not isinstance(source, Tensor):
                raise self._refusal(f"has no tensor under {moment.key!r}, but {source!r:.40}")
            # torch.distributed.checkpoint reads into the live tensors, and then loads those.
            if not (live := self._is_live(moment.key, source)) or loading:
                moment.check(source, self.slot.name)
            if not live and self.core.holds(local(source).data_ptr()):
                source = self._out_of_the_arena(moment.key, source)
            sources[moment.key] = source
        if "betas" not in self.core.algorithm.settings:
            if not sources and ("exp_avg" in entry or "exp_avg_int8" in entry):
                raise self._refusal("is Adam's, not SGD's")
        elif sources or "step" in entry:
            for key in _ADAM_KEYS:
                if key not in (entry if key == "step" else sources):
                    raise self._refusal(f"lacks {key!r}")
        if not sources:
            return Checked(0, {}, {})
        # A load copies, and must never write to the caller's tensors.
        shared = self._find_shared(entry, sources, loading) if self.shared or not loading else {}
        return Checked(self.count(entry), sources, shared)

    @torch.inference_mode(False)
    def _out_of_the_arena(self, key: str, source: Tensor) -> Tensor:
        """A source in the arena might be overwritten before it has been read."""
        if source is not self.tensors.get(key):
            return source.clone()
        local(source).data = local(source).clone()  # so that whoever holds it keeps the state
        return source

    def _find_shared(self, entry: Any, sources: dict[str, Tensor], loading: bool) -> dict[str, Any]:
        shared = {
            key: value
            for key, value in {"step": entry.get("step"), **sources}.items()
            if _is_shared(value) and (not loading or value is self.shared.get(key))
        }
        if any(state_dtype_of(sources[k]) != self.core.state_dtype for k in shared if k != "step"):
            raise self._refusal(f"is in shared memory, so it must be {self.core.state_dtype}")
        return shared

    def _refusal(self, fault: str) -> InvalidArgument:
        return InvalidArgument(f"the state of parameter {self.slot.name!r} {fault}")

    def load(self, core: Core, slot: Slot, entry: Checked) -> None:
        """Cannot fail, after `read`. A moment without a source becomes zero."""
        if core is not self.core:
            self.core, self.slot, self._places, self._memory = core, slot, {}, core.moments(slot)
        step, sources, self.shared = entry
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
        self._places[key] = place_of(view)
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
            if "step" in self.shared or entry.get("step") is not self.tensors.get("step"):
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


def _is_shared(value: object) -> bool:
    part = local(value)
    return isinstance(part, Tensor) and part.is_cpu and part.untyped_storage().is_shared()
