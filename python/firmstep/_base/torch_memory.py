"""What it takes to use a torch tensor's memory safely. Nothing here imports torch.

A NumPy view is not enough. torch can move a tensor and free the memory under the view, as
`share_memory()` does. Some tensors' memory does not hold their values. And autograd must be told of
every write, or a graph that was built before it gives a wrong gradient.
"""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from .errors import InvalidArgument


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def torch_owner(value: object) -> Any:
    """The torch tensor that `value` is, or that it views through `numpy()`. Otherwise None."""
    while isinstance(value, (np.ndarray, memoryview)):
        value = value.obj if isinstance(value, memoryview) else value.base
    return value if value is not None and is_torch(value) else None


def resolved(tensor: Any) -> Any:
    """The tensor, or a copy if torch has put off writing its values."""
    return tensor.detach().clone() if _is_lazy(tensor) else tensor


def _is_lazy(tensor: Any) -> bool:
    return bool(tensor.is_neg() or tensor._is_zerotensor())


def check_memory(tensor: Any) -> None:
    """Raises BufferError unless the tensor's values are in its own storage."""
    torch = sys.modules["torch"]
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise BufferError("its memory may not hold its values; pass a plain tensor")
    if _is_lazy(tensor):
        raise BufferError("torch negates or zeroes it lazily; pass a clone()")
    if tensor.layout != torch.strided or not (span := tensor.numel()):
        return
    if not tensor.is_contiguous():
        axes = zip(tensor.shape, tensor.stride(), strict=True)
        span = 1 + sum((size - 1) * stride for size, stride in axes)
    offset, itemsize = tensor.storage_offset(), tensor.element_size()
    if (offset + span) * itemsize > tensor.untyped_storage().nbytes():
        raise BufferError("its storage has been freed or shrunk")
    if tensor.is_cpu and tensor.data_ptr() == offset * itemsize:
        raise BufferError("it has no memory, as inside a function transform")


def is_left_behind(array: Any) -> bool:
    """Whether it came from `numpy()`, and torch has since moved the tensor and freed its memory."""
    if (owner := torch_owner(array)) is None or not array.size:
        return False
    storage, (low, high) = owner.untyped_storage(), byte_bounds(array)
    return not storage.data_ptr() <= low < high <= storage.data_ptr() + storage.nbytes()


def mark_written(values: Iterable[object]) -> None:
    """Tells autograd of an in-place write to those that are torch's."""
    if owners := [owner for owner in map(torch_owner, values) if owner is not None]:
        sys.modules["torch"].autograd.graph.increment_version(owners)


class Watch:
    """Notices when the view of a torch tensor must be taken again."""

    def __init__(self, given: object) -> None:
        #: A tensor, or an array from its `numpy()`.
        self.given = given
        self._owner = torch_owner(given)
        self._place: object = self._locate()

    def has_moved(self) -> bool:
        return self._locate() != self._place

    def forget(self) -> None:
        """From now on it counts as moved, even if it returns to its old place."""
        self._place = None

    def _locate(self) -> tuple[object, ...]:
        tensor = self._owner
        try:
            room = tensor.untyped_storage().nbytes()
            layout = tensor.dtype, tensor.shape, tensor.stride(), tensor.is_neg()
            return tensor.data_ptr(), room, layout
        except RuntimeError:  # it was swapped for a tensor with no memory of its own
            return ()


def watch_all(named: Iterable[tuple[str, object]]) -> dict[str, Watch]:
    """A watch on each of those that are torch's."""
    if "torch" not in sys.modules:
        return {}
    return {name: Watch(value) for name, value in named if torch_owner(value) is not None}


def copy_into_model(weights: Mapping[str, Any], model: Any) -> None:
    """Sets a torch module's parameters and buffers of these names: all of them, or none."""
    if not hasattr(model, "named_parameters"):
        raise InvalidArgument(f"model must be a torch.nn.Module, not a {type(model).__name__}")
    targets = {
        **dict(model.named_parameters(remove_duplicate=False)),
        **dict(model.named_buffers(remove_duplicate=False)),
    }
    for name, value in weights.items():
        if name not in targets or targets[name].shape != value.shape:
            raise InvalidArgument(f"the model has no '{name}' of shape {value.shape}")
    for name, value in weights.items():
        targets[name].detach().copy_(sys.modules["torch"].from_numpy(value))
