"""The formats in which an optimizer and a checkpoint hold moments."""

from typing import Any

import numpy as np

from .._base.cpu import BACKENDS
from .._base.tensors import Array
from ..lowlevel import ffi, lib

_FASTEST = next(iter(BACKENDS.values()))  # named, because asking the CPU again is slow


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
