"""Views of each parameter's step count and moments."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from ._handle import Handle
from ._settings import BACKENDS, Algorithm
from ._tensors import Array, encode_name
from .lowlevel import ffi, lib

_FASTEST = next(iter(BACKENDS.values()))  # named, because asking the CPU again is slow


class Stored(NamedTuple):
    """A parameter's state as the arena holds it."""

    slot: Any
    step: int
    warm: bool
    shape: tuple[int, ...]
    moments: dict[str, Array]
    """Live and writable: float32 in the parameter's shape and layout, or else encoded bytes."""


def decode_moment(codec: Any, index: int, encoded: Array, shape: tuple[int, ...]) -> Array:
    """Moment number `index` as a new float32 array."""
    values = np.empty(shape, np.float32)
    source, target = ffi.from_buffer(encoded), ffi.from_buffer("float[]", values)
    lib.fstep_decode_moment(codec, _FASTEST, index, source, values.size, target)
    return values


def encode_moment(codec: Any, index: int, values: Array, encoded: Array) -> None:
    """Rounds float32 `values` into `encoded`, which has fstep_encoded_bytes bytes."""
    source = ffi.from_buffer("float[]", np.ascontiguousarray(values))
    target = ffi.from_buffer(encoded, require_writable=True)
    lib.fstep_encode_moment(codec, _FASTEST, index, source, values.size, target)


class State(Mapping[str, dict[str, Any]]):
    """`state[name]` holds "step" and, once they are reserved, the moments under torch's names.

    Float32 moments are live, read-only views. Smaller ones are decoded copies.
    """

    def __init__(self, handle: Handle, algorithm: Algorithm, params: Mapping[str, Array]) -> None:
        self._handle = handle
        self._algorithm = algorithm
        self._params = params

    def stored(self, name: str) -> Stored:
        if name not in self._params:
            raise KeyError(name)
        info = ffi.new("fstep_slot_info *")
        with self._handle.lock:
            slot = lib.fstep_find_slot(self._handle.cdata, encode_name(name))
            lib.fstep_inspect_slot(self._handle.cdata, slot, info)
        shape, strides = tuple(info.sizes[0 : info.rank]), tuple(info.strides[0 : info.rank])
        moments = {}
        for index, key in enumerate(self._algorithm.moments[: info.moment_count]):
            moments[key] = self._handle.bytes_at(info.moments[index], info.moment_bytes)
            if self._codec == lib.fstep_float32_state():
                moments[key] = np.ndarray(shape, np.float32, moments[key], strides=strides)
        return Stored(slot, info.step, info.warm, shape, moments)

    @property
    def _codec(self) -> Any:
        return lib.fstep_get_config(self._handle.cdata).state

    def __getitem__(self, name: str | int) -> dict[str, Any]:
        with self._handle.lock:
            stored = self.stored(str(name))
            state: dict[str, Any] = {"step": stored.step}
            for index, (key, moment) in enumerate(stored.moments.items()):
                if moment.dtype != np.float32:
                    moment = decode_moment(self._codec, index, moment, stored.shape)
                moment.flags.writeable = False
                state[key] = moment
        return state

    def __contains__(self, name: object) -> bool:
        return str(name) in self._params

    def __iter__(self) -> Iterator[str]:
        return iter(self._params)

    def __len__(self) -> int:
        return len(self._params)
