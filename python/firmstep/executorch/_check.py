"""Compare an exported program with the eager model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._tracing.capture import evaluating
from .._tracing.checkpoints import tracing_through_checkpoints
from ._module import Module
from ._trace import Tensors, run

# A wrong kernel is off by its whole value. Rounding is off by far less, except where it tips a
# ReLU or a maximum, or in a gradient that cancels to nothing beside the others.
_TOLERANCE = 1e-2
_NOISE_FLOOR = 1e-5


def _differing(actual: Mapping[str, Any], expected: Tensors) -> list[str]:
    sizes = {name: float(value.detach().double().norm()) for name, value in expected.items()}
    floor = _NOISE_FLOOR * max(sizes.values(), default=0) + np.finfo(np.float32).tiny
    errors = {
        name: float((torch.tensor(actual[name]) - value.detach().double()).norm())
        for name, value in expected.items()
    }
    return [f"'{name}'" for name in errors if not errors[name] <= _TOLERANCE * sizes[name] + floor]


def _compare(module: Module, model: nn.Module, batch: Sequence[Tensor]) -> str:
    def eager(tensors: Tensors, inputs: Sequence[Tensor]) -> Any:
        with tracing_through_checkpoints():  # they would recompute with the model's own weights
            return torch.func.functional_call(model, tensors, tuple(inputs))

    parameters = {
        name: torch.tensor(v, requires_grad=True) for name, v in module.parameters.items()
    }
    tensors = parameters | {name: torch.tensor(value) for name, value in module.buffers.items()}
    with evaluating(model):
        scratch = {name: value.clone() for name, value in tensors.items()}
        evaluated = run(eager, scratch, batch)[0]
    loss = run(eager, tensors, batch)[0]
    gradients = torch.autograd.grad(loss, list(parameters.values()))

    actual_evaluated = module.evaluate(*batch)
    actual_loss, actual_gradients = module.forward_backward(*batch)
    differences = {
        "the gradients of": _differing(
            actual_gradients, dict(zip(parameters, gradients, strict=True))
        ),
        "the buffers": [
            name
            for key in module.buffers
            for name in _differing(module.buffers, {key: tensors[key]})
        ],
        "the loss in": _differing(
            {"training": actual_loss, "evaluation": actual_evaluated},
            {"training": loss, "evaluation": evaluated},
        ),
    }
    found = [f"{what} {', '.join(names)}" for what, names in differences.items() if names]
    return f"ExecuTorch differs from eager PyTorch in {'; '.join(found)}" if found else ""


def check(module: Module, model: nn.Module, batch: Sequence[Tensor]) -> str:
    """How they differ, as exported or after the weights have moved; empty if they agree.

    The second run exposes stale copies, memory that a kernel fails to clear, and gradients that
    a zero-initialized weight hides in the first.
    """
    if difference := _compare(module, model, batch):
        return difference
    random = np.random.default_rng(0)
    for value in module.parameters.values():
        value += np.where(value == 0, 0.02, 0.1 * value) * random.uniform(-1, 1, value.shape)
    return _compare(module, model, batch)
