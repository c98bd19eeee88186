"""Before each step, brings the core up to date with `param_groups` and `state`.

Anything may have been edited since the last step, and nearly always nothing has. So each check is
a loop that runs in C.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain, compress, repeat
from operator import attrgetter, is_, is_not, itemgetter
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from .._base.tensors import TensorTable
from .._optimizer.optimizer import StepInfo
from ._core import Core
from ._gradients import Gradients
from ._roster import Member, Roster
from ._settings import ParamGroup, SettingsLink
from ._state import Arrival, LiveState, State
from ._tensors import addresses, any_trained, guard, is_sharded, local

_params_of = itemgetter("params")
_grad_of = attrgetter("grad")


class Binding:
    """Following an edit has two halves. `propose` checks it and reserves its memory. Then `accept`,
    which cannot fail, takes in the state, or else `withdraw` gives the memory back.

    A step names its parameters by their indices in `members`.
    """

    def __init__(self, core_type: type[Core], options: Mapping[str, Any]) -> None:
        self.roster = Roster(core_type, options)
        self._live = LiveState()
        self._proposed: State | None = None
        self._clear()

    def _clear(self) -> None:
        """Lets go of the core, which may have to make way for another."""
        self._outline: object = None
        self.members: list[Member] = []
        self._links: list[SettingsLink] = []
        self._arrivals: dict[int, Arrival] = {}
        self._gradients: Gradients | None = None
        if not self._live.has_history:
            self._live = LiveState()

    @property
    def core(self) -> Core:
        return self.roster.core

    def propose(self, groups: list[ParamGroup], state: State) -> None:
        if same := self._parameters_are_as_before(groups):
            self._follow_settings(groups)
            if self._live.is_untouched(state):
                return
        self._proposed = state
        self._live.forget()
        self.roster.begin()
        if not same:
            self._arrange(groups)
        self._arrivals = self._live.examine(self.core, self.members, state)

    def accept(self) -> None:
        if (state := self._proposed) is not None:
            self._proposed = None
            self.roster.keep()
            self._live.adopt(self.core, self.members, self._arrivals, state)

    def withdraw(self) -> None:
        if self._proposed is not None:
            self._proposed = None
            self._clear()
            self.roster.undo()

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Accepts what the block proposes, unless it raises."""
        try:
            yield
            self.accept()
        finally:
            self.withdraw()

    def _parameters_are_as_before(self, groups: list[ParamGroup]) -> bool:
        if list(map(_outline_of, groups)) != self._outline:
            return False
        if not all(map(is_, chain.from_iterable(map(_params_of, groups)), self._listed)):
            return False
        if self._frozen and any_trained(self._frozen):
            return False
        parts = self._parts()
        return addresses(parts) == self._addresses and self._are_as_before(*parts)

    def _parts(self) -> list[Tensor]:
        return list(map(local, self._parameters)) if self.sharded else self._parameters

    def _arrange(self, groups: list[ParamGroup]) -> None:
        self._clear()
        self.members = self.roster.arrange(groups, self._live.has_history)
        self._everyone = list(range(len(self.members)))
        self._parameters = [member.parameter for member in self.members]
        self._listed = [parameter for group in groups for parameter in group["params"]]
        trained = set(map(id, self._parameters))
        self._frozen = [parameter for parameter in self._listed if id(parameter) not in trained]
        self.sharded = any(map(is_sharded, self._parameters))
        self._addresses, self._are_as_before = addresses(self._parts()), guard(self._parts())
        self._links = [SettingsLink(self.roster.algorithm, self.roster.homes(g)) for g in groups]
        self._follow_settings(groups)
        if not self.roster.options.get("defer_state"):  # a refusal may have left some deferred
            self.core.allocate_state()
        self._outline = list(map(_outline_of, groups))

    def _follow_settings(self, groups: list[ParamGroup]) -> None:
        for index, link in enumerate(self._links):
            link.follow(groups[index])

    # ---- Stepping ----

    def gradients(self) -> tuple[list[int], list[Tensor]]:
        """The members that have a gradient, and those gradients."""
        gradients = list(map(_grad_of, self._parameters))
        if NoneType not in map(type, gradients):
            return self._everyone, gradients
        present = list(map(is_not, gradients, repeat(None)))
        return list(compress(self._everyone, present)), list(compress(gradients, present))

    def describe(self, chosen: list[int], gradients: list[Tensor]) -> TensorTable:
        self.core.follow_torch_threads()
        if self._gradients is None:
            self._gradients = Gradients(self.members, self.core.params)
        return self._gradients.describe(chosen, gradients)

    def step(self, table: TensorTable) -> StepInfo:
        if self._proposed is not None and self.core.would_take(table):
            self.accept()
        return self.core.step(table)  # type: ignore[arg-type]

    def commit(self, table: TensorTable, clip_factor: float) -> None:
        """The second half of a step that all ranks have agreed to."""
        if self._proposed is not None:
            self.core.abort()  # the core takes no state in the middle of a step
            self.accept()
            self.core.prepare(table)
        self.core.commit(table, clip_factor)

    def mark_written(self, chosen: list[int]) -> None:
        """So that autograd refuses a graph that saved the old weights."""
        written = self._parameters
        if chosen is not self._everyone:
            written = list(map(written.__getitem__, chosen))
        torch.autograd.graph.increment_version(written)
        if self.sharded:
            torch.autograd.graph.increment_version(list(map(local, filter(is_sharded, written))))

    def count_step(self, chosen: list[int], state: State) -> None:
        self._live.count_step(self.core, chosen, state)

    def recover(self, chosen: list[int], state: State) -> None:
        """After an interrupt in a step that may or may not have been applied."""
        self.mark_written(chosen)
        self._live.recount(self.core, state)


def _outline_of(group: ParamGroup) -> object:
    """The group's size, and the switches that a `SettingsLink` cannot pass on."""
    get = group.get
    refused = not get("differentiable"), not get("decoupled_weight_decay", True)
    return len(group["params"]), not get("amsgrad"), not get("momentum"), refused
