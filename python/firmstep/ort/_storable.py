"""Reduces a checkpoint to what ONNX Runtime can store and resume, and says what is lost."""

import numbers
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from .._base.arguments import number
from .._base.errors import InvalidArgument
from .._base.tensors import Array, as_array, dtype_name, encode_name
from .._formats.checkpoint.model import Checkpoint, GroupRecord, Property, check_checkpoint
from .._schedules import LinearSchedule
from ..lowlevel import lib
from . import _schema as schema

_FLOAT32_MAX = float(np.finfo(np.float32).max)


class DataLossWarning(UserWarning):
    """Lists what did not cross between firmstep's checkpoint and ONNX Runtime's."""


def as_stored(checkpoint: Checkpoint) -> tuple[Checkpoint, list[str]]:
    """The checkpoint as it will be stored, with moments under their stored names, and what it lost.

    Raises if a run could not go on from it in the same way, or if a value has no place in it.
    """
    check_checkpoint(checkpoint)
    if both := checkpoint.params.keys() & checkpoint.frozen.keys():
        raise InvalidArgument(f"{min(both)!r} is both trainable and frozen")
    properties = {_name(key): _property(key, value) for key, value in checkpoint.properties.items()}
    stored = replace(
        checkpoint,
        params={name: _tensor(name, value, True) for name, value in checkpoint.params.items()},
        frozen={name: _tensor(name, value, False) for name, value in checkpoint.frozen.items()},
        properties=properties,
    )
    stored.groups = _groups(stored.with_state_dtype("float32"))
    lost = list(_unstored(checkpoint)) if checkpoint.groups else []
    # NaN differs from itself, but has lost nothing.
    if rounded := [k for k, v in properties.items() if v == v != checkpoint.properties[k]]:
        lost.append(f"the digits past float32 of the properties {rounded}")
    return stored, lost


def _name(name: str) -> str:
    if not isinstance(name, str) or len(encode_name(name)) > lib.FSTEP_MAX_NAME:
        raise InvalidArgument(f"a name is text of up to {lib.FSTEP_MAX_NAME} bytes: {name!r:.80}")
    return name


def _tensor(name: str, value: Any, trainable: bool) -> Array:
    array = as_array(value, "tensor", _name(name))
    if trainable and array.dtype != np.float32:
        raise InvalidArgument(f"parameter {name!r} must be float32, not {array.dtype}")
    if array.dtype not in schema.DTYPES.values() or array.dtype == np.float16:
        raise InvalidArgument(
            f"ONNX Runtime cannot load {name!r}, which is {dtype_name(array.dtype)}; "
            "`firmstep convert --float32` widens 16-bit floats"
        )
    if array.ndim > lib.FSTEP_MAX_RANK:
        raise InvalidArgument(f"{name!r} has more than {lib.FSTEP_MAX_RANK} dimensions")
    return array


def _property(name: str, value: Any) -> Property:
    what = f"property {name!r}"
    if isinstance(value, str):
        if value.encode(errors="replace").decode() != value:
            raise InvalidArgument(f"{what} is not valid Unicode")
        return value
    if isinstance(value, numbers.Integral | np.bool_):
        return _int64(what, int(value), -(2**63))
    return _float32(what, value)


def _int64(what: str, value: int, least: int) -> int:
    if not least <= value < 2**63:
        raise InvalidArgument(f"{what} is {value}, outside the range of ONNX Runtime's int64")
    return value


def _float32(what: str, value: Any) -> float:
    if _FLOAT32_MAX < abs(number(what, value)) < np.inf:
        raise InvalidArgument(f"{what} is {value}, outside the range of ONNX Runtime's float32")
    return float(np.float32(value))


def _refuse(reason: str) -> NoReturn:
    raise InvalidArgument(
        f"ONNX Runtime could not go on with this run: {reason}. "
        "To save the weights alone, empty the checkpoint's groups"
    )


def _groups(checkpoint: Checkpoint) -> list[GroupRecord]:
    groups = checkpoint.groups
    if not groups:
        return []
    first = groups[0]
    complete = first.name == schema.GROUP and first.state.keys() == checkpoint.params.keys()
    if complete and all(group.settings is None for group in groups):
        # As in a file from ONNX Runtime, which carries any further groups along unread.
        if len({group.name for group in groups}) < len(groups):
            raise InvalidArgument("two groups have the same name")
        return [_group(checkpoint, group, list(group.state)) for group in groups]
    return [_group(checkpoint, _merged(groups), list(checkpoint.params))]


def _merged(groups: list[GroupRecord]) -> GroupRecord:
    def describe(group: GroupRecord) -> dict[str, Any]:
        rates = {"lr": group.lr, "initial_lr": group.initial_lr, "step_count": group.step_count}
        return {**(group.settings or {}), **rates}

    first = describe(groups[0])
    for index, other in enumerate(map(describe, groups[1:]), 1):
        if keys := [key for key in first | other if first.get(key) != other.get(key)]:
            _refuse(f"it has one group, but groups 0 and {index} differ in {', '.join(keys)}")
    state = {name: each for group in groups for name, each in group.state.items()}
    if len(state) < sum(len(group.state) for group in groups):
        raise InvalidArgument("a parameter has state in two groups")
    return replace(groups[0], name=schema.GROUP, state=state)


def _group(checkpoint: Checkpoint, group: GroupRecord, names: list[str]) -> GroupRecord:
    _check_settings(checkpoint.algorithm, group.settings or {})
    moments = {name: checkpoint.moments_of(name, state) for name, state in group.state.items()}
    for name, state in group.state.items():
        if state.get("step", group.step_count) != group.step_count:
            _refuse(
                f"it keeps one step count, but {name!r} has had {state['step']} steps "
                f"of the group's {group.step_count}"
            )
        if "max_exp_avg_sq" in state:
            _refuse(f"it has no amsgrad, whose third moment {name!r} has")
        if "momentum_buffer" in state:
            _refuse(f"its SGD has no momentum, whose buffer {name!r} has")
    is_adam = any(moments.values()) or checkpoint.algorithm == "adam"
    algorithm = "adamw" if is_adam else checkpoint.algorithm
    if checkpoint.nominal and any(moments.values()):
        raise InvalidArgument("a nominal checkpoint has no place for moments; empty its groups")
    stored = {}  # without states, ONNX Runtime starts from zeros and keeps the step count
    if algorithm and not checkpoint.nominal:
        for name in names:
            zeros = np.broadcast_to(np.float32(0), checkpoint.params[name].shape)
            given = moments.get(name, {})
            keys = schema.MOMENTS[algorithm].items()
            stored[name] = {theirs: given.get(ours or "", zeros) for theirs, ours in keys}
    return GroupRecord(
        name=_name(group.name),
        step_count=_int64("step_count", group.step_count, 0),
        initial_lr=_float32("initial_lr", group.initial_lr),
        state=stored,
    )


def _check_settings(algorithm: str | None, settings: Mapping[str, Any]) -> None:
    if algorithm == "adam" and settings.get("weight_decay"):  # without decay, it equals AdamW
        _refuse("it has AdamW's weight_decay, but not Adam's")
    absent = ["amsgrad", "momentum", "maximize"] + ["weight_decay"] * (algorithm == "sgd")
    if used := [key for key in absent if settings.get(key)]:
        _refuse(f"its {'SGD' if algorithm == 'sgd' else 'AdamW'} has no {' or '.join(used)}")
    uncorrected = settings.get("variant") == "torch" and not settings.get("correct_bias", True)
    if uncorrected and settings.get("weight_decay"):  # without decay, it equals the other variant
        _refuse('it has correct_bias=False only with variant="huggingface"')


def _unstored(checkpoint: Checkpoint) -> Iterator[str]:
    """In ONNX Runtime's own terms, so that they can be set up again there."""
    group = checkpoint.groups[0]
    settings = group.settings or {}
    if "betas" in settings:
        corrected = int(settings.get("correct_bias", True))
        values = {
            **dict(zip(("alpha", "beta"), settings["betas"], strict=True)),
            "epsilon": settings.get("eps"),
            "weight_decay": settings.get("weight_decay"),
            "adam_mode": int(settings.get("variant") != "torch" or not corrected),
            "correct_bias": corrected,
        }
        listed = ", ".join(f"{k}={v:.7g}" for k, v in values.items() if v is not None)
        yield f"the hyperparameters, which its optimizer graph must give ({listed})"
    if checkpoint.max_grad_norm:
        yield f"the clipping (max_norm={checkpoint.max_grad_norm:.7g})"
    if isinstance(schedule := settings.get("schedule"), LinearSchedule):
        yield f"the schedule ({schedule}; its Python LinearLRScheduler takes the total first)"
    elif schedule:
        yield f"the schedule ({schedule}, which it lacks: set the rate before each step)"
    if group.lr is not None:
        yield f"the current rate (lr={group.lr:.7g}; it resumes at 0.001 until that is set)"
    if len(checkpoint.groups) > 1 and group.settings is not None:
        yield f"the division into {len(checkpoint.groups)} groups, which are alike and become one"
    if checkpoint.state_dtype != "float32":
        yield f"the {checkpoint.state_dtype} state, which is widened to float32"
