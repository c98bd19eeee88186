"""A moment as torch holds it, in each state dtype.

float32 and bfloat16 moments are tensors of the parameter's shape. An int8 moment is its encoded
bytes, under a key of its own such as "exp_avg_int8", so that nothing takes it for numbers.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._base.errors import InvalidArgument
from .._base.tensors import Array
from .._formats.moments import decode_moment, encode_moment
from .._settings import CODECS
from ..lowlevel import lib
from ._internals import is_sharded, local, sharded_like
from ._tensors import is_placed_like

# A state dict has this under the usual key of an int8 moment. If that key were missing, torch's SGD
# would silently start its momentum afresh.
SEE_INT8 = 8
_LARGEST = 2.0**127  # no step makes more, and every state dtype can hold it
_PIECE = 1 << 18  # weights to convert at a time, so that a load needs little beyond the budget


class Moment(NamedTuple):
    """Names one moment of one parameter."""

    parameter: Tensor
    number: int
    """0 for the first moment, which alone may be negative."""
    key: str

    def key_for(self, state_dtype: str) -> str:
        return f"{self.key}_int8" if state_dtype == "int8" else self.key

    def find(self, entry: dict[str, Any]) -> Any:
        """What an entry of `optimizer.state` has for this moment, whatever its dtype, or None."""
        found = dict.get(entry, self.key, SEE_INT8)  # an int8 entry's own `get` would decode it
        if isinstance(found, int | str) and found in (SEE_INT8, "int8"):  # 0.1.0 saved the text
            return dict.get(entry, self.key_for("int8"), dict.get(entry, self.key))
        return found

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

    def _pieces(self, tensor: Tensor) -> Iterator[tuple[int, Tensor]]:
        """This process's part as float32, in row-major order: each piece, and where it starts."""
        part, count = local(tensor).detach(), local(self.parameter).numel()
        for start in range(0, count, _PIECE):
            end = min(start + _PIECE, count)
            if part.dtype == torch.uint8:
                encoded = part[_bytes("int8", start) : _bytes("int8", end)].cpu().contiguous()
                values = decode_moment(CODECS["int8"], self.number, encoded.numpy(), (end - start,))
                yield start, torch.from_numpy(values)
            elif part.is_contiguous() or count <= _PIECE:
                yield start, part.reshape(-1)[start:end].float().cpu()
            else:
                yield start, part.take(torch.arange(start, end, device=part.device)).float().cpu()

    def check(self, tensor: Tensor, name: str) -> None:
        if fault := self._fault_of_form(tensor) or self._fault_of_values(local(tensor)):
            raise InvalidArgument(f"{self.key} of parameter {name!r} {fault}")

    def _fault_of_form(self, tensor: Tensor) -> str | None:
        shape: tuple[int, ...] = local(self.parameter).shape
        if tensor.dtype == torch.uint8:
            shape = (_bytes("int8", math.prod(shape)),)
        elif not tensor.is_floating_point() or tensor.layout != torch.strided or tensor.is_meta:
            return "must be a dense floating-point tensor"
        elif is_sharded(tensor) and not is_placed_like(self.parameter, tensor):
            return "is not sharded like the parameter"
        if local(tensor).shape != shape:
            return f"has the shape {tuple(local(tensor).shape)}, not {tuple(shape)}"
        return None

    def _fault_of_values(self, part: Tensor) -> str | None:
        pieces: Iterable[tuple[int, Tensor]] = [(0, part)]
        if part.dtype not in (torch.float32, torch.bfloat16) or not part.numel():
            pieces = self._pieces(part)
        for _, piece in pieces:
            # aminmax is faster, but would copy a tensor that is not row-major.
            ends = piece.aminmax() if piece.is_contiguous() else (piece.amin(), piece.amax())
            least, most = map(Tensor.item, ends)
            if not -_LARGEST <= least <= most <= _LARGEST:
                return "holds NaN, infinity or a value that would overflow"
            if self.number and least < 0:
                return "holds a negative value"
        return None

    def store(self, tensor: Tensor, memory: Array, state_dtype: str) -> Tensor:
        """Writes the tensor to `memory`, rounding to nearest if that holds less, and wraps that."""
        target = local(stored := self.wrap(memory, state_dtype))
        if tensor.dtype == stored.dtype or (
            state_dtype == "float32" and tensor.is_floating_point()
        ):
            target.copy_(local(tensor).detach())
            return stored
        for start, piece in self._pieces(tensor):
            end = start + len(piece)
            if state_dtype != "float32":
                encoded = memory[_bytes(state_dtype, start) : _bytes(state_dtype, end)]
                encode_moment(CODECS[state_dtype], self.number, piece.numpy(force=True), encoded)
            elif target.is_contiguous():
                target.view(-1)[start:end] = piece
            else:
                target.put_(torch.arange(start, end, device="cpu"), piece)
        return stored

    def convert(self, tensor: Tensor, state_dtype: str) -> Tensor:
        """The tensor itself if it has that dtype already."""
        if state_dtype_of(tensor) == state_dtype:
            return tensor
        if state_dtype == "float32":  # torch's fused kernels need the parameter's layout
            memory = torch.empty_like(local(self.parameter), dtype=torch.float32).numpy()
        else:
            memory = np.empty(_bytes(state_dtype, local(self.parameter).numel()), np.uint8)
        return self.store(tensor, memory, state_dtype)


def _bytes(state_dtype: str, count: int) -> int:
    return int(lib.fstep_encoded_bytes(CODECS[state_dtype], count))


def state_dtype_of(tensor: Tensor) -> str:
    return "int8" if tensor.dtype == torch.uint8 else str(tensor.dtype).removeprefix("torch.")


def moments_of(parameter: Tensor, keys: tuple[str, ...]) -> list[Moment]:
    return [Moment(parameter, number, key) for number, key in enumerate(keys)]
