"""Which torch tensors the core may read, and how it sees them."""

from itertools import repeat
from operator import attrgetter, is_not
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from .._base.errors import InvalidArgument
from .._base.tensors import Array, as_array
from ._internals import is_sharded, local


def is_trained(parameter: Tensor) -> bool:
    """torch steps whatever has a gradient, even one that was set by hand."""
    return parameter.requires_grad or parameter.grad is not None


def any_trained(parameters: list[Tensor]) -> bool:
    """The same, in loops that run in C."""
    have_gradients = map(is_not, map(attrgetter("grad"), parameters), repeat(None))
    return any(map(attrgetter("requires_grad"), parameters)) or any(have_gradients)


def addresses(tensors: list[Tensor]) -> list[int]:
    return list(map(Tensor.data_ptr, tensors))


def place_of(tensor: Tensor) -> object:
    """Equal for tensors that view the same memory in the same way."""
    part = local(tensor)
    return part.data_ptr(), part.shape, part.stride()


def is_placed_like(parameter: Any, tensor: Any) -> bool:
    """Whether the local parts of the two hold the same elements."""
    placing = attrgetter("device_mesh", "placements")
    if is_sharded(parameter) and is_sharded(tensor):
        return bool(placing(parameter) == placing(tensor))
    return is_sharded(parameter) == is_sharded(tensor)


def view_of(tensor: Tensor, role: str, name: str) -> Array:
    """The tensor's local memory as an array, which keeps it alive."""
    tensor = local(tensor)
    if fault := _fault(tensor):
        raise InvalidArgument(f"{role} {name!r} {fault}")
    return as_array(tensor, role, name)


def align(parameter: Tensor, copies: dict[object, Tensor]) -> None:
    """Copies a parameter whose address is no multiple of four, as in older safetensors files.

    Two parameters in one place get the same copy, so that the core still refuses their overlap.
    """
    part = local(parameter)
    part.data = copies.setdefault(place_of(part), part.detach().clone())


def _fault(tensor: Tensor) -> str | None:
    if torch.nn.parameter.is_lazy(tensor):
        return "is not initialised yet; run a forward pass before making the optimizer"
    if not tensor.is_cpu:
        return f"is on the device {tensor.device}; firmstep runs on the CPU only"
    if tensor.layout != torch.strided or tensor.is_nested:
        return f"is {'nested' if tensor.is_nested else tensor.layout}; it must be dense"
    if tensor.dtype != torch.float32:
        return (
            f"is {tensor.dtype}; convert the model with .float(), load it with "
            "from_pretrained(..., dtype=torch.float32), or freeze the parameter"
        )
    if not tensor.data_ptr() and tensor.numel() and type(tensor) in (Tensor, Parameter):
        return "has had its storage freed"
    return None
