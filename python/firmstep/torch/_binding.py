"""Before each step, brings the core up to date with `param_groups` and `state`.

Anything may have been edited since the last step, and nearly always nothing has. So each check is
one comparison of lists that are built by loops in C.
"""

from collections.abc import Mapping
from itertools import chain, compress, repeat
from operator import attrgetter, is_not, itemgetter, or_
from typing import Any

import torch
from torch import Tensor

from .._tensors import TensorTable
from ._core import Core
from ._gradients import Gradients
from ._roster import Member, Roster
from ._settings import ParamGroup, SettingsLink
from ._state import Arrival, LiveState, State
from ._tensors import addresses, is_sharded, layouts, local

_params_of = itemgetter("params")
_grad_of = attrgetter("grad")
_requires_grad = attrgetter("requires_grad")


class Binding:
    """A step names its parameters by their indices in `members`."""

    def __init__(self, core_type: type[Core], options: Mapping[str, Any]) -> None:
        self.roster = Roster(core_type, options)
        self.members: list[Member] = []
        self._live = LiveState()
        self._outline: object = None

    @property
    def core(self) -> Core:
        return self.roster.core

    def follow(self, groups: list[ParamGroup], state: State) -> tuple[list[int], list[Tensor]]:
        """Returns the members that have a gradient, and those gradients."""
        listed = list(chain.from_iterable(map(_params_of, groups)))
        gradients = list(map(_grad_of, listed))
        present = list(map(is_not, gradients, repeat(None)))
        trained = list(map(or_, present, map(_requires_grad, listed)))
        outline = list(map(id, listed)), trained, list(map(_outline_of, groups))
        if outline != self._outline or self._places() != self._known_places:
            self.adopt(self.examine(groups, state), state)
            self._listed, self._outline = listed, outline  # the ids need their objects alive
        elif not self._live.is_untouched(state):
            self._follow_settings(groups)
            self.adopt(self._live.examine(self.core, self.members, state), state)
        else:
            self._follow_settings(groups)
        chosen = list(compress(range(len(self.members)), compress(present, trained)))
        return chosen, list(compress(gradients, present))

    def examine(self, groups: list[ParamGroup], state: State) -> list[Arrival]:
        """The part of following that can be refused. It changes no moment and no step count."""
        self._outline = None
        if not self._live.has_history:  # so that nothing holds on to a core that must make way
            self.members, self._links, self._live = [], [], LiveState()
        self.members = self.roster.arrange(groups, self._live.has_history)
        self._parameters = [member.parameter for member in self.members]
        self._sharded = any(map(is_sharded, self._parameters))
        self._known_places = self._places()
        arrays = [self.core.params[member.name] for member in self.members]
        self._gradients = Gradients(self.members, arrays)
        self._links = [SettingsLink(self.roster.algorithm, self.roster.homes(g)) for g in groups]
        self._follow_settings(groups)
        return self._live.examine(self.core, self.members, state)

    def adopt(self, arrivals: list[Arrival], state: State) -> None:
        self._live.adopt(self.core, arrivals, state)

    def _follow_settings(self, groups: list[ParamGroup]) -> None:
        for link, group in zip(self._links, groups, strict=True):
            link.follow(group)

    def _places(self) -> object:
        parts = list(map(local, self._parameters)) if self._sharded else self._parameters
        return addresses(parts), layouts(parts)

    def describe(self, chosen: list[int], gradients: list[Tensor]) -> TensorTable:
        self.core.follow_torch_threads()
        return self._gradients.describe(chosen, gradients)

    def mark_written(self, chosen: list[int]) -> None:
        """So that autograd refuses a graph that saved the old weights."""
        written = list(map(self._parameters.__getitem__, chosen))
        torch.autograd.graph.increment_version(written)
        if self._sharded:
            torch.autograd.graph.increment_version(list(map(local, filter(is_sharded, written))))

    def count_step(self, chosen: list[int], state: State) -> None:
        self._live.count_step(self.core, chosen, state)

    def recover(self, chosen: list[int], state: State) -> None:
        """After an interrupt in a step that may or may not have been applied."""
        self.mark_written(chosen)
        self._live.recount(self.core, state)


def _outline_of(group: ParamGroup) -> object:
    """The group's size, and the settings that decide how many moments it keeps."""
    return len(group["params"]), bool(group.get("amsgrad")), bool(group.get("momentum"))
