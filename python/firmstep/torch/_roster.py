"""Keeps a core's tensors and groups the same as those of `param_groups`."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from .._base.errors import InvalidArgument, MemoryAllocationFailed
from .._base.sizes import format_shortfall
from .._base.tensors import Array, address_of
from .._optimizer.group import Group
from .._optimizer.optimizer import Memory
from .._optimizer.plan import plan
from .._settings import ALGORITHMS
from ._core import Core
from ._moments import Moment, moments_of
from ._settings import ParamGroup, settings_of
from ._tensors import align, is_trained, view_of

_RECORD_BYTES = 2048  # more than the core needs to describe any tensor and its group
_SPARE_BYTES = 64 << 20


@dataclass(eq=False)
class Member:
    """A parameter that the core knows."""

    parameter: Tensor
    name: str
    group: Group
    moments: list[Moment]
    parked: bool = False


class _Wanted(NamedTuple):
    """A parameter that is to be trained."""

    parameter: Tensor
    label: str
    array: Array


class Roster:
    """The core can add tensors and follow them to new memory. For any other change, a new core
    takes its place, and the state moves over as if it were being loaded."""

    def __init__(self, core_type: type[Core], options: Mapping[str, Any]) -> None:
        self.algorithm = ALGORITHMS[core_type.algorithm]
        self.options = dict(options)
        self._core_type = core_type
        self._capped = any(options.get(key) is not None for key in ("budget", "arena"))
        self._members: dict[int, Member] = {}
        self._room = 0
        self.core: Core  # made by the first call of arrange()
        self._undo: Callable[[], None] | None = None

    @property
    def memory(self) -> Memory:
        used, budget = self.core.memory
        return Memory(used, budget if self._capped else used + self.core.deferred_bytes)

    def begin(self) -> None:
        """Until `keep`, `undo` takes back whatever changes the memory in use."""
        if hasattr(self, "core"):
            before = self.core, self._room, dict(self._members)
            self._undo = partial(self._restore, self.core.mark(), *before)

    def keep(self) -> None:
        self._undo = None

    def undo(self) -> None:
        undo, self._undo = self._undo, None
        if undo:
            undo()

    def _restore(self, mark: Any, core: Core, room: int, members: dict[int, Member]) -> None:
        self.core, self._room, self._members = core, room, members
        core.rewind(mark)

    def arrange(self, groups: list[ParamGroup], has_history: bool) -> list[Member]:
        """Returns the parameters that are trained, in order."""
        settings = [settings_of(self.algorithm, group) for group in groups]
        wanted = list(_trained(groups))
        if not hasattr(self, "core"):
            self._build(settings, wanted)
        elif obstacle := self._adjust(groups, settings, wanted, has_history):
            self._replace(settings, wanted, obstacle, has_history)
        return [self._members[id(one.parameter)] for group in wanted for one in group]

    def homes(self, group: ParamGroup) -> list[Group]:
        """The core's groups that hold this group's parameters: one, unless it was merged."""
        known = filter(None, map(self._members.get, map(id, group["params"])))
        return list(dict.fromkeys(member.group for member in known))

    def _adjust(
        self,
        groups: list[ParamGroup],
        settings: list[ParamGroup],
        wanted: list[list[_Wanted]],
        has_history: bool,
    ) -> str | None:
        """Changes the core in place, or else says what is in the way."""
        if any(wanted) and not self._members:
            return "the core is empty"
        homes = [self.homes(group) for group in groups]
        if len({home for some in homes for home in some}) < sum(map(len, homes)):
            return "a parameter has moved to another group"
        for some, chosen in zip(homes, settings, strict=True):
            if "amsgrad" in chosen and any(home.amsgrad != chosen["amsgrad"] for home in some):
                return "amsgrad has changed"
        departed = self._members.keys() - {id(p) for group in groups for p in group["params"]}
        arrays = [one.array for one in itertools.chain(*wanted) if self._is_new(one)]
        needed = self._most_bytes([*self.core.params.values(), *arrays])
        outgrown = not self._capped and needed > self._room
        if outgrown or (departed and not (self._capped and has_history)):
            return "the parameters have changed"
        try:
            self._follow_moves(wanted)
        except InvalidArgument as refusal:
            return f"the memory of a parameter was replaced ({refusal})"
        try:
            self._add(settings, wanted, homes)
        except (InvalidArgument, MemoryAllocationFailed) as refusal:
            if isinstance(refusal, MemoryAllocationFailed) and not self._capped:
                return "the system could not spare the room to grow"
            if not departed:  # which still hold their share of the budget
                raise
            return "a parameter was replaced"
        return None

    def _is_new(self, one: _Wanted) -> bool:
        return id(one.parameter) not in self._members

    def _follow_moves(self, wanted: list[list[_Wanted]]) -> None:
        """The core refuses any tensor that overlaps one it knows. So first it is rid of each
        address that has been left, or that may be left unnoticed since its tensor is frozen."""
        arrays = {id(one.parameter): one.array for one in itertools.chain(*wanted)}
        for key, member in self._members.items():
            known = self.core.params[member.name]
            if not member.parked and (key not in arrays or _place(arrays[key]) != _place(known)):
                self.core.park(member.name)
                member.parked = True
        for key, member in self._members.items():
            if member.parked and key in arrays:
                member.parked = False
                self.core.move(member.name, arrays[key])

    def _add(
        self, settings: list[ParamGroup], wanted: list[list[_Wanted]], homes: list[list[Group]]
    ) -> None:
        new = [list(filter(self._is_new, group)) for group in wanted]
        if specs := _specs(settings, new, set(self.core.params)):
            joins = [some[0] if some else None for some in itertools.compress(homes, new)]
            try:
                self._enrol(specs, new, self.core.add(specs, joins))
            except MemoryAllocationFailed as failure:
                first, *others = (one.label for one in itertools.chain(*new))
                more = f" and {len(others)} more" if others else ""
                message = f"to train parameter {first!r}{more} as well, {failure}"
                raise MemoryAllocationFailed(message, failure.required, failure.available) from None

    def _replace(
        self, settings: list[ParamGroup], wanted: list[list[_Wanted]], why: str, has_history: bool
    ) -> None:
        if not self._capped:
            self._build(settings, wanted)
        elif has_history:
            self._check_room_for_both(_specs(settings, wanted, set()), why)
            self._build(settings, wanted)
        else:  # there is nothing to carry over, so the old core can make way first
            self._undo = self._recipe()
            self._make_way()
            self._build(settings, wanted)

    def _recipe(self) -> Callable[[], None]:
        """Builds this core again, and does not hold on to it."""
        core, members = self.core, self._members.values()
        held: dict[Group, list[_Wanted]] = {home: [] for home in core.groups}
        for one in members:
            held[one.group].append(_Wanted(one.parameter, one.name, core.params[one.name]))
        settings = [settings_of(self.algorithm, home.settings) for home in held]
        if core.algorithm == "sgd":  # a buffer outlasts its setting, which the next step sets anew
            settings = [{**chosen, "momentum": 0.5} for chosen in settings]
        reserved = [one.name for one in members if core.locate(one.name, one.group)[1]]
        return partial(self._rebuild, settings, list(held.values()), reserved)

    def _rebuild(
        self, settings: list[ParamGroup], wanted: list[list[_Wanted]], reserved: list[str]
    ) -> None:
        self._make_way()
        self._build(settings, wanted, defer_state=True)
        self.core.allocate_state_for(reserved)

    def _make_way(self) -> None:
        self._members = {}
        if hasattr(self, "core"):
            self.core.vacate()
            del self.core

    def _build(self, settings: list[ParamGroup], wanted: list[list[_Wanted]], **more: Any) -> None:
        specs = _specs(settings, wanted, set())
        # Without a cap there is room to grow: address space costs nothing until it is touched.
        room = 2 * self._most_bytes([one.array for one in itertools.chain(*wanted)]) + _SPARE_BYTES
        options = self.options if self._capped else {**self.options, "budget": room}
        core = self._core_type(specs, options | more)
        self.core, self._room, self._members = core, room, {}
        self._enrol(specs, wanted, list(core.groups))

    def _check_room_for_both(self, specs: list[ParamGroup], why: str) -> None:
        advice = "undo the change, or make a new optimizer and load this one's state_dict()"
        if self.options.get("arena") is not None:
            raise InvalidArgument(f"{why}, and state cannot be rearranged inside arena=; {advice}")
        used, budget = self.core.memory
        required = used + plan(specs, self.core.algorithm, state_dtype=self.core.state_dtype).nbytes
        if required > budget:
            needed, available = format_shortfall(required, budget)
            problem = f"which needs {needed} for a moment but the budget is {available}"
            message = f"{why}, so the state must be copied, {problem}; {advice}"
            raise MemoryAllocationFailed(message, required, budget)

    def _enrol(
        self, specs: list[ParamGroup], wanted: list[list[_Wanted]], homes: list[Group]
    ) -> None:
        for spec, group, home in zip(specs, filter(None, wanted), homes, strict=False):
            for name, one in zip(spec["params"], group, strict=True):
                moments = moments_of(one.parameter, self.algorithm.moments)
                self._members[id(one.parameter)] = Member(one.parameter, name, home, moments)

    def _most_bytes(self, arrays: list[Array]) -> int:
        return sum(array.nbytes * len(self.algorithm.moments) + _RECORD_BYTES for array in arrays)


def _trained(groups: list[ParamGroup]) -> Iterator[list[_Wanted]]:
    numbers = map(str, itertools.count())
    labels: dict[int, str] = {}
    copies: dict[object, Tensor] = {}
    for group in groups:
        names = group.get("param_names", ())
        if len(names) != len(group["params"]):  # ZeroRedundancyOptimizer shards only the tensors
            names = itertools.islice(numbers, len(group["params"]))
        found = []
        for label, parameter in zip(map(str, names), group["params"], strict=True):
            if not is_trained(parameter):
                continue
            if id(parameter) in labels:
                raise InvalidArgument(
                    f"parameters {labels[id(parameter)]!r} and {label!r} are the same tensor; "
                    "list a tied weight once, as model.parameters() does"
                )
            labels[id(parameter)] = label
            if not (array := view_of(parameter, "parameter", label)).flags.aligned:
                align(parameter, copies)
                array = view_of(parameter, "parameter", label)
            found.append(_Wanted(parameter, label, array))
        yield found


def _specs(
    settings: list[ParamGroup], wanted: list[list[_Wanted]], taken: set[str]
) -> list[ParamGroup]:
    """Group dicts for the core, without the empty ones."""
    repeats = itertools.count(2)

    def unique(label: str) -> str:  # torch allows a name twice
        name = label
        while name in taken or not name:
            name = f"{label}#{next(repeats)}"
        taken.add(name)
        return name

    return [
        {**chosen, "params": {unique(one.label): one.array for one in group}}
        for chosen, group in zip(settings, wanted, strict=True)
        if group
    ]


def _place(array: Array) -> object:
    return address_of(array), array.shape, array.strides
