"""Every private name of torch's that the adapter uses. Check this file against each new torch."""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, cast

import torch
from torch import Tensor
from torch._C._autograd import _profiler_enabled
from torch._C._dynamo import guards
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

EXTENSION_PATH = torch._C.__file__
is_profiling = _profiler_enabled
#: A number that changes with every edit of a dict.
dict_version = guards.dict_version


def hooks_of(register: Callable[..., Any]) -> dict[int, Any]:
    """The live dict in which this function keeps its hooks."""
    with register(lambda *_: None) as handle:
        return cast(dict[int, Any], handle.hooks_dict_ref())


_GLOBAL_PRE_HOOKS = hooks_of(register_optimizer_step_pre_hook)
_GLOBAL_POST_HOOKS = hooks_of(register_optimizer_step_post_hook)


def has_step_hooks(optimizer: torch.optim.Optimizer) -> bool:
    own = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks
    return bool(own or _GLOBAL_PRE_HOOKS or _GLOBAL_POST_HOOKS)


def has_post_accumulate_hooks(leaf: Tensor) -> bool:
    return bool(leaf._post_accumulate_grad_hooks)


def as_plain_tensors(function: Callable[[], Any]) -> Any:
    """Calls the function with no subclass's `__torch_function__` in force."""
    return torch.nn.Parameter.__torch_function__(function, (), (), {})  # type: ignore[no-untyped-call]


def tell_schedulers_of_step(optimizer: Any) -> None:
    """They warn if they step before the optimizer has."""
    optimizer._opt_called = True


def guard(tensors: list[Tensor]) -> Callable[..., bool]:
    """Tells whether its arguments are like these in all but address and values.

    It is torch.compile's own check, and takes a seventh of the time of comparing in Python.
    """
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def is_sharded(tensor: object) -> bool:
    """Whether it is a DTensor, whose module is slow to import."""
    return hasattr(tensor, "_local_tensor")


def local(tensor: Any) -> Tensor:
    """The part of a tensor that this process holds."""
    part: Tensor = getattr(tensor, "_local_tensor", tensor)
    return part


def sharded_like(parameter: Tensor, part: Tensor) -> Tensor:
    """The inverse of `local`, for a tensor of the parameter's shape.

    `DTensor.from_local` would copy the part to the mesh's GPU, if FSDP2 only offloads to the CPU.
    """
    if not is_sharded(parameter):
        return part
    whole: Any = torch.empty_like(parameter, dtype=part.dtype)
    whole._local_tensor = part
    return cast(Tensor, whole)


def write_count(tensor: Tensor) -> int:
    return tensor._version


def storage_users(tensor: Tensor) -> int:
    """How many tensors hold this one's memory, itself included."""
    storage = tensor.untyped_storage()  # which counts as one more
    return torch._C._storage_Use_Count(storage._cdata) - 1


def saved_by(node: Any) -> Iterator[Any]:
    """The `SavedTensor`s of an autograd node, without running the hooks that unpack them."""
    for name in _saved_names(type(node)):  # type: ignore[arg-type]
        found = getattr(node, name)
        yield from filter(None, found if isinstance(found, tuple) else (found,))


@lru_cache(1024)
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]
