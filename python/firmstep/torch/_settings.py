"""Reads hyperparameters from torch's `param_groups`, which anyone may edit at any time."""

from collections.abc import Mapping
from itertools import repeat
from operator import contains, itemgetter
from typing import Any

from torch import Tensor

from .._base.arguments import number
from .._base.errors import InvalidArgument, call
from .._optimizer.group import Group
from .._schedules import schedule_to_c
from .._settings import Algorithm, make_hyper
from ..lowlevel import lib

ParamGroup = dict[str, Any]

_ROUNDING = 1e-12  # torch's schedulers can miss a final rate of zero by a hair


def settings_of(algorithm: Algorithm, group: Mapping[str, Any]) -> dict[str, Any]:
    """The group's hyperparameters as plain values, checked. Other keys are the user's own."""
    if group.get("differentiable"):
        raise InvalidArgument("differentiable=True is not supported: the step runs outside torch")
    if "betas" in algorithm.settings and not group.get("decoupled_weight_decay", True):
        raise InvalidArgument("decoupled_weight_decay=False would be Adam, and this is AdamW")
    schedule_to_c(group.get("schedule"))
    settings = {key: _plain(key, group[key]) for key in _keys(algorithm)}
    if -_ROUNDING < number("lr", settings["lr"]) < 0:
        settings["lr"] = 0.0
    call(lib.fstep_check_hyper, algorithm.cdata, make_hyper(algorithm, settings))
    return settings


def _keys(algorithm: Algorithm) -> list[str]:
    # A schedule is followed here, where a state dict can carry its position.
    return [key for key in algorithm.settings if key != "schedule"]


def _plain(key: str, value: Any) -> Any:
    if key == "betas" and isinstance(value, tuple | list | Tensor):
        return tuple(_plain("each of betas", item) for item in value)
    if not isinstance(value, Tensor):
        return value
    if value.numel() != 1:
        raise InvalidArgument(f"Tensor {key} must be 1-element")
    return value.item()


class SettingsLink:
    """Copies one group's settings to the core when they have changed."""

    def __init__(self, algorithm: Algorithm, targets: list[Group]) -> None:
        self._algorithm = algorithm
        self._targets = targets
        self._others = itemgetter(*(key for key in _keys(algorithm) if key != "lr"))
        self._last_lr: object = None
        self._last_others: object = None

    def follow(self, group: ParamGroup) -> None:
        lr, others = group["lr"], self._others(group)
        if self._last_others is not None and _is_same(others, self._last_others):
            if type(lr) is float and lr == self._last_lr:
                return
            if type(lr := _plain("lr", lr)) is float and lr >= 0:  # a scheduler's everyday edit
                self._last_lr = None
                for target in self._targets:
                    target._handle.call(lib.fstep_set_lr, target.cdata, lr)
                self._last_lr = lr
                return
        settings = settings_of(self._algorithm, group)
        self._last_others = None
        for target in self._targets:
            target.update(**settings)
        self._last_lr, self._last_others = settings["lr"], self._others(settings)


def _is_same(values: object, plain: object) -> bool:
    """`plain` is a snapshot, so a tensor that was changed in place shows as different."""
    try:
        return values == plain
    except (RuntimeError, ValueError):  # a tensor or an array of several elements
        return False


def has_schedules(groups: list[ParamGroup]) -> bool:
    return any(map(contains, groups, repeat("schedule")))


def advance_schedules(groups: list[ParamGroup], steps: int) -> None:
    """Moves each group's `schedule`, if it has one, and sets the rate of its next step."""
    for group in groups:
        if (schedule := group.get("schedule")) is not None:
            initial_lr = group.setdefault("initial_lr", _plain("lr", group["lr"]))
            group["schedule_step"] = group.get("schedule_step", 0) + steps
            group["lr"] = schedule.lr_at(group["schedule_step"], initial_lr)
