"""Shows the core's state in `optimizer.state`, and takes in whatever is put there.

Loading a state dict is one way to put something there. Wrappers and users also assign entries,
delete them and edit them in place, and all of that must mean what it means in torch.
"""

import weakref
from collections.abc import Iterable, MutableMapping
from functools import cached_property
from itertools import chain
from operator import is_
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._base.arguments import step_count
from .._base.errors import InvalidArgument
from .._base.tensors import Array
from ._core import Core, Slot
from ._internals import local
from ._moments import Int8Entry, moments_of
from ._tensors import addresses

State = MutableMapping[Tensor, Any]

_ADAM_KEYS = ("step", "exp_avg", "exp_avg_sq")
_ONE = np.ones((), np.float32)  # adds in half the time of a plain 1


class Views:
    """The tensors over one parameter's state in the core, which its entry shows."""

    def __init__(self, core: Core, slot: Slot) -> None:
        self.core, self.slot = core, slot
        self.moments = moments_of(slot.parameter, core.algorithm.moments)
        self.tensors: dict[str, Tensor] = {}
        self._addresses: dict[str, int] = {}  # whoever holds a tensor can move it

    @cached_property
    def _memory(self) -> list[Array]:
        return self.core.moments(self.slot)

    def is_live(self, key: str, tensor: Tensor | None) -> bool:
        handed_out = tensor is not None and tensor is self.tensors.get(key)
        return handed_out and local(tensor).data_ptr() == self._addresses[key]

    def load(self, step: int, sources: dict[str, Tensor]) -> None:
        """A moment without a source becomes zero."""
        for moment, memory in zip(self.moments, self._memory, strict=False):
            if not self.is_live(moment.key, source := sources.get(moment.key)):
                self.release(moment.key)
                if source is None:
                    memory[...] = 0
                else:
                    self._keep(moment.key, moment.store(source, memory, self.core.state_dtype))
        self.core.set_history(self.slot, step, bool(sources and self._memory))

    def release(self, key: str) -> None:
        """Whoever still holds the view, as an earlier state dict does, is left with a copy."""
        if key in self.tensors:
            reference = weakref.ref(local(self.tensors.pop(key)))
            if (held := reference()) is not None:
                held.data = held.clone()

    def show(self, entry: dict[str, Any], count: Array) -> dict[str, Any]:
        """Puts the views in the place of the entry's moments, and leaves the user's own keys."""
        state_dtype, shown = self.core.state_dtype, {}
        if state_dtype == "int8":
            entry = entry if isinstance(entry, Int8Entry) else Int8Entry(entry)
            entry.moments = self.moments
        # torch's SGD counts no steps. Ours must for small state, whose rounding depends on them.
        if "betas" in self.core.algorithm.settings or state_dtype != "float32":
            shown["step"] = self._counter(entry.get("step"), count)
        for moment, memory in zip(self.moments, self._memory, strict=False):
            if moment.key not in self.tensors:
                self._keep(moment.key, moment.wrap(memory, state_dtype))
            shown[moment.key_for(state_dtype)] = self.tensors[moment.key]
        entry.update(shown)  # first and at once, so that an interrupt leaves a whole entry
        if len(entry) > len(shown):
            for key in {key for moment in self.moments for key in moment.all_keys} - shown.keys():
                entry.pop(key, None)
        return entry

    def _counter(self, present: object, count: Array) -> Tensor:
        counter = torch.from_numpy(count)
        if isinstance(present, Tensor) and present is self.tensors.get("step"):
            present.data, counter = counter, present  # so that it goes on counting
        self._keep("step", counter)
        return counter

    def _keep(self, key: str, tensor: Tensor) -> None:
        self._addresses[key], self.tensors[key] = local(tensor).data_ptr(), tensor


class LiveState:
    """Following an edit has two halves: `check` may refuse it, and then `take` cannot fail."""

    def __init__(self) -> None:
        #: By index, the checked step count and moments of each entry that is yet to be taken.
        self.pending: dict[int, tuple[int, dict[str, Tensor]]] | None = None
        self._views: dict[Slot, Views] = {}  # of the parameters that have history
        self._counts = np.zeros(0, np.float32)  # each "step" tensor is a cell of this
        self._unshown: set[int] = set()  # the indices whose entries have yet to appear
        self._seen: State | None = None

    @property
    def has_history(self) -> bool:
        return bool(self._views)

    def is_as_before(self, state: State) -> bool:
        return (
            state is self._seen
            and all(map(is_, chain.from_iterable(self._contents), self._seen_contents))
            and addresses(self._watched) == self._seen_addresses
            and self._counts.tobytes() == self._seen_counts
        )

    def _remember(self, state: State) -> None:
        entries = [entry.values() for entry in state.values() if isinstance(entry, dict)]
        # A dict's views follow it. The marker at the end shows up any change in length.
        self._contents: list[Iterable[Any]] = [state.keys(), state.values(), *entries, [object()]]
        self._seen_contents = list(chain.from_iterable(self._contents))
        self._watched = [local(t) for views in self._views.values() for t in views.tensors.values()]
        self._seen_addresses = addresses(self._watched)
        self._seen_counts = self._counts.tobytes()
        self._seen = state

    # ---- From torch to the core ----

    def check(self, core: Core, slots: list[Slot], state: State) -> None:
        """Checks the entries, and reserves their memory."""
        self._seen, self._contents, self._seen_contents, self._watched = None, [], [], []
        pending = {
            index: _read(self._views_of(core, slot), entry or {})
            for index, slot in enumerate(slots)
            if (entry := state.get(slot.parameter)) or slot in self._views
        }
        core.reserve([slots[index] for index, (_, sources) in pending.items() if sources])
        self.pending = pending

    @torch.inference_mode(False)  # the tensors outlive this step
    def take(self, core: Core, slots: list[Slot], state: State) -> None:
        self._counts = np.zeros(len(slots), np.float32)
        stateful = set(filter(core.moment_count, core.handle.groups()))
        self._unshown = {index for index, slot in enumerate(slots) if slot.group in stateful}
        for index, (step, sources) in (self.pending or {}).items():
            views = self._views[slots[index]] = self._views_of(core, slots[index])
            views.load(step, sources)
            self._show(views, index, state)
            sources.clear()  # or an old core's views would count as still held
        for slot, views in list(self._views.items()):
            if views.core is not core:
                for key in list(self._views.pop(slot).tensors):
                    views.release(key)
        self._remember(state)
        self.pending = None

    # ---- From the core to torch ----

    def count_step(self, core: Core, slots: list[Slot], stepped: list[int], state: State) -> None:
        """As in torch, a parameter's entry appears with its first step."""
        if not stepped:  # then edits may still wait, and the counts are those from before them
            return
        if len(stepped) == len(slots):
            self._counts += _ONE
        else:
            self._counts[stepped] += 1
        self._seen_counts = self._counts.tobytes()
        if self._unshown and (new := self._unshown.intersection(stepped)):
            self.show(core, slots, sorted(new), state)

    @torch.inference_mode(False)
    def show(self, core: Core, slots: list[Slot], indices: list[int], state: State) -> None:
        for index in indices:
            self._show(self._views_of(core, slots[index]), index, state)
        self._remember(state)

    def _views_of(self, core: Core, slot: Slot) -> Views:
        return self._views.get(slot) or Views(core, slot)

    def _show(self, views: Views, index: int, state: State) -> None:
        slot, info = views.slot, views.core.inspect(views.slot)
        if info.warm:
            self._views[slot], self._counts[index] = views, info.step
            entry = state.get(slot.parameter) or {}
            state[slot.parameter] = views.show(entry, self._counts[index, ...])
            self._unshown.discard(index)
        else:
            self._views.pop(slot, None)


def _read(views: Views, entry: Any) -> tuple[int, dict[str, Tensor]]:
    """The entry's step count and moments, checked."""
    core, name, sources = views.core, views.slot.name, {}
    if not isinstance(entry, dict):
        raise InvalidArgument(f"the state of parameter {name!r} must be a dict")
    for moment in views.moments:
        if (source := moment.find(entry)) is None:
            continue
        if not views.is_live(moment.key, source):
            moment.check(source, name)
            if core.holds(local(source).data_ptr()):  # which may be overwritten before its turn
                source = source.clone()
        sources[moment.key] = source
    if "betas" not in core.algorithm.settings:
        if not sources and ("exp_avg" in entry or "exp_avg_int8" in entry):
            raise InvalidArgument(f"the state of parameter {name!r} is Adam's, not SGD's")
    elif sources or not entry.keys().isdisjoint(_ADAM_KEYS):
        for key in _ADAM_KEYS:
            if key not in (entry if key == "step" else sources):
                raise InvalidArgument(f"the state of parameter {name!r} lacks {key!r}")
    count = entry.get("step", 0) if sources else 0
    step = step_count(count.item() if isinstance(count, Tensor) and count.numel() == 1 else count)
    if step >= 2**24 and views.tensors:  # where a float32 stops counting, and the core does not
        step = max(step, core.inspect(views.slot).step)
    return step, sources
