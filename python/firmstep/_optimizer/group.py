"""A parameter group's settings, read from and written to the core."""

from collections.abc import Mapping
from typing import Any

from .._base.arguments import number, step_count
from .._base.errors import text
from .._settings import ALGORITHMS, Algorithm, make_hyper, read_setting
from ..lowlevel import ffi, lib
from .handle import Handle


class Group:
    """Each hyperparameter is an attribute: `opt.groups[0].weight_decay = 0.1`.

    `lr` is the rate of the next step. Setting `initial_lr`, which schedules scale, sets both.
    Setting `schedule` sets `lr` to the schedule's value at `step_count`.
    """

    __slots__ = ("_algorithm", "_handle", "cdata")
    _algorithm: Algorithm
    _handle: Handle
    cdata: Any

    def __init__(self, handle: Handle, cdata: Any) -> None:
        values = ALGORITHMS[handle.algorithm], handle, cdata
        for name, value in zip(self.__slots__, values, strict=True):
            object.__setattr__(self, name, value)

    @property
    def names(self) -> list[str]:
        """The group's parameters."""
        info = ffi.new("fstep_slot_info *")
        names, slot = [], ffi.NULL
        with self._handle.lock:
            while slot := lib.fstep_next_slot(self._handle.cdata, slot):
                lib.fstep_inspect_slot(self._handle.cdata, slot, info)
                if info.group == self.cdata:
                    names.append(text(info.name))
        return names

    @property
    def settings(self) -> dict[str, Any]:
        """Every attribute that `update` takes."""
        with self._handle.lock:
            return {name: getattr(self, name) for name in self._keys()}

    def update(self, **settings: Any) -> None:
        """Changes several settings at once: all of them, or none."""
        self._apply(settings)

    def _apply(self, settings: Mapping[str, Any]) -> None:
        changes = {k: v for k, v in settings.items() if k not in ("lr", "initial_lr", "step_count")}
        with self._handle.lock:
            hyper = make_hyper(self._algorithm, changes, lib.fstep_get_hyper(self.cdata))
            progress = ffi.new("fstep_progress *", lib.fstep_get_progress(self.cdata)[0])
            if "step_count" in settings:
                progress.step = step_count(settings["step_count"])
            if "initial_lr" in settings:
                progress.lr = hyper.lr = number("initial_lr", settings["initial_lr"])
            if "schedule" in settings or ("step_count" in settings and hyper.schedule.kind):
                progress.lr = lib.fstep_scheduled_lr(hyper, progress.step)
            if "lr" in settings:
                progress.lr = number("lr", settings["lr"])
            self._handle.call(lib.fstep_set_group, self.cdata, hyper, progress)
            if "momentum" in settings:
                self._handle.touch_deferred_state()

    def _keys(self) -> tuple[str, ...]:
        return (*self._algorithm.settings, "initial_lr", "step_count")

    def __getattr__(self, name: str) -> Any:
        if name in self.__slots__ or name not in self._keys():
            raise AttributeError(f"a parameter group has no attribute {name!r}")
        with self._handle.lock:
            if name in ("lr", "step_count"):
                progress = lib.fstep_get_progress(self.cdata)
                return progress.lr if name == "lr" else progress.step
            hyper = lib.fstep_get_hyper(self.cdata)
            return read_setting(hyper, "lr" if name == "initial_lr" else name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._apply({name: value})

    def __repr__(self) -> str:
        return f"Group({', '.join(f'{k}={v!r}' for k, v in self.settings.items())})"
