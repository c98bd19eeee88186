"""A checkpoint in memory, apart from any optimizer or file format."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any

import numpy as np

from ..._base.arguments import choose
from ..._base.errors import InvalidArgument
from ..._base.tensors import Array
from ..._settings import ALGORITHMS, CODECS
from ...lowlevel import lib
from ..moments import decode_moment, encode_moment

Property = int | float | str

#: Each moment's number, under torch's name for it.
MOMENTS = {key: index for kind in ALGORITHMS.values() for index, key in enumerate(kind.moments)}
ALGORITHM_IDS = {
    None: lib.FSTEP_UNKNOWN_ALGORITHM,
    "adam": lib.FSTEP_ADAM,
    "adamw": lib.FSTEP_ADAMW,
    "sgd": lib.FSTEP_SGD,
}
STATE_DTYPES = {
    "float32": lib.FSTEP_FLOAT32,
    "bfloat16": lib.FSTEP_BFLOAT16,
    "int8": lib.FSTEP_INT8,
}
_FLOAT32: np.dtype[Any] = np.dtype(np.float32)
_BYTES: np.dtype[Any] = np.dtype(np.uint8)


class Parameters(dict[str, Array]):
    """A model's trainable tensors. An optimizer that is built from them takes `frozen` too."""

    frozen: Mapping[str, Array] = MappingProxyType({})


@dataclass(kw_only=True, eq=False)
class GroupRecord:
    """A parameter group in a `Checkpoint`. None stands for what the source did not record."""

    name: str = "group0"
    step_count: int = 0
    initial_lr: float
    lr: float | None = None
    """The rate of the next step. None: the schedule's, or else the initial rate."""
    settings: dict[str, Any] | None = None
    """The other hyperparameters, as `Group` names them. None: the optimizer keeps its own."""
    state: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False)
    """For each parameter, "step" and its moments under torch's names.

    A missing "step" is `step_count`, and missing moments are zero. A parameter that no group
    lists belongs to the first. Float32 moments have the parameter's shape; smaller ones are
    encoded bytes.
    """


@dataclass(kw_only=True, eq=False)
class Checkpoint:
    """Weights, optimizer state and the user's own properties. Without groups, weights alone."""

    params: dict[str, Array] = field(default_factory=dict, repr=False)
    frozen: dict[str, Array] = field(default_factory=dict, repr=False)
    groups: list[GroupRecord] = field(default_factory=list)
    properties: dict[str, Property] = field(default_factory=dict)
    algorithm: str | None = None
    """One of "adam", "adamw" and "sgd", or None if the source did not record it."""
    state_dtype: str = "float32"
    max_grad_norm: float | None = None
    """None is no clipping or, where the groups' settings are unknown, the optimizer's own."""
    nominal: bool = False
    """The tensors are empty, and give only names and dtypes."""

    def with_state_dtype(self, state_dtype: str) -> "Checkpoint":
        """This checkpoint with its moments rounded to `state_dtype`. It shares the weights."""
        choose("state_dtype", state_dtype, CODECS)
        if state_dtype == self.state_dtype:
            return self
        groups = [
            replace(
                group, state={n: self._recode(n, s, state_dtype) for n, s in group.state.items()}
            )
            for group in self.groups
        ]
        return replace(self, groups=groups, state_dtype=state_dtype)

    def _recode(self, name: str, state: dict[str, Any], state_dtype: str) -> dict[str, Any]:
        recoded = dict(state)
        for key, moment in self.moments_of(name, state).items():
            if self.state_dtype != "float32":
                shape = np.shape(self.params[name])
                moment = decode_moment(CODECS[self.state_dtype], MOMENTS[key], moment, shape)
            if state_dtype != "float32":
                # Rounding would hide these, and turn them into other numbers.
                if not np.isfinite(moment).all() or (MOMENTS[key] and np.signbit(moment).any()):
                    raise InvalidArgument(f"{key} of {name!r} is not finite, or is negative")
                values, codec = moment, CODECS[state_dtype]
                moment = np.empty(lib.fstep_encoded_bytes(codec, values.size), np.uint8)
                encode_moment(codec, MOMENTS[key], values, moment)
            recoded[key] = moment
        return recoded

    def moments_of(self, name: str, state: dict[str, Any]) -> dict[str, Array]:
        """A parameter's moments in the core's order, row-major, and of the size that it expects."""
        if name not in self.params:
            raise InvalidArgument(f"the checkpoint has state for {name!r} but no such parameter")
        keys = _moment_keys(self.algorithm, tuple(state))
        if keys is None:
            raise InvalidArgument(f"the state of {name!r} has unexpected keys: {list(state)}")
        dtype, shape = _FLOAT32, np.shape(self.params[name])
        if self.state_dtype != "float32":
            codec = choose("state_dtype", self.state_dtype, CODECS)
            dtype, shape = _BYTES, (lib.fstep_encoded_bytes(codec, math.prod(shape)),)
        moments = {key: np.asarray(state[key], order="C") for key in keys}
        for key, moment in moments.items():
            if moment.dtype != dtype or moment.shape != shape:
                raise InvalidArgument(
                    f"{key} of {name!r} must be {dtype} of shape {shape}, "
                    f"not {moment.dtype} of shape {moment.shape}"
                )
        return moments


@functools.lru_cache(32)
def _moment_keys(algorithm: str | None, keys: tuple[str, ...]) -> tuple[str, ...] | None:
    """Those of a state's keys that are moments, in order. None if the algorithm has no such set."""
    given = set(keys) - {"step"}
    orders = (k.moments[: len(given)] for a, k in ALGORITHMS.items() if algorithm in (a, None))
    return next((order for order in orders if set(order) == given), None)


def check_checkpoint(value: object) -> None:
    if not isinstance(value, Checkpoint):
        raise InvalidArgument(
            "expected a Checkpoint, as from opt.checkpoint() or load_checkpoint(path), "
            f"not {type(value).__name__}"
        )
