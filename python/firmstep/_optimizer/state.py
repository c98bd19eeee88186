"""Views of each parameter's step count and moments."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from .._base.tensors import encode_name
from .._formats.moments import decode_moment
from .._settings import ALGORITHMS
from ..lowlevel import ffi, lib
from .handle import Handle


class State(Mapping[str, dict[str, Any]]):
    """`state[name]` holds "step" and, once they are reserved, the moments under torch's names.

    Float32 moments are live, read-only views. Smaller ones are decoded copies.
    """

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        self._algorithm = ALGORITHMS[handle.algorithm]
        self._params = handle.params

    def __getitem__(self, name: str | int) -> dict[str, Any]:
        if name not in self:
            raise KeyError(name)
        handle, info = self._handle, ffi.new("fstep_slot_info *")
        with handle.lock:
            slot = lib.fstep_find_slot(handle.cdata, encode_name(str(name)))
            lib.fstep_inspect_slot(handle.cdata, slot, info)
            codec = handle.config.state
            shape, strides = tuple(info.sizes[0 : info.rank]), tuple(info.strides[0 : info.rank])
            state: dict[str, Any] = {"step": info.step}
            for index, key in enumerate(self._algorithm.moments[: info.moment_count]):
                memory = handle.bytes_at(info.moments[index], info.moment_bytes)
                if codec == lib.fstep_float32_state():
                    state[key] = np.ndarray(shape, np.float32, memory, strides=strides)
                else:
                    state[key] = decode_moment(codec, index, memory, shape)
                state[key].flags.writeable = False
        return state

    def __contains__(self, name: object) -> bool:
        return str(name) in self._params

    def __iter__(self) -> Iterator[str]:
        return iter(self._params)

    def __len__(self) -> int:
        return len(self._params)
