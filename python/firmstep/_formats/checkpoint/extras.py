"""Frozen tensors and properties, between Python's values and the core's."""

import numbers
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..._base.errors import InvalidArgument
from ..._base.tensors import BFLOAT16, DTYPES, Array, TensorTable, as_array, name_of
from ...lowlevel import ffi
from .model import Property


def frozen_arrays(frozen: Mapping[str, Any]) -> dict[str, Array]:
    arrays = {}
    for key, tensor in frozen.items():
        name = name_of(key)
        arrays[name] = array = _frozen_array(tensor, name)
        if array.dtype not in DTYPES:
            raise InvalidArgument(f"frozen tensor {name!r}: a checkpoint cannot hold {array.dtype}")
    return arrays


def _frozen_array(tensor: Any, name: str) -> Array:
    torch = sys.modules.get("torch")
    if torch and isinstance(tensor, torch.Tensor) and tensor.dtype == torch.bfloat16:
        bits = tensor.detach().view(torch.int16)  # NumPy takes no bfloat16 by DLPack
        return as_array(bits, "frozen tensor", name).view(BFLOAT16)
    return as_array(tensor, "frozen tensor", name)


def property_arrays(properties: Mapping[str, Property]) -> dict[str, Array]:
    return {name_of(name): _as_array(name, value) for name, value in properties.items()}


def _as_array(name: str, value: object) -> Array:
    try:
        if isinstance(value, str):
            return np.frombuffer(value.encode(), np.uint8)
        if isinstance(value, numbers.Integral | np.bool_):
            return np.array(int(value), np.int64)
        if isinstance(value, numbers.Real):
            return np.array(float(value), np.float64)
    except (OverflowError, UnicodeEncodeError):
        pass
    raise InvalidArgument(
        f"property {name!r} must be a 64-bit int, a float or text, not {repr(value)[:80]}"
    )


def property_value(array: Array) -> Property:
    return array.tobytes().decode(errors="replace") if array.ndim else array.item()


def table_of(arrays: Mapping[str, Array]) -> TensorTable:
    """In the order of their names, in which the core finds them quickest."""
    names = sorted(arrays)
    return TensorTable("tensor", names, [arrays[name] for name in names])


class Contents:
    """An fstep_contents, and all that it points at."""

    def __init__(
        self, frozen: dict[str, Array], properties: dict[str, Array], weights_only: bool
    ) -> None:
        tensors, values = table_of(frozen), table_of(properties)
        listed = ffi.new("fstep_property[]", values.count)
        for index, name in enumerate(values.names):
            value = values.cdata[index]
            listed[index] = value.name, value.dtype, value.data, properties[name].nbytes
        self.cdata = ffi.new(
            "fstep_contents *", (tensors.cdata, tensors.count, listed, values.count, weights_only)
        )
        self._alive = frozen, properties, tensors, values, listed
