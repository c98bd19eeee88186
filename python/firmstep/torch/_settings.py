"""Reads hyperparameters from torch's `param_groups`, which anyone may edit at any time."""

from collections.abc import Mapping
from itertools import repeat
from operator import contains, itemgetter
from typing import Any

from torch import Tensor

from .._base.arguments import number
from .._base.errors import InvalidArgument, call
from .._schedules import schedule_to_c
from .._settings import ALGORITHMS, make_hyper
from ..lowlevel import lib
from ._core import Core

ParamGroup = dict[str, Any]

_ROUNDING = 1e-12  # torch's schedulers can miss a final rate of zero by a hair
# A schedule is followed in Python, where a state dict can carry its position.
_KEYS = {name: [k for k in one.settings if k != "schedule"] for name, one in ALGORITHMS.items()}
_ONLY_CHECKED = ("differentiable", "decoupled_weight_decay")


def settings_of(algorithm: str, group: Mapping[str, Any]) -> dict[str, Any]:
    """The group's hyperparameters as plain values, checked. Other keys are the user's own."""
    if group.get("differentiable"):
        raise InvalidArgument("differentiable=True is not supported: the step runs outside torch")
    if algorithm == "adamw" and not group.get("decoupled_weight_decay", True):
        raise InvalidArgument("decoupled_weight_decay=False would be Adam, and this is AdamW")
    schedule_to_c(group.get("schedule"))
    settings = {key: _plain(key, group[key]) for key in _KEYS[algorithm]}
    if -_ROUNDING < number("lr", settings["lr"]) < 0:
        settings["lr"] = 0.0
    chosen = ALGORITHMS[algorithm]
    call(lib.fstep_check_hyper, chosen.cdata, make_hyper(chosen, settings))
    return settings


def _plain(key: str, value: Any) -> Any:
    if key == "betas" and isinstance(value, tuple | list | Tensor):
        return tuple(_plain("each of betas", item) for item in value)
    if not isinstance(value, Tensor):
        return value
    if value.numel() != 1:
        raise InvalidArgument(f"Tensor {key} must be 1-element")
    return value.item()


def outline_of(group: ParamGroup) -> object:
    """What `GroupSettings` cannot follow: new keys or parameters, and a change in the moments."""
    return len(group), len(group["params"]), not group.get("amsgrad"), not group.get("momentum")


class GroupSettings:
    """Copies one group's settings to the core's `targets` when they have changed."""

    def __init__(self, algorithm: str, group: ParamGroup, targets: set[Any]) -> None:
        self._algorithm, self._targets = algorithm, targets
        self._others = itemgetter(*group.keys() & {*_KEYS[algorithm], *_ONLY_CHECKED} - {"lr"})
        self._last_lr: object = None
        self._last_others: object = None  # plain values, so that an edit in place shows

    def follow(self, group: ParamGroup, core: Core) -> None:
        try:
            only_the_rate = self._others(group) == self._last_others
        except (RuntimeError, ValueError):  # a tensor or an array of several elements
            only_the_rate = False
        if only_the_rate:
            if type(lr := group["lr"]) is float and lr == self._last_lr:
                return
            if type(lr := _plain("lr", lr)) is float and lr >= 0:  # a scheduler's everyday edit
                self._last_lr = None
                for target in self._targets:
                    core.handle.call(lib.fstep_set_lr, target, lr)
                self._last_lr = lr
                return
        settings = settings_of(self._algorithm, group)
        self._last_others = None
        for target in self._targets:
            core.group(target).update(**settings)
        self._last_lr, self._last_others = settings["lr"], self._others(group | settings)


def has_schedules(groups: list[ParamGroup]) -> bool:
    return any(map(contains, groups, repeat("schedule")))


def advance_schedules(groups: list[ParamGroup], steps: int) -> None:
    """Moves each group's `schedule`, if it has one, and sets the rate of its next step."""
    for group in groups:
        if (schedule := group.get("schedule")) is not None:
            initial_lr = group.setdefault("initial_lr", _plain("lr", group["lr"]))
            group["schedule_step"] = group.get("schedule_step", 0) + steps
            group["lr"] = schedule.lr_at(group["schedule_step"], initial_lr)
