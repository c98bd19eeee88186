"""Learning-rate schedules. The C core evaluates them after each applied step."""

import numbers
from dataclasses import dataclass
from typing import Any, ClassVar

from ._base.errors import InvalidArgument, call
from .lowlevel import ffi, lib


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """With s applied steps and W warm-up steps, lr = initial_lr * s / W while s < W."""

    kind: ClassVar[int]
    warmup_steps: int = 0
    total_steps: int

    def __post_init__(self) -> None:
        for name in ("warmup_steps", "total_steps"):
            steps = getattr(self, name)
            is_number = isinstance(steps, numbers.Real)
            if not (is_number and 0 <= steps < 2**64 and steps % 1 == 0):
                raise InvalidArgument(f"{name} must be a whole number of steps, not {steps!r}")
            object.__setattr__(self, name, int(steps))
        call(lib.fstep_check_hyper, lib.fstep_sgd(), self._hyper(0))

    def lr_at(self, step: int, initial_lr: float = 1.0) -> float:
        """The rate after `step` applied steps."""
        return float(lib.fstep_scheduled_lr(self._hyper(initial_lr), step))

    def _hyper(self, lr: float) -> Any:
        return ffi.new("fstep_hyper *", {"lr": lr, "schedule": schedule_to_c(self)})


@dataclass(frozen=True, kw_only=True)
class ConstantSchedule(Schedule):
    """After the warm-up, lr = initial_lr for good; `total_steps` has no effect.

    >>> [ConstantSchedule(warmup_steps=2).lr_at(step) for step in range(4)]
    [0.0, 0.5, 1.0, 1.0]
    """

    kind = lib.FSTEP_CONSTANT
    total_steps: int = 0


class LinearSchedule(Schedule):
    """After the warm-up, lr = initial_lr * max(0, (T - s) / (T - W)), with T = `total_steps`.

    It is computed in float32, and equals ONNX Runtime's LinearLRScheduler to the bit.

    >>> [LinearSchedule(warmup_steps=2, total_steps=6).lr_at(step) for step in range(7)]
    [0.0, 0.5, 1.0, 0.75, 0.5, 0.25, 0.0]
    """

    kind = lib.FSTEP_LINEAR


class CosineSchedule(Schedule):
    """After the warm-up, lr = initial_lr * (1 + cos(pi * (s - W) / (T - W))) / 2, and 0 from T on.

    >>> [round(CosineSchedule(total_steps=3).lr_at(step), 6) for step in range(5)]
    [1.0, 0.75, 0.25, 0.0, 0.0]
    """

    kind = lib.FSTEP_COSINE


SCHEDULES = {kind.kind: kind for kind in (ConstantSchedule, LinearSchedule, CosineSchedule)}


def schedule_to_c(schedule: object) -> tuple[int, int, int]:
    if schedule is None:
        return lib.FSTEP_NO_SCHEDULE, 0, 0
    if not isinstance(schedule, ConstantSchedule | LinearSchedule | CosineSchedule):
        raise InvalidArgument(
            f"schedule must be a LinearSchedule, CosineSchedule or ConstantSchedule: {schedule!r}"
        )
    return schedule.kind, schedule.warmup_steps, schedule.total_steps


def schedule_from_c(schedule: Any) -> Schedule | None:
    if schedule.kind == lib.FSTEP_NO_SCHEDULE:
        return None
    kind = SCHEDULES[schedule.kind]
    return kind(warmup_steps=schedule.warmup_steps, total_steps=schedule.total_steps)
