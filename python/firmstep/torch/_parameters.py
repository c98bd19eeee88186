"""Keeps the core's parameters and groups the same as those of `param_groups`.

Anything may have been edited since the last step, and nearly always nothing has. So each check for
an edit is a loop that runs in C.
"""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain, count, islice
from operator import is_, itemgetter
from typing import Any

import numpy as np
import torch

from .._base.errors import InvalidArgument, MemoryAllocationFailed
from .._base.sizes import format_shortfall
from .._base.tensors import Array, address_of
from .._optimizer.handle import Mark
from .._optimizer.optimizer import Memory
from .._optimizer.plan import plan
from ..lowlevel import lib
from ._core import Core, Slot, Spec
from ._gradients import Gradients
from ._internals import guard, is_sharded, local
from ._settings import GroupSettings, ParamGroup, outline_of, settings_of
from ._tensors import addresses, align, any_trained, is_trained, view_of

# Without a budget, an arena has room for every moment of twice the weights, and a little more.
_ROOM = 2 * lib.FSTEP_MAX_MOMENTS
_RECORD_BYTES = 2048  # more than the core needs to describe any tensor and its group
_SPARE_BYTES = 64 << 20
_params_of = itemgetter("params")


class Parameters:
    """The core can add parameters and follow them to new memory. For any other change, a new core
    takes its place, and the state moves over as if it were being loaded.

    `has_history` means that some parameter has state from a step or a load, which must be kept.
    """

    def __init__(self, algorithm: str, options: Mapping[str, Any]) -> None:
        self.algorithm = algorithm
        self.options = dict(options)
        self.core: Core  # made by the first call of arrange()
        self.slots: list[Slot] = []  # of the parameters that are trained now, in order
        self._capped = any(options.get(key) is not None for key in ("budget", "arena"))
        self._outline: object = None
        self._undo: Callable[[], None] | None = None

    @property
    def memory(self) -> Memory:
        handle, used = self.core.handle, self.core.handle.used_bytes
        return Memory(used, handle.budget if self._capped else used + handle.deferred_bytes)

    def are_as_before(self, groups: list[ParamGroup]) -> bool:
        if list(map(outline_of, groups)) != self._outline:
            return False
        if not all(map(is_, chain.from_iterable(map(_params_of, groups)), self._listed)):
            return False
        if self._frozen and any_trained(self._frozen):
            return False
        parts = list(map(local, self._trained)) if self._sharded else self._trained
        return addresses(parts) == self._addresses and self._are_laid_out_as_before(*parts)

    def follow_settings(self, groups: list[ParamGroup]) -> None:
        for index, settings in enumerate(self._settings):
            settings.follow(groups[index], self.core)

    def mark_written(self, chosen: list[int]) -> None:
        """Tells autograd of the update, so that it refuses a graph that saved the old weights."""
        written = self._trained
        if len(chosen) != len(written):
            written = list(map(written.__getitem__, chosen))
        if self._sharded:
            written = [*written, *map(local, filter(is_sharded, written))]
        torch.autograd.graph.increment_version(written)

    # ---- Taking changes back ----

    def begin(self) -> None:
        """Until `keep`, `undo` takes back whatever changes the memory in use."""
        if hasattr(self, "core"):
            self._undo = partial(self._rewind, self.core, self.core.handle.mark())

    def keep(self) -> None:
        self._undo = None

    def undo(self) -> None:
        if undo := self._undo:
            self._undo = self._outline = None
            undo()

    def _rewind(self, core: Core, mark: Mark) -> None:
        self.core = core
        core.rewind(mark)

    def _rebuild_later(self) -> Callable[[], None]:
        """A function that builds the present, unused core again, without keeping it alive."""
        core, specs = self.core, {}
        for group in core.handle.groups():
            settings = core.group(group).settings
            del settings["initial_lr"], settings["step_count"]
            # A buffer may be left from before momentum was turned off. Any value above zero lets it
            # be reserved again, and the next step sets the real one.
            if "momentum" in settings:
                settings["momentum"] = 0.5
            specs[group] = Spec(settings, [])
        for slot in core.slots.values():
            specs[slot.group].slots.append(slot)
            if slot.array is None:  # any memory will do, since the next edit moves it
                slot.array = np.empty_like(core.handle.params[slot.name])
        reserved = list(filter(core.moments, core.slots.values()))

        def rebuild() -> None:
            self._build_in_place(list(specs.values()), defer_state=True)
            self.core.reserve(reserved)

        return rebuild

    # ---- Following an edit ----

    def arrange(self, groups: list[ParamGroup], has_history: bool) -> None:
        """Makes the core match the groups, and records what `are_as_before` compares with."""
        self._outline = None
        settings = [settings_of(self.algorithm, group) for group in groups]
        specs = list(map(Spec, settings, _new_slots(groups)))
        if not hasattr(self, "core"):
            self._build(specs)
        elif obstacle := self._adjust(groups, specs, has_history):
            self._replace(specs, obstacle, has_history)

        self._trained = [slot.parameter for spec in specs for slot in spec.slots]
        self.slots = [self.core.slots[id(parameter)] for parameter in self._trained]
        self.gradients = Gradients(self.slots)
        self._listed = list(chain.from_iterable(map(_params_of, groups)))
        self._frozen = [parameter for parameter in self._listed if not is_trained(parameter)]
        self._sharded = any(map(is_sharded, self._trained))
        parts = list(map(local, self._trained))
        self._addresses, self._are_laid_out_as_before = addresses(parts), guard(parts)
        self._settings = [GroupSettings(self.algorithm, g, self._groups_of(g)) for g in groups]
        self.follow_settings(groups)
        if not self.options.get("defer_state"):  # a refusal may have left some deferred
            self.core.handle.call(lib.fstep_allocate_state)
        self._outline = list(map(outline_of, groups))

    def _groups_of(self, group: ParamGroup) -> set[Any]:
        """The core's groups that hold this group's parameters."""
        return {slot.group for slot in map(self.core.slots.get, map(id, group["params"])) if slot}

    def _adjust(self, groups: list[ParamGroup], specs: list[Spec], has_history: bool) -> str | None:
        """Changes the core in place, or else says what is in the way."""
        core, joins = self.core, set()
        for group, spec in zip(groups, specs, strict=True):
            join, *others = self._groups_of(group) or [None]
            if others or (join and join in joins):
                return "a parameter has moved to another group"
            if join and lib.fstep_get_hyper(join).amsgrad != spec.settings.get("amsgrad", False):
                return "amsgrad has changed"
            joins.add(join)
        removed = core.slots.keys() - {id(p) for group in groups for p in group["params"]}
        if removed and not (self._capped and has_history):
            return "a parameter was removed"
        try:
            _follow_moves(core, specs)
        except InvalidArgument as refusal:
            return f"the memory of a parameter was replaced ({refusal})"
        try:
            self._grow(groups, specs)
        except MemoryAllocationFailed:
            if self._capped:
                raise
        else:
            if self._capped or self.memory.budget <= core.handle.arena.size:
                return None
        return "the arena is full"

    def _grow(self, groups: list[ParamGroup], specs: list[Spec]) -> None:
        """Adds the parameters that are new, and the momentum that has been turned on."""
        core, additions = self.core, []
        for group, (settings, slots, _) in zip(groups, specs, strict=True):
            if join := next(iter(self._groups_of(group)), None):
                core.group(join).update(**settings)
            if new := [slot for slot in slots if id(slot.parameter) not in core.slots]:
                additions.append(Spec(settings, new, join))
        try:
            core.add(additions)
        except MemoryAllocationFailed as failure:
            first, *others = (slot.name for spec in additions for slot in spec.slots)
            more = f" and {len(others)} more" if others else ""
            message = f"to train parameter {first!r}{more} as well, {failure}"
            raise MemoryAllocationFailed(message, failure.required, failure.available) from None

    def _replace(self, specs: list[Spec], why: str, has_history: bool) -> None:
        if self._capped and not has_history:  # nothing is carried over, so the old core goes first
            self._undo = self._rebuild_later()
            self._build_in_place(specs)
            return
        if self._capped:
            self._check_room_for_both(specs, why)
        self._build(specs)

    def _check_room_for_both(self, specs: list[Spec], why: str) -> None:
        advice = "undo the change, or make a new optimizer and load this one's state_dict()"
        if self.options.get("arena") is not None:
            raise InvalidArgument(f"{why}, and state cannot be rearranged inside arena=; {advice}")
        groups = [{**s.settings, "params": [(x.name, x.array) for x in s.slots]} for s in specs]
        used, budget = self.memory
        need = used + plan(groups, self.algorithm, state_dtype=self.core.state_dtype).nbytes
        if need > budget:
            needed, available = format_shortfall(need, budget)
            problem = f"which needs {needed} for a moment but the budget is {available}"
            message = f"{why}, so the state must be copied, {problem}; {advice}"
            raise MemoryAllocationFailed(message, need, budget)

    def _build_in_place(self, specs: list[Spec], **options: Any) -> None:
        if hasattr(self, "core"):
            self.core.handle.vacate()  # a traceback may keep the core alive
            del self.core
        self._build(specs, **options)

    def _build(self, specs: list[Spec], **options: Any) -> None:
        if not self._capped:  # leave room to grow: address space costs nothing until it is touched
            sizes = [local(slot.parameter).nbytes for spec in specs for slot in spec.slots]
            options["budget"] = _ROOM * sum(sizes) + _RECORD_BYTES * len(sizes) + _SPARE_BYTES
        self.core = Core(self.algorithm, [s for s in specs if s.slots], self.options | options)


def _new_slots(groups: list[ParamGroup]) -> list[list[Slot]]:
    """For each group, a slot for each parameter that is to be trained."""
    numbers = map(str, count())
    seen: dict[int, str] = {}
    copies: dict[object, torch.Tensor] = {}
    found: list[list[Slot]] = [[] for _ in groups]
    for group, slots in zip(groups, found, strict=True):
        names = group.get("param_names", ())
        if len(names) != len(group["params"]):  # ZeroRedundancyOptimizer shards only the tensors
            names = islice(numbers, len(group["params"]))
        for name, parameter in zip(map(str, names), group["params"], strict=True):
            if not is_trained(parameter):
                continue
            if id(parameter) in seen:
                raise InvalidArgument(
                    f"parameters {seen[id(parameter)]!r} and {name!r} are the same tensor; "
                    "list a tied weight once, as model.parameters() does"
                )
            seen[id(parameter)] = name
            if not (array := view_of(parameter, "parameter", name)).flags.aligned:
                align(parameter, copies)
                array = view_of(parameter, "parameter", name)
            slots.append(Slot(parameter, name, array))
    return found


def _follow_moves(core: Core, specs: list[Spec]) -> None:
    """The core refuses a tensor that overlaps one it knows. So first it lets go of all memory that
    a parameter has left, or could leave unnoticed because it is frozen."""
    arrays = {id(slot.parameter): slot.array for spec in specs for slot in spec.slots}
    for key, slot in core.slots.items():
        if _place(arrays.get(key)) != _place(slot.array):
            core.let_go(slot)
    for key, slot in core.slots.items():
        if slot.array is None and (array := arrays.get(key)) is not None:
            core.move(slot, array)


def _place(array: Array | None) -> object:
    return None if array is None else (address_of(array), array.shape, array.strides)
