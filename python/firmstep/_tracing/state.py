"""Refuses a model that carries something from step to step outside its buffers.

A traced graph would repeat the first step's value for ever.
"""

import random
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from .._base.errors import InvalidArgument
from .layers import describe, refusal

_Attributes = dict[tuple[str, str], Any]  # by layer and name


def run_refusing_hidden_state(model: nn.Module, forward: Callable[[], Any]) -> Any:
    """The result of `forward`, which must run the model in the same way each time."""
    parameters = {name: p for name, p in model.named_parameters() if not nn.parameter.is_lazy(p)}
    versions = {name: parameter._version for name, parameter in parameters.items()}
    generators, before = other_generators(), _attributes(model)
    outputs = forward()
    for name, parameter in parameters.items():
        if parameter._version != versions[name]:
            _refuse(f"parameter '{name}'", "forward writes to it; do that between steps instead")
    if other_generators() != generators:
        _refuse("the model", "it draws from Python's or NumPy's generator; use torch.rand or randn")
    # A cache or a lazy layer stops changing after a call or two. Hidden state never does.
    after = _attributes(model)
    for _ in range(2):
        if _changed(before, after):
            forward()
            before, after = after, _attributes(model)
    for layer, name in _changed(before, after):
        _refuse(layer, f"its attribute '{name}' changes with each call; use register_buffer")
    return outputs


def _refuse(owner: str, cause: str) -> NoReturn:
    raise InvalidArgument(refusal(owner, cause))


def other_generators() -> tuple[Any, ...]:
    """The state of Python's and NumPy's random generators, which no graph can follow."""
    numpy_state: Any = np.random.get_state()
    return random.getstate(), *(np.asarray(part).tobytes() for part in numpy_state)


def _attributes(model: nn.Module) -> _Attributes:
    """Copies of the plain numbers and tensors that the layers hold."""
    return {
        (describe(path, type(layer).__name__), name): _copy(value)
        for path, layer in model.named_modules()
        for name, value in vars(layer).items()
        if isinstance(value, int | float | Tensor)
    }


def _copy(value: float | Tensor) -> Any:
    """In a form that equals itself even if it holds NaN."""
    if not isinstance(value, Tensor):
        return repr(value)
    return value.detach().to_dense().contiguous().view(-1).view(torch.uint8).numpy().tobytes()


def _changed(before: _Attributes, after: _Attributes) -> list[tuple[str, str]]:
    return [key for key, value in after.items() if before.get(key) != value]
