"""Shows the core's state in `optimizer.state`, and takes in whatever is put there.

Loading a state dict is one way to put something there. Wrappers and users also assign entries,
delete them and edit them in place, and all of that must mean what it means in torch.
"""

from collections.abc import Iterable, MutableMapping
from itertools import chain
from operator import is_
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._base.arguments import step_count
from .._base.errors import InvalidArgument
from ._core import Core
from ._roster import Member
from ._tensors import addresses, local
from ._views import Views

State = MutableMapping[Tensor, Any]

_ADAMW_KEYS = ("step", "exp_avg", "exp_avg_sq")
_ONE = np.ones((), np.float32)  # adds in half the time of a plain 1


class Arrival(NamedTuple):
    """What a member's state is to become."""

    step: int
    sources: dict[str, Tensor]
    """By moment. One that is left out becomes zero."""


class LiveState:
    def __init__(self) -> None:
        self._members: list[Member] = []
        self._views: dict[Member, Views] = {}  # of the members that have history
        self._steps = np.zeros(0, np.float32)  # each "step" tensor is a cell of this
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
        self._watched = [local(t) for views in self._views.values() for t in views.tensors.values()]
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
        sources, views = {}, self._views.get(member)
        for moment in member.moments:
            if (source := moment.find(entry)) is None:
                continue
            if not (views and views.is_live(moment.key, source)):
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
        if step >= 2**24 and views:  # where a float32 stops counting, and the core does not
            step = max(step, views.history()[0])
        return Arrival(step, sources)

    @torch.inference_mode(False)  # the tensors outlive this step
    def adopt(
        self, core: Core, members: list[Member], arrivals: dict[int, Arrival], state: State
    ) -> None:
        self._members = members
        self._steps = np.zeros(len(members), np.float32)
        stateful = set(filter(core.moment_count, core.groups))
        self._awaited = {index for index, member in enumerate(members) if member.group in stateful}
        for index, (step, sources) in arrivals.items():
            member = members[index]
            views = self._views.get(member) or Views(core, member)
            if views.load(step, sources):
                self._show(index, views, step, state)
            else:
                self._views.pop(member, None)
            sources.clear()  # or an old core's views would count as still held
        for member, views in list(self._views.items()):
            if views.core is not core:
                for key in list(self._views.pop(member).tensors):
                    views.release(key)
        self._remember(state)

    # ---- From the core to torch ----

    def count_step(self, core: Core, stepped: list[int], state: State) -> None:
        """As in torch, a parameter's entry appears with its first step."""
        if len(stepped) == len(self._members):
            self._steps += _ONE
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
            views = self._views.get(member) or Views(core, member)
            step, warm = views.history()
            if warm:
                self._show(index, views, step, state)
        self._remember(state)

    def _show(self, index: int, views: Views, step: int, state: State) -> None:
        member = self._members[index]
        self._views[member], self._steps[index] = views, step
        entry = state.get(member.parameter) or {}
        state[member.parameter] = views.show(entry, self._steps[index, ...])
        self._awaited.discard(index)


def _refusal(member: Member, fault: str) -> InvalidArgument:
    return InvalidArgument(f"the state of parameter {member.name!r} {fault}")


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value
