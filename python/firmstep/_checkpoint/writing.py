"""Turns a `Checkpoint` into the core's records."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._errors import InvalidArgument
from .._files import FilePath
from .._group import step_count
from .._settings import ALGORITHMS, choose, make_hyper, norm_to_c, number
from .._tensors import Array, TensorTable, as_array
from ..lowlevel import ffi, lib
from .extras import frozen_arrays, property_arrays
from .media import call, save_to_file
from .model import ALGORITHM_IDS, STATE_DTYPES, Checkpoint, GroupRecord, check_checkpoint

_NO_VALUES = np.empty((), np.float32)  # a group's record has only a name


def save_checkpoint(checkpoint: Checkpoint, path: FilePath) -> None:
    """Writes a checkpoint file, atomically and durably, with no optimizer."""
    save_to_file(Records(checkpoint).save, path)


class Records:
    """An fstep_summary and an array of fstep_record, and all that they point at."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        check_checkpoint(checkpoint)
        if checkpoint.nominal:
            raise InvalidArgument("a nominal checkpoint has no values, so it cannot be saved")
        self._checkpoint = checkpoint
        self._summary = _summary(checkpoint)
        self._rows: list[tuple[str, Array, dict[str, Any]]] = []
        self._alive: list[object] = []
        self._add_all()
        names, arrays = [row[0] for row in self._rows], [row[1] for row in self._rows]
        self._table = TensorTable("tensor", names, arrays)
        self._cdata = ffi.new("fstep_record[]", [fields for _, _, fields in self._rows])
        for index, record in enumerate(self._cdata):
            record.tensor = self._table.cdata[index]

    def save(self, medium: Any, size: Any) -> None:
        call(lib.fstep_save_records, self._summary, self._cdata, len(self._rows), medium, size)

    def _add_all(self) -> None:
        checkpoint = self._checkpoint
        for group, states in zip(checkpoint.groups, _members(checkpoint), strict=True):
            self._add_group(group)
            for name, state in states.items():
                self._add_parameter(name, {"step": group.step_count, **state})
        for name in () if checkpoint.groups else checkpoint.params:
            self._add_parameter(name, {"step": 0})
        frozen = frozen_arrays(checkpoint.frozen)
        for name in sorted(frozen, key=lambda name: -frozen[name].itemsize):  # for alignment
            if name in checkpoint.params:
                raise InvalidArgument(f"{name!r} is both a parameter and a frozen tensor")
            self._rows.append((name, frozen[name], {"kind": lib.FSTEP_FROZEN}))
        for name, value in property_arrays(checkpoint.properties).items():
            self._rows.append((name, value, {"kind": lib.FSTEP_PROPERTY}))

    def _add_group(self, group: GroupRecord) -> None:
        if group.settings is not None and self._checkpoint.algorithm is None:
            raise InvalidArgument(f"group {group.name!r} has settings, but there is no algorithm")
        if "lr" in (group.settings or {}):
            raise InvalidArgument(f"set the lr and initial_lr of {group.name!r}, not its settings")
        algorithm = ALGORITHMS[self._checkpoint.algorithm or "sgd"]
        lr = 0.0 if group.lr is None else number("lr", group.lr)
        for rate in (lr, group.initial_lr):  # the last stays in `hyper`
            hyper = make_hyper(algorithm, {**(group.settings or {}), "lr": rate})
            call(lib.fstep_check_hyper, algorithm.cdata, hyper)
        self._alive.append(hyper)
        fields = {
            "kind": lib.FSTEP_GROUP,
            "step": step_count(group.step_count),
            "has_settings": group.settings is not None,
            "has_lr": group.lr is not None,
            "lr": lr,
            "hyper": hyper[0],
        }
        self._rows.append((group.name, _NO_VALUES, fields))

    def _add_parameter(self, name: str, state: dict[str, Any]) -> None:
        moments = list(self._checkpoint.moments_of(name, state).values())
        values = np.asarray(as_array(self._checkpoint.params[name], "parameter", name), order="C")
        if values.dtype != np.float32:
            raise InvalidArgument(f"parameter {name!r} must be float32, not {values.dtype}")
        step = step_count(state["step"])
        pointers = [ffi.from_buffer(moment) for moment in moments]
        fields = {
            "kind": lib.FSTEP_PARAMETER,
            "step": step,
            "moment_count": len(moments),
            "moments": pointers,
            "warm": bool(moments) and (step > 0 or any(moment.any() for moment in moments)),
        }
        self._rows.append((name, values, fields))


def _summary(checkpoint: Checkpoint) -> Any:
    if checkpoint.algorithm is not None:
        choose("algorithm", checkpoint.algorithm, ALGORITHMS)
    norm = norm_to_c(checkpoint.max_grad_norm)
    if not norm >= 0:
        raise InvalidArgument(f"max_grad_norm must be positive, not {norm}")
    known = norm or any(group.settings is not None for group in checkpoint.groups)
    state_dtype = choose("state_dtype", checkpoint.state_dtype, STATE_DTYPES)
    return ffi.new(
        "fstep_summary *", (norm if known else -1, ALGORITHM_IDS[checkpoint.algorithm], state_dtype)
    )


def _members(checkpoint: Checkpoint) -> list[Mapping[str, dict[str, Any]]]:
    """Each group's state, with the parameters that no group lists added to the first."""
    states: list[Mapping[str, dict[str, Any]]] = [group.state for group in checkpoint.groups]
    listed: set[str] = set()
    for state in states:
        if twice := listed.intersection(state):
            raise InvalidArgument(f"parameter {min(twice)!r} is in two groups")
        listed.update(state)
    if states:
        unlisted = (name for name in checkpoint.params if name not in listed)
        states[0] = {**states[0], **{name: {} for name in unlisted}}
    return states
