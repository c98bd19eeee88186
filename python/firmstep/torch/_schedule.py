"""Follows `schedule=` in `param_groups`, where a state dict can carry its position."""

from collections.abc import Mapping
from operator import itemgetter
from typing import Any

from .._base.arguments import number, step_count
from .._base.errors import InvalidArgument
from .._schedules import schedule_to_c
from ._settings import ParamGroup, plain

_KEYS = "lr", "initial_lr", "schedule_step", "schedule"
_values_of = itemgetter(*_KEYS)


class Schedules:
    """A schedule owns its group's "lr". The user may edit the other keys, from which it follows."""

    def __init__(self) -> None:
        self._written: dict[int, tuple[Any, ...]] = {}  # by the id of the group

    def start(self, groups: list[ParamGroup]) -> None:
        for group in groups:
            if group.get("schedule") is not None:
                self._write(group, _rate(group))

    def check(self, groups: list[ParamGroup], has_state: bool) -> None:
        """Before a step: follows edits, or refuses them."""
        for group in groups:
            if group.get("schedule") is None:
                continue
            written = self._written.get(id(group), (None,))
            if type(group["lr"]) is float and tuple(map(group.get, _KEYS)) == written:
                continue
            lr, rate = plain("lr", group["lr"]), _rate(group)
            not_started = lr == group["initial_lr"] and not group["schedule_step"]
            if lr in (written[0], rate) or not_started:
                self._write(group, rate)
            elif lr != 0 or has_state:  # torch.distributed.checkpoint makes state at a rate of 0
                raise InvalidArgument(
                    f'"lr" was changed to {lr!r}, but schedule= sets it, now to {rate!r}; '
                    'edit "initial_lr" instead, or use torch\'s schedulers without schedule='
                )

    def advance(self, groups: list[ParamGroup], grad_norm: float) -> None:
        """After a step, unless it is torch.distributed.checkpoint's, with "lr" set to zero."""
        for group in groups:
            if (schedule := group.get("schedule")) is None:
                continue
            if group["lr"] or (grad_norm and not _rate(group)):
                group["schedule_step"] += 1
                self._write(group, schedule.lr_at(group["schedule_step"], group["initial_lr"]))

    def _write(self, group: ParamGroup, lr: float) -> None:
        group["lr"] = lr
        self._written[id(group)] = _values_of(group)


def _rate(group: ParamGroup) -> float:
    schedule_to_c(group["schedule"])
    initial_lr = number("initial_lr", plain("lr", group.get("initial_lr", group["lr"])))
    position = step_count(group.get("schedule_step", 0))
    group.update(initial_lr=initial_lr, schedule_step=position)
    return float(group["schedule"].lr_at(position, initial_lr))


def find_position(group: ParamGroup, state: Mapping[Any, Any]) -> None:
    """For a loaded group: one that was saved without a schedule goes on from its step counts."""
    if group.get("schedule") is None:
        if "schedule_step" in group:
            raise InvalidArgument(
                "the state dict was saved with schedule=; pass the schedule again, or to go on at "
                'a fixed rate, delete "schedule_step" from its param_groups'
            )
        return
    if "schedule_step" not in group:
        entries = [entry for entry in state.values() if entry and isinstance(entry, Mapping)]
        counts = [step_count(plain("step", entry["step"])) for entry in entries if "step" in entry]
        if not counts and (entries or group.get("momentum") == 0):
            raise InvalidArgument(
                "the state dict does not count its steps, so schedule= cannot tell where to go on; "
                'set "schedule_step" in its param_groups'
            )
        group["schedule_step"] = max(counts, default=0)
    _rate(group)  # refuses a bad position while nothing has changed
