"""What a model stores: the tensors that training changes, and those that are constants."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..._base.errors import InvalidArgument
from ..._base.patterns import matching
from ..._base.tensors import Array
from ..graph import Constant, Node, State
from ..layers.indexing import INTEGER_LIMIT
from ..primitives.movement import broadcast


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


class Weights:
    """A model's parameters and buffers, each under its first name. All traces share it."""

    def __init__(self, model: nn.Module, train: Sequence[str], freeze: Sequence[str]) -> None:
        self.parameters = dict(model.named_parameters())
        self.buffers = dict(model.named_buffers())
        self.tensors: dict[str, Tensor] = self.parameters | self.buffers
        self._by_storage: dict[int, list[str]] = {}
        for name, tensor in self.tensors.items():
            if nn.parameter.is_lazy(tensor):
                raise InvalidArgument(f"'{name}' has no shape yet; run the model on a batch first")
            if not tensor.is_cpu:
                raise InvalidArgument(f"'{name}' is on {tensor.device}; call model.cpu() first")
            if tensor.layout != torch.strided:
                raise InvalidArgument(f"'{name}' is sparse; keep it as .to_dense() gives it")
            self._by_storage.setdefault(tensor.untyped_storage().data_ptr(), []).append(name)
        chosen = _trained(model, train, freeze)
        self.trained = {name for name, value in self.parameters.items() if id(value) in chosen}
        self.updated: set[str] = set()  # the buffers that a training pass has been seen to write
        self._constants: dict[Any, Constant] = {}
        self._ordered = [*dict.fromkeys([*model.state_dict(), *self.tensors])]

    @property
    def changing(self) -> list[str]:
        """The names of all that training changes, in the model's order."""
        return [name for name in self._ordered if name in self.trained or name in self.updated]

    def is_counter(self, name: str) -> bool:
        tensor = self.tensors[name]
        return name in self.updated and tensor.dtype == torch.int64 and tensor.numel() == 1

    def state(self, name: str) -> Node:
        tensor = self.tensors[name]
        if tensor.dtype != torch.float32 and not self.is_counter(name):
            raise InvalidArgument(
                f"'{name}' is {dtype_name(tensor.dtype)}, and training can change only float32 "
                "tensors and int64 counters; convert it, as with model.float()"
            )
        values = _as_array(tensor.contiguous())
        return Node(State(name, name in self.trained, values), (), values.shape)

    def frozen(self, name: str) -> Node:
        """A stored tensor that nothing changes. If it can, it shares torch's memory."""
        if name not in self._constants:
            self._constants[name] = Constant(_as_float32(self.tensors[name]))
        return Node(self._constants[name], (), tuple(self.tensors[name].shape))

    def constant(self, tensor: Tensor) -> Node:
        """A copy of what torch has computed. An axis along which nothing varies is stored once."""
        shape = tuple(tensor.shape)
        for axis, size in enumerate(shape):
            if size > 1 and tensor.equal(tensor.narrow(axis, 0, 1).expand_as(tensor)):
                tensor = tensor.narrow(axis, 0, 1)
        stored, data = tuple(tensor.shape), _as_float32(tensor).tobytes()
        values = np.frombuffer(data, np.float32).reshape(stored)
        node = Node(self._constants.setdefault((stored, data), Constant(values)), (), stored)
        return node if stored == shape else broadcast(node, shape)

    def refuse_stale(self, tensor: Tensor, name: str | None) -> None:
        """Refuses a tensor that was made from a weight before the pass, and would not follow it."""
        what = f"'{name}'" if name else f"a tensor of shape {tuple(tensor.shape)}"
        if tensor.grad_fn is not None and name is None:
            raise InvalidArgument(
                f"{what} was made from a parameter outside forward; make it inside"
            )
        own = self.tensors[name] if name else tensor
        for other in self._by_storage.get(own.untyped_storage().data_ptr(), ()):
            changes = other in self.trained or other in self.updated
            if changes and other != name and _overlap(own, self.tensors[other]):
                raise InvalidArgument(
                    f"{what} is a view of '{other}' that was made outside forward; make it inside"
                )


def _trained(model: nn.Module, train: Sequence[str], freeze: Sequence[str]) -> set[int]:
    """The ids of the chosen parameters. A tied one may be matched by any of its names."""
    named = model.named_parameters(remove_duplicate=False)
    floats = {name: value for name, value in named if value.is_floating_point() and value.numel()}
    if not floats:
        raise InvalidArgument("the model has no floating-point parameters to train")
    wanted = matching([*floats], train) or {n for n, value in floats.items() if value.requires_grad}
    frozen = matching([*floats], freeze)
    chosen = {id(floats[name]) for name in wanted} - {id(floats[name]) for name in frozen}
    if not chosen:
        raise InvalidArgument("every parameter is frozen; choose some with train=")
    return chosen


def _as_array(tensor: Tensor) -> Array:
    """Unlike `.numpy()`, this leaves torch free to resize the tensor."""
    return np.from_dlpack(tensor.detach())


def _as_float32(tensor: Tensor) -> Array:
    if tensor.is_complex():
        raise InvalidArgument("it uses complex numbers; keep real and imaginary parts apart")
    if not tensor.is_floating_point() and (tensor.double().abs() > INTEGER_LIMIT).any():
        raise InvalidArgument("it uses whole numbers beyond 2^24, which float32 cannot hold")
    return _as_array(tensor.float().contiguous())


def _overlap(a: Tensor, b: Tensor) -> bool:
    return bool(np.shares_memory(_as_array(a), _as_array(b)))
