"""A moment as torch holds it, in each state dtype.

float32 and bfloat16 moments are tensors of the parameter's shape. An int8 moment is its encoded
bytes, under a key of its own such as "exp_avg_int8", so that nothing takes it for numbers.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._base.errors import InvalidArgument
from .._base.tensors import Array
from .._formats.moments import decode_moment, encode_moment
from .._settings import CODECS
from ..lowlevel import lib
from ._internals import is_sharded, local
from ._tensors import is_placed_like, sharded_like

_LARGEST = 2.0**127  # no step makes more, and every state dtype can hold it


class Moment(NamedTuple):
    """Names one moment of one parameter."""

    parameter: Tensor
    number: int
    """0 for the first moment, which alone may be negative."""
    key: str

    def key_for(self, state_dtype: str) -> str:
        return f"{self.key}_int8" if state_dtype == "int8" else self.key

    def find(self, entry: Mapping[str, Any]) -> Tensor | None:
        """This moment's tensor in an entry of `optimizer.state`, whatever its dtype."""
        found = entry.get(self.key)
        if not isinstance(found, Tensor):
            found = entry.get(self.key_for("int8"))
        return found if isinstance(found, Tensor) else None

    @property
    def all_keys(self) -> tuple[str, str]:
        return self.key, self.key_for("int8")

    def wrap(self, memory: Array, state_dtype: str) -> Tensor:
        """A tensor over memory that is laid out as the core stores it."""
        tensor = torch.from_numpy(memory)
        if not memory.size:  # NumPy gives it a stride of zero, which torch cannot view otherwise
            tensor = tensor.new_empty(memory.shape)
        if state_dtype == "bfloat16":
            tensor = tensor.view(torch.bfloat16).view(local(self.parameter).shape)
        return tensor if state_dtype == "int8" else sharded_like(self.parameter, tensor)

    def values(self, tensor: Tensor) -> Tensor:
        """This process's part as numbers, which may share the tensor's memory."""
        if tensor.dtype == torch.uint8:
            encoded, shape = tensor.cpu().contiguous().numpy(), tuple(local(self.parameter).shape)
            return torch.from_numpy(decode_moment(CODECS["int8"], self.number, encoded, shape))
        part = local(tensor).detach()
        return part if part.dtype in (torch.float32, torch.bfloat16) else part.float()

    def check(self, tensor: Tensor, name: str) -> None:
        if fault := self._fault_of_form(tensor) or self._fault_of_values(self.values(tensor)):
            raise InvalidArgument(f"{self.key} of parameter {name!r} {fault}")

    def _fault_of_form(self, tensor: Tensor) -> str | None:
        shape: tuple[int, ...] = local(self.parameter).shape
        if tensor.dtype == torch.uint8:
            shape = (self._encoded_bytes("int8"),)
        elif not tensor.is_floating_point() or tensor.layout != torch.strided or tensor.is_meta:
            return "must be a dense floating-point tensor"
        elif is_sharded(tensor) and not is_placed_like(self.parameter, tensor):
            return "is not sharded like the parameter"
        if local(tensor).shape != shape:
            return f"has the shape {tuple(local(tensor).shape)}, not {tuple(shape)}"
        return None

    def _fault_of_values(self, values: Tensor) -> str | None:
        least, most = map(Tensor.item, torch.aminmax(values)) if values.numel() else (0, 0)
        if not -_LARGEST <= least <= most <= _LARGEST:
            return "holds NaN, infinity or a value that would overflow"
        return "holds a negative value" if self.number and least < 0 else None

    def store(self, tensor: Tensor, memory: Array, state_dtype: str) -> Tensor:
        """Writes the tensor to `memory`, rounding to nearest if that holds less, and wraps that."""
        stored = self.wrap(memory, state_dtype)
        if tensor.dtype == stored.dtype:
            local(stored).copy_(local(tensor).detach())
        elif state_dtype == "float32":
            local(stored).copy_(self.values(tensor))
        else:
            values = self.values(tensor).float().numpy(force=True)
            encode_moment(CODECS[state_dtype], self.number, values, memory)
        return stored

    def convert(self, tensor: Tensor, state_dtype: str) -> Tensor:
        """The tensor itself if it has that dtype already."""
        if state_dtype_of(tensor) == state_dtype:
            return tensor
        if state_dtype == "float32":  # torch's fused kernels need the parameter's layout
            memory = torch.empty_like(local(self.parameter), dtype=torch.float32).numpy()
        else:
            memory = np.empty(self._encoded_bytes(state_dtype), np.uint8)
        return self.store(tensor, memory, state_dtype)

    def _encoded_bytes(self, state_dtype: str) -> int:
        return int(lib.fstep_encoded_bytes(CODECS[state_dtype], local(self.parameter).numel()))


def state_dtype_of(tensor: Tensor) -> str:
    return "int8" if tensor.dtype == torch.uint8 else str(tensor.dtype).removeprefix("torch.")


def moments_of(parameter: Tensor, keys: tuple[str, ...]) -> list[Moment]:
    return [Moment(parameter, number, key) for number, key in enumerate(keys)]


class Int8Entry(dict[str, Any]):
    """An entry of `optimizer.state` that answers `entry["exp_avg"]` with a decoded copy."""

    moments: list[Moment]

    def __missing__(self, key: str) -> Tensor:
        for moment in self.moments:
            if moment.key == key and (encoded := moment.find(self)) is not None:
                return sharded_like(moment.parameter, moment.values(encoded))
        raise KeyError(key)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)
