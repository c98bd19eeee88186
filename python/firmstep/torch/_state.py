"""Shows the core's state in `optimizer.state`, and takes in whatever is put there.

Loading a state dict is one way to put something there. Wrappers and users also assign entries,
delete them and edit them in place, and all of that must mean what it means in torch.
"""

import weakref
from collections.abc import Iterable, MutableMapping
from itertools import chain
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._errors import InvalidArgument
from .._group import step_count
from .._tensors import Array
from ._core import Core
from ._moments import Int8Entry, without_moments
from ._roster import Member
from ._tensors import addresses, local

State = MutableMapping[Tensor, Any]

_ADAMW_KEYS = ("step", "exp_avg", "exp_avg_sq")


class Arrival(NamedTuple):
    """What a member's state is to become."""

    step: int
    sources: dict[str, Tensor]
    """By moment. One that is left out becomes zero."""


class _View(NamedTuple):
    """A tensor over the arena that was handed out. Its holder may since have moved it."""

    tensor: Tensor
    address: int


class LiveState:
    def __init__(self) -> None:
        self._members: list[Member] = []
        self._views: dict[Member, dict[str, _View]] = {}  # by moment
        self._steps = np.zeros(0, np.float32)  # each "step" tensor is a cell of this
        self._counters: dict[int, Tensor] = {}  # those tensors, by the parameter's id
        self._awaited: set[int] = set()  # the members whose entries have yet to appear
        self.forget()

    @property
    def has_history(self) -> bool:
        return bool(self._views)

    # ---- Noticing edits ----

    def is_untouched(self, state: State) -> bool:
        return (
            state is self._state
            and all(map(is_, chain.from_iterable(self._contents), self._seen_contents))
            and addresses(self._watched) == self._seen_addresses
            and self._steps.tobytes() == self._seen_steps
        )

    def _remember(self, state: State) -> None:
        entries = [entry.values() for entry in state.values() if isinstance(entry, dict)]
        # A dict's views follow it. The marker at the end shows up any change in length.
        self._contents: list[Iterable[Any]] = [state.keys(), state.values(), *entries, [object()]]
        self._seen_contents = list(chain.from_iterable(self._contents))
        self._watched = [
            local(view) for views in self._views.values() for view, _ in views.values()
        ]
        self._seen_addresses = addresses(self._watched)
        self._seen_steps = self._steps.tobytes()
        self._state: State | None = state

    def forget(self) -> None:
        self._state, self._contents, self._seen_contents, self._watched = None, [], [], []

    # ---- From torch to the core ----

    def examine(self, core: Core, members: list[Member], state: State) -> dict[int, Arrival]:
        """Checks the entries and reserves their memory, so that `adopt` cannot fail."""
        arrivals = {
            index: self._arrival(core, member, entry or {})
            for index, member in enumerate(members)
            if (entry := state.get(member.parameter)) or member in self._views
        }
        if core.deferred_bytes:
            core.allocate_state_for([members[i].name for i, one in arrivals.items() if one.sources])
        return arrivals

    def _arrival(self, core: Core, member: Member, entry: Any) -> Arrival:
        if not isinstance(entry, dict):
            raise _refusal(member, "must be a dict")
        sources = {}
        for moment in member.moments:
            if (source := moment.find(entry)) is None:
                continue
            if not self._is_live(member, moment.key, source):
                moment.check(source, member.name)
                if core.holds(local(source).data_ptr()):  # which may be overwritten before its turn
                    source = source.clone()
            sources[moment.key] = source
        if core.algorithm == "sgd":
            if not sources and ("exp_avg" in entry or "exp_avg_int8" in entry):
                raise _refusal(member, "is AdamW's, not SGD's")
        elif sources or not entry.keys().isdisjoint(_ADAMW_KEYS):
            for key in _ADAMW_KEYS:
                if key not in (entry if key == "step" else sources):
                    raise _refusal(member, f"lacks {key!r}")
        step = step_count(_number(entry.get("step", 0))) if sources else 0
        if step >= 2**24 and member in self._views:  # where a float32 stops, and the core does not
            step = max(step, core.stored(member.name, member.group).step)
        return Arrival(step, sources)

    def _is_live(self, member: Member, key: str, tensor: Tensor | None) -> bool:
        view = self._views.get(member, {}).get(key)
        return (
            view is not None and view.tensor is tensor and local(tensor).data_ptr() == view.address
        )

    @torch.inference_mode(False)  # the tensors outlive this step
    def adopt(
        self, core: Core, members: list[Member], arrivals: dict[int, Arrival], state: State
    ) -> None:
        """Uses up `arrivals`, or an old core's views would count as still held."""
        self._members = members
        self._steps = np.zeros(len(members), np.float32)
        stateful = set(filter(core.moment_count, core.groups))
        self._awaited = {index for index, member in enumerate(members) if member.group in stateful}
        for index in list(arrivals):
            self._take(core, index, arrivals.pop(index), state)
        groups = set(core.groups)
        for member in [member for member in self._views if member.group not in groups]:
            self._release(member, list(self._views[member]))
        self._remember(state)

    def _take(self, core: Core, index: int, arrival: Arrival, state: State) -> None:
        member, (step, sources) = self._members[index], arrival
        if views := self._views.get(member, {}):
            stale = [key for key in views if not self._is_live(member, key, sources.get(key))]
            self._release(member, stale)
        stored = core.stored(member.name, member.group)
        for moment, memory in zip(member.moments, stored.moments.values(), strict=False):
            if moment.key not in sources:
                if stored.warm:
                    memory[...] = 0
            elif moment.key not in views:
                moment.store(sources[moment.key], memory, core.state_dtype)
        warm = bool(sources and stored.moments)
        if sources or stored.warm:
            core.set_history(stored, step, warm)
        if warm:
            self._show(core, index, step, stored.moments, state)

    def _release(self, member: Member, keys: list[str]) -> None:
        """Whoever still holds a view, as an earlier state dict does, is left with a copy."""
        views = self._views[member]
        references = [weakref.ref(local(views.pop(key).tensor)) for key in keys]
        if not views:
            del self._views[member]
        for reference in references:
            if (held := reference()) is not None:
                held.data = held.clone()

    # ---- From the core to torch ----

    def count_step(self, core: Core, stepped: list[int], state: State) -> None:
        """As in torch, a parameter's entry appears with its first step."""
        if len(stepped) == len(self._members):
            self._steps += 1
        else:
            self._steps[stepped] += 1
        self._seen_steps = self._steps.tobytes()
        if self._awaited and (new := self._awaited.intersection(stepped)):
            self._show_warm(core, sorted(new), state)

    def recount(self, core: Core, state: State) -> None:
        """After an interrupt, which may have come between a step and its counting."""
        if self._state is not None:  # or else edits were still waiting, and so was the step
            self._show_warm(core, range(len(self._members)), state)

    @torch.inference_mode(False)
    def _show_warm(self, core: Core, indices: Iterable[int], state: State) -> None:
        for index in indices:
            member = self._members[index]
            if (stored := core.stored(member.name, member.group)).warm:
                self._show(core, index, stored.step, stored.moments, state)
        self._remember(state)

    def _show(
        self, core: Core, index: int, step: int, memory: dict[str, Array], state: State
    ) -> None:
        member, state_dtype = self._members[index], core.state_dtype
        entry = state.get(member.parameter) or {}
        if state_dtype == "int8" and not isinstance(entry, Int8Entry):
            entry = Int8Entry(entry)
        if isinstance(entry, Int8Entry):
            entry.moments = member.moments
        shown = without_moments(entry, core.moments)
        # torch's SGD counts no steps. Ours must for small state, whose rounding depends on them.
        if core.algorithm == "adamw" or state_dtype != "float32":
            self._steps[index] = step
            shown["step"] = self._counter(index, entry.get("step"))
        views = self._views.setdefault(member, {})
        for moment in member.moments[: len(memory)]:
            if moment.key not in views:
                tensor = moment.wrap(memory[moment.key], state_dtype)
                views[moment.key] = _View(tensor, local(tensor).data_ptr())
            shown[moment.key_for(state_dtype)] = views[moment.key].tensor
        entry.clear()
        entry.update(shown)
        state[member.parameter] = entry
        self._awaited.discard(index)

    def _counter(self, index: int, shown: object) -> Tensor:
        """One that is still shown goes on counting, as the moments beside it stay live."""
        key, cell = id(self._members[index].parameter), torch.from_numpy(self._steps[index, ...])
        if shown is not None and shown is self._counters.get(key):
            self._counters[key].data = cell
        else:
            self._counters[key] = cell
        return self._counters[key]


def _refusal(member: Member, fault: str) -> InvalidArgument:
    return InvalidArgument(f"the state of parameter {member.name!r} {fault}")


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
