"""Reads hyperparameters from torch's `param_groups`, which anyone may edit at any time."""

from collections.abc import Mapping, Set
from operator import itemgetter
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


def algorithm_of(settings: Mapping[str, Any]) -> str:
    if "betas" not in settings:
        return "sgd"
    return "adamw" if settings.get("decoupled_weight_decay", True) else "adam"


def refuse_options(group: ParamGroup, keys: Set[str], options: Mapping[str, Any]) -> None:
    """A group may only repeat the optimizer's options, as ZeroRedundancyOptimizer's groups do."""
    for key in keys & group.keys():
        if group[key] is not options.get(key) and group[key] != options.get(key):
            raise InvalidArgument(f"{key} belongs to the whole optimizer, not to a parameter group")


def settings_of(algorithm: str, group: Mapping[str, Any]) -> dict[str, Any]:
    """The group's hyperparameters as plain values, checked. Other keys are the user's own."""
    if group.get("differentiable"):
        raise InvalidArgument("differentiable=True is not supported: the step runs outside torch")
    if algorithm != "sgd" and algorithm_of(group) != algorithm:
        other, this = ALGORITHMS[algorithm_of(group)].title, ALGORITHMS[algorithm].title
        raise InvalidArgument(f"a group's decoupled_weight_decay makes it {other}; this is {this}")
    schedule_to_c(group.get("schedule"))
    settings = {key: plain(key, group[key]) for key in _KEYS[algorithm]}
    if -_ROUNDING < number("lr", settings["lr"]) < 0:
        settings["lr"] = 0.0
    chosen = ALGORITHMS[algorithm]
    call(lib.fstep_check_hyper, chosen.cdata, make_hyper(chosen, settings))
    return settings


def plain(key: str, value: Any) -> Any:
    if key == "betas" and isinstance(value, tuple | list | Tensor):
        return tuple(plain("each of betas", item) for item in value)
    if not isinstance(value, Tensor):
        return value
    if value.numel() != 1:
        raise InvalidArgument(f"Tensor {key} must be 1-element")
    return value.item()


def outline_of(group: ParamGroup) -> object:
    """Changes with the number of parameters or moments, which `GroupSettings` cannot follow."""
    return len(group["params"]), not group.get("amsgrad"), not group.get("momentum")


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
            if type(lr := plain("lr", lr)) is float and lr >= 0:  # a scheduler's everyday edit
                self._last_lr = None
                for target in self._targets:
                    core.handle.call(lib.fstep_set_lr, target, lr)
                self._last_lr = lr
                return
        settings = settings_of(self._algorithm, group)
        peak = plain("lr", group.get("initial_lr", settings["lr"]))  # which bounds SGD's momentum
        self._last_others = None
        for target in self._targets:
            core.group(target).update(**settings, initial_lr=peak)
        self._last_lr, self._last_others = settings["lr"], self._others(group | settings)
