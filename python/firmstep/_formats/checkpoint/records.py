"""Turns a `Checkpoint` into the core's records, to be saved or restored."""

from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np

from ..._base.arguments import choose, number, step_count
from ..._base.errors import InvalidArgument
from ..._base.files import FilePath
from ..._base.tensors import DTYPES, Array, address_of, as_array, encode_name, name_of
from ..._settings import ALGORITHMS, make_hyper, norm_to_c
from ...lowlevel import ffi, lib
from .extras import frozen_arrays, property_arrays
from .media import THE_FILE, call, save_to_file
from .model import ALGORITHM_IDS, STATE_DTYPES, Checkpoint, GroupRecord, check_checkpoint
from .overlap import Occupied

_NO_VALUES = np.empty((), np.float32)  # a group's record has only a name


def save_checkpoint(checkpoint: Checkpoint, path: FilePath) -> None:
    """Writes a checkpoint file, atomically and durably, with no optimizer."""
    save_to_file(Records(checkpoint).save, path)


class Records:
    """An fstep_summary and an array of fstep_record, and all that they point at.

    They point at the checkpoint's own arrays, but for those that are not row-major or lie in
    `avoid`, which are copied. A save never copies frozen tensors, which may be most of a model.
    """

    def __init__(
        self, checkpoint: Checkpoint, name: str = THE_FILE, avoid: Occupied | None = None
    ) -> None:
        check_checkpoint(checkpoint)
        if checkpoint.nominal:
            raise InvalidArgument("a nominal checkpoint has no values, so it cannot be saved")
        self.name = name
        self._checkpoint = checkpoint
        self._avoid = avoid
        self._summary = _summary(checkpoint)
        listed = checkpoint.groups, checkpoint.params, checkpoint.frozen, checkpoint.properties
        self._cdata = ffi.new("fstep_record[]", sum(map(len, listed)))
        self._tensors: list[tuple[int, str, Array]] = []
        self._alive: list[object] = []
        self._add_all()

    def save(self, medium: Any, size: Any) -> None:
        call(lib.fstep_save_records, self._summary, self._cdata, len(self._tensors), medium, size)

    def loader(self) -> tuple[Any, ...]:
        return lib.fstep_restore, self._summary, self._cdata, len(self._tensors)

    def tensors(self, kinds: Container[int]) -> Iterator[tuple[int, str, Array]]:
        return (tensor for tensor in self._tensors if tensor[0] in kinds)

    def values_of(self, listed: Array) -> Array:
        return listed

    def outline(self) -> Checkpoint:
        return self._checkpoint

    def _add_all(self) -> None:
        checkpoint = self._checkpoint
        for group, states in zip(checkpoint.groups, _members(checkpoint), strict=True):
            self._add_group(group)
            for name, state in states.items():
                self._add_parameter(name, state, group.step_count)
        for name in () if checkpoint.groups else checkpoint.params:
            self._add_parameter(name, {}, 0)
        frozen = frozen_arrays(checkpoint.frozen)
        for name in sorted(frozen, key=lambda name: -frozen[name].itemsize):  # for alignment
            if name in checkpoint.params:
                raise InvalidArgument(f"{name!r} is both a parameter and a frozen tensor")
            self._add(lib.FSTEP_FROZEN, name, frozen[name])
        for name, value in property_arrays(checkpoint.properties).items():
            self._add(lib.FSTEP_PROPERTY, name, value)

    def _add(self, kind: int, name: str, values: Array, **fields: Any) -> None:
        name = name_of(name)
        text, sizes = ffi.new("char[]", encode_name(name)), ffi.new("size_t[]", values.shape)
        if kind == lib.FSTEP_FROZEN and not (self._avoid or values.flags.c_contiguous):
            data = ffi.cast("void *", address_of(values))
            strides = ffi.new("ptrdiff_t[]", values.strides)
        else:
            data, strides = self._pointer(values), ffi.NULL
        tensor = text, data, DTYPES[values.dtype], values.ndim, sizes, strides
        self._cdata[len(self._tensors)] = {"kind": kind, "tensor": tensor, **fields}
        self._alive += text, sizes, strides
        self._tensors.append((kind, name, values))

    def _pointer(self, array: Array) -> Any:
        if not array.flags.c_contiguous or (self._avoid and self._avoid.overlaps(array)):
            array = array.copy()
        self._alive.append(array)
        return ffi.from_buffer(array)

    def _add_group(self, group: GroupRecord) -> None:
        if group.settings is not None and self._checkpoint.algorithm is None:
            raise InvalidArgument(f"group {group.name!r} has settings, but there is no algorithm")
        if "lr" in (group.settings or {}):
            raise InvalidArgument(f"set the lr and initial_lr of {group.name!r}, not its settings")
        algorithm = ALGORITHMS[self._checkpoint.algorithm or "sgd"]
        lr = 0.0 if group.lr is None else number("lr", group.lr)
        hyper = make_hyper(algorithm, group.settings or {})
        for rate in (lr, number("initial_lr", group.initial_lr)):  # the last stays in `hyper`
            hyper.lr = rate
            call(lib.fstep_check_hyper, algorithm.cdata, hyper)
        self._add(
            lib.FSTEP_GROUP,
            group.name,
            _NO_VALUES,
            step=step_count(group.step_count),
            has_settings=group.settings is not None,
            has_lr=group.lr is not None,
            lr=lr,
            hyper=hyper[0],
        )

    def _add_parameter(self, name: str, state: dict[str, Any], groups_step: int) -> None:
        moments = self._checkpoint.moments_of(name, state).values()
        values = as_array(self._checkpoint.params[name], "parameter", name)
        if values.dtype != np.float32:
            raise InvalidArgument(f"parameter {name!r} must be float32, not {values.dtype}")
        step = step_count(state.get("step", groups_step))
        self._add(
            lib.FSTEP_PARAMETER,
            name,
            values,
            step=step,
            moment_count=len(moments),
            moments=[*map(self._pointer, moments)],
            warm=bool(moments) and (step > 0 or any(moment.any() for moment in moments)),
        )


def _summary(checkpoint: Checkpoint) -> Any:
    if checkpoint.algorithm is not None:
        choose("algorithm", checkpoint.algorithm, ALGORITHMS)
    norm = norm_to_c(checkpoint.max_grad_norm)
    if not norm >= 0:
        raise InvalidArgument(f"max_grad_norm must be positive, not {norm}")
    # The core takes 0 for no clipping, and -1 for a source that did not record it.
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
