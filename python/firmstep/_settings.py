"""Translates settings between Python and C. The core checks their ranges."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ._base.arguments import choose, flag, key_of, number
from ._base.errors import InvalidArgument
from ._schedules import schedule_from_c, schedule_to_c
from .lowlevel import ffi, lib


class Algorithm(NamedTuple):
    title: str
    cdata: Any
    settings: tuple[str, ...]
    moments: tuple[str, ...]  # torch's names for them


_SHARED = ("weight_decay", "maximize", "schedule")
_ADAM_SETTINGS = ("lr", "betas", "eps", "amsgrad", "variant", "correct_bias", *_SHARED)
_ADAM_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")
ALGORITHMS = {
    "adam": Algorithm("Adam", lib.fstep_adam(), _ADAM_SETTINGS, _ADAM_MOMENTS),
    "adamw": Algorithm("AdamW", lib.fstep_adamw(), _ADAM_SETTINGS, _ADAM_MOMENTS),
    "sgd": Algorithm(
        "SGD",
        lib.fstep_sgd(),
        ("lr", "momentum", "dampening", "nesterov", *_SHARED),
        ("momentum_buffer",),
    ),
}
CODECS = {
    "float32": lib.fstep_float32_state(),
    "bfloat16": lib.fstep_bfloat16_state(),
    "int8": lib.fstep_int8_state(),
}
VARIANTS = {"torch": lib.FSTEP_TORCH, "huggingface": lib.FSTEP_HUGGINGFACE}
_FLAGS = ("amsgrad", "correct_bias", "nesterov", "maximize")


def norm_to_c(max_grad_norm: float | None) -> float:
    if max_grad_norm is None:
        return 0.0
    norm = number("max_grad_norm", max_grad_norm)
    if norm == 0:  # which C would take for "no clipping"
        raise InvalidArgument("max_grad_norm must be positive; use None for no clipping")
    return norm


def make_hyper(algorithm: Algorithm, settings: Mapping[str, Any], base: Any = None) -> Any:
    """A new fstep_hyper: `base`, or the algorithm's defaults, with `settings` on top."""
    hyper = ffi.new("fstep_hyper *", base[0] if base else lib.fstep_default_hyper(algorithm.cdata))
    for name, value in settings.items():
        if name not in algorithm.settings:
            raise InvalidArgument(
                f"{algorithm.title} has no setting {name!r}; it has {', '.join(algorithm.settings)}"
            )
        if name == "betas":
            hyper.beta1, hyper.beta2 = _betas(value)
        elif name == "variant":
            hyper.variant = choose(name, value, VARIANTS)
        elif name == "schedule":
            hyper.schedule = schedule_to_c(value)
        else:
            setattr(hyper, name, flag(name, value) if name in _FLAGS else number(name, value))
    return hyper


def _betas(value: Any) -> tuple[float, float]:
    try:
        first, second = value
    except (TypeError, ValueError):
        raise InvalidArgument(f"betas must be a pair of numbers, not {value!r}") from None
    return number("betas", first), number("betas", second)


def read_setting(hyper: Any, name: str) -> Any:
    if name == "betas":
        return hyper.beta1, hyper.beta2
    if name == "variant":
        return key_of(VARIANTS, hyper.variant)
    if name == "schedule":
        return schedule_from_c(hyper.schedule)
    return getattr(hyper, name)
