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
from .._state import Stored
from .._tensors import address_of
from ._core import Core
from ._moments import Int8Entry, Moment, moments_of, without_moments
from ._roster import Member
from ._tensors import addresses, local

State = MutableMapping[Tensor, Any]


class Arrival(NamedTuple):
    """What a member's state is to become."""

    member: Member
    step: int
    sources: dict[str, Tensor]
    """By moment. One that is left out becomes zero."""


class LiveState:
    def __init__(self) -> None:
        self._members: list[Member] = []
        # The tensors over the arena that were handed out, by member and moment.
        self._views: dict[Member, dict[str, Tensor]] = {}
        self._steps = np.zeros(0, np.float32)  # each "step" tensor is a cell of this
        self._counters: dict[int, Tensor] = {}  # those tensors, by the parameter's id
        self._awaited: set[int] = set()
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
        self._watched = [local(view) for views in self._views.values() for view in views.values()]
        self._seen_addresses = addresses(self._watched)
        self._seen_steps = self._steps.tobytes()
        self._state: State | None = state

    def forget(self) -> None:
        self._state, self._contents, self._seen_contents, self._watched = None, [], [], []

    # ---- From torch to the core ----

    def examine(self, core: Core, members: list[Member], state: State) -> list[Arrival]:
        """Checks the entries and reserves their memory, so that `adopt` cannot fail."""
        arrivals = [self._arrival(core, m, state.get(m.parameter) or {}) for m in members]
        core.allocate_state_for([arrival.member.name for arrival in arrivals if arrival.sources])
        return arrivals

    def _arrival(self, core: Core, member: Member, entry: Any) -> Arrival:
        if not isinstance(entry, dict):
            raise InvalidArgument(f"the state of parameter {member.name!r} must be a dict")
        stored = core.stored(member.name, member.group)
        moments = moments_of(member.parameter, core.moments)
        sources = {m.key: found for m in moments if (found := m.find(entry)) is not None}
        needed = ["step", *core.moments[:2]] if core.algorithm == "adamw" else []
        if sources or any(key in entry for key in needed):
            for key in needed:
                if key not in sources and (key != "step" or key not in entry):
                    raise InvalidArgument(f"the state of parameter {member.name!r} lacks {key!r}")
        elif any(key in entry for key in ("exp_avg", "exp_avg_int8")):
            raise InvalidArgument(f"the state of parameter {member.name!r} is AdamW's, not SGD's")
        for moment in moments:
            source = sources.get(moment.key)
            if source is not None and not self._is_live(member, stored, moment, source):
                moment.check_form(source, member.name)
                moment.check_values(source, member.name)
                if core.holds(local(source).data_ptr()):  # which may be overwritten before its turn
                    sources[moment.key] = source.clone()
        step = step_count(_number(entry.get("step", 0))) if sources else 0
        # A float32 stops counting at 2**24, and the core does not.
        saturated = member in self._views and 2**24 <= step < stored.step
        return Arrival(member, stored.step if saturated else step, sources)

    def _is_live(self, member: Member, stored: Stored, moment: Moment, tensor: Tensor) -> bool:
        if tensor is not self._views.get(member, {}).get(moment.key):
            return False
        memory = stored.moments[moment.key]
        return not memory.size or local(tensor).data_ptr() == address_of(memory)

    def adopt(self, core: Core, arrivals: list[Arrival], state: State) -> None:
        self.forget()
        self._members = [arrival.member for arrival in arrivals]
        stores = [core.stored(member.name, member.group) for member in self._members]
        for arrival, stored in zip(arrivals, stores, strict=True):
            self._withdraw(core, arrival, stored)
        self._steps = np.zeros(len(arrivals), np.float32)
        self._awaited = set()
        for index, (arrival, stored) in enumerate(zip(arrivals, stores, strict=True)):
            self._write(core, arrival, stored)
            if arrival.sources and stored.moments:
                self._show(core, index, state)
            elif core.moment_count(arrival.member.group):
                self._awaited.add(index)
            arrival.sources.clear()  # or an old core's views would count as still held
        groups = set(core.groups)
        for member in [member for member in self._views if member.group not in groups]:
            self._release(member, list(self._views[member]))
        self._remember(state)

    def _withdraw(self, core: Core, arrival: Arrival, stored: Stored) -> None:
        """Lets go of the views whose memory is about to be overwritten."""
        member, sources = arrival.member, arrival.sources
        replaced = [
            moment.key
            for moment in moments_of(member.parameter, tuple(self._views.get(member, ())))
            if moment.key not in sources
            or not self._is_live(member, stored, moment, sources[moment.key])
        ]
        if replaced:
            self._release(member, replaced)

    @torch.inference_mode(False)
    def _release(self, member: Member, keys: list[str]) -> None:
        """Whoever still holds a view, as an earlier state dict does, is left with a copy."""
        views = self._views[member]
        references = [weakref.ref(local(views.pop(key))) for key in keys]
        if not views:
            del self._views[member]
        for reference in references:
            if (held := reference()) is not None:
                held.data = held.clone()

    def _write(self, core: Core, arrival: Arrival, stored: Stored) -> None:
        member, sources = arrival.member, arrival.sources
        for moment in moments_of(member.parameter, tuple(stored.moments)):
            memory = stored.moments[moment.key]
            if moment.key not in sources:
                if stored.warm:
                    memory[...] = 0
            elif moment.key not in self._views.get(member, ()):
                moment.store(sources[moment.key], memory, core.state_dtype)
        if sources or stored.warm:
            core.set_history(stored, arrival.step, warm=bool(sources and stored.moments))

    # ---- From the core to torch ----

    def count_step(self, core: Core, stepped: list[int], state: State) -> None:
        """As in torch, a parameter's entry appears with its first step."""
        if len(stepped) == len(self._members):
            self._steps += 1
        else:
            self._steps[stepped] += 1
        self._seen_steps = self._steps.tobytes()
        if self._awaited and (new := self._awaited.intersection(stepped)):
            for index in sorted(new):
                self._show(core, index, state)
            self._remember(state)

    def recount(self, core: Core, state: State) -> None:
        """After an interrupt, which may have come between a step and its counting."""
        for index, member in enumerate(self._members):
            stored = core.stored(member.name, member.group)
            if stored.warm and (member in self._views or index in self._awaited):
                self._show(core, index, state)
        self._remember(state)

    @torch.inference_mode(False)  # the tensors outlive this step
    def _show(self, core: Core, index: int, state: State) -> None:
        member, state_dtype = self._members[index], core.state_dtype
        stored = core.stored(member.name, member.group)
        moments = moments_of(member.parameter, tuple(stored.moments))
        entry = state.get(member.parameter) or {}
        if state_dtype == "int8" and not isinstance(entry, Int8Entry):
            entry = Int8Entry(entry)
        if isinstance(entry, Int8Entry):
            entry.moments = moments
        shown = without_moments(entry, core.moments)
        # torch's SGD counts no steps. Ours must for small state, whose rounding depends on them.
        if core.algorithm == "adamw" or state_dtype != "float32":
            self._steps[index] = stored.step
            shown["step"] = self._counter(index, entry.get("step"))
        views = self._views.setdefault(member, {})
        for moment in moments:
            if moment.key not in views:
                views[moment.key] = moment.wrap(stored.moments[moment.key], state_dtype)
            shown[moment.key_for(state_dtype)] = views[moment.key]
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


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
