"""Which torch tensors the core may read, and how it sees them."""

from collections.abc import Callable
from itertools import repeat
from operator import attrgetter, is_not
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from .._base.errors import InvalidArgument
from .._base.tensors import Array

_kind_of = attrgetter("dtype", "shape", "is_cpu")


def is_trained(parameter: Tensor) -> bool:
    """torch steps whatever has a gradient, even one that was set by hand."""
    return parameter.requires_grad or parameter.grad is not None


def any_trained(parameters: list[Tensor]) -> bool:
    """The same, in loops that run in C."""
    have_gradients = map(is_not, map(attrgetter("grad"), parameters), repeat(None))
    return any(map(attrgetter("requires_grad"), parameters)) or any(have_gradients)


def is_sharded(tensor: object) -> bool:
    """Whether it is a DTensor, whose module is slow to import."""
    return hasattr(tensor, "_local_tensor")


def local(tensor: Any) -> Tensor:
    """The part of a tensor that this process holds."""
    part: Tensor = getattr(tensor, "_local_tensor", tensor)
    return part


def sharded_like(parameter: Any, part: Tensor) -> Tensor:
    """The inverse of `local`, for a tensor of the parameter's shape."""
    if not is_sharded(parameter):
        return part
    from torch.distributed.tensor import DTensor

    placing = parameter.device_mesh, parameter.placements
    return DTensor.from_local(part, *placing, shape=parameter.shape, stride=parameter.stride())


def is_placed_like(parameter: Any, tensor: Any) -> bool:
    """Whether the local parts of the two hold the same elements."""
    placing = attrgetter("device_mesh", "placements")
    if is_sharded(parameter) and is_sharded(tensor):
        return bool(placing(parameter) == placing(tensor))
    return is_sharded(parameter) == is_sharded(tensor)


def layouts(tensors: list[Tensor]) -> list[Any]:
    """All that gives meaning to each tensor's address. Every loop runs in C."""
    kinds, strides = map(_kind_of, tensors), map(Tensor.stride, tensors)
    return list(zip(kinds, strides, map(Tensor.is_neg, tensors), strict=True))


def guard(tensors: list[Tensor]) -> Callable[..., bool]:
    """Tells whether its arguments are like these in all but address and values.

    It is torch.compile's own check, and takes a seventh of the time of comparing `layouts`.
    """
    return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def addresses(tensors: list[Tensor]) -> list[int]:
    return list(map(Tensor.data_ptr, tensors))


def view_of(tensor: Tensor, role: str, name: str) -> Array:
    """The tensor's local memory as an array, which keeps it alive."""
    tensor = local(tensor)
    if fault := _fault(tensor):
        raise InvalidArgument(f"{role} {name!r} {fault}")
    return np.from_dlpack(tensor.detach())  # numpy() would forbid resizing it for good


def align(parameter: Tensor, copies: dict[object, Tensor]) -> None:
    """Moves a parameter that starts at an odd address, as those do that transformers maps from an
    older safetensors file. Two in the same place get the same copy, so as to be refused as ever."""
    part = local(parameter)
    place = part.data_ptr(), part.shape, part.stride()
    part.data = copies.setdefault(place, part.detach().clone())


def span(tensor: Tensor) -> int:
    """The bytes from its first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in axes)) * tensor.itemsize


def _fault(tensor: Tensor) -> str | None:
    if torch.nn.parameter.is_lazy(tensor):
        return "is not initialised yet; run a forward pass before making the optimizer"
    if not tensor.is_cpu:
        return f"is on the device {tensor.device}; firmstep runs on the CPU only"
    if tensor.layout != torch.strided or tensor.is_nested:
        return f"is {'nested' if tensor.is_nested else tensor.layout}; it must be dense"
    if tensor.dtype != torch.float32:
        return f"is {tensor.dtype}; convert it to torch.float32, or freeze the parameter"
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return f"is a {type(tensor).__name__}, whose memory may not hold its values"
    if tensor.is_neg():
        return "is a negated view; use resolve_neg()"
    end = 4 * tensor.storage_offset() + span(tensor)
    if end > tensor.untyped_storage().nbytes() and tensor.numel():
        return "has had its storage freed or shrunk"
    return None
