"""Compare an exported program with the eager model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._tracing.capture import evaluating
from ._module import Module
from ._trace import Tensors, eager, run

# A wrong kernel is off by its whole value. Rounding is off by far less, except where it tips a
# ReLU or a maximum, or in a gradient that cancels to nothing beside the others.
_TOLERANCE = 1e-2
_NOISE_FLOOR = 1e-5
_RETRIES = 4
_A_FEW_ROUNDINGS = 1e-6

_GRADIENTS, _BUFFERS, _LOSSES = "the gradients of", "the buffers", "the loss in"
# A key is one of those three kinds, and the name of a tensor or a mode.
_Results = dict[tuple[str, str], Tensor]


def check(module: Module, model: nn.Module, batch: Sequence[Tensor]) -> str:
    """How they differ, as exported or after the weights have moved; empty if they agree.

    The second run exposes stale copies, memory that a kernel fails to clear, and gradients that
    a zero-initialized weight or a blank example hides in the first.
    """
    random = np.random.default_rng(0)
    wrong = _lasting_differences(module, model, batch, random)
    if not wrong:
        for value in module.parameters.values():
            value += np.where(value == 0, 0.02, 0.1 * value) * random.uniform(-1, 1, value.shape)
        wrong = _lasting_differences(module, model, [_varied(x, random) for x in batch], random)
    names = {kind: [f"'{name}'" for key, name in wrong if key == kind] for kind, _ in wrong}
    found = "; ".join(f"{kind} {', '.join(names[kind])}" for kind in names)
    return found and f"ExecuTorch differs from eager PyTorch in {found}"


def _varied(x: Tensor, random: np.random.Generator) -> Tensor:
    """In place of an input of zeros, values that suit even a probability or a log."""
    if x.is_floating_point() and not x.any():
        return torch.tensor(random.uniform(0.1, 0.9, x.shape), dtype=x.dtype)
    return x


def _lasting_differences(
    module: Module, model: nn.Module, batch: Sequence[Tensor], random: np.random.Generator
) -> list[tuple[str, str]]:
    """The results that differ by more than rounding explains.

    In a deep net, one ReLU that rounding tips moves eager's own gradients by several percent.
    That is chance, so it differs with slightly different weights, whereas a fault stays.
    """
    expected = _eager_results(model, _weights(module), batch)
    wrong = _differing(_program_results(module, batch), expected, nudged=expected)
    for _ in range(_RETRIES):
        if not wrong:
            break
        for value in module.parameters.values():
            value *= 1 + 1e-3 * random.uniform(-1, 1, value.shape)
        weights = _weights(module)
        for name in module.parameters:
            nudge = _A_FEW_ROUNDINGS * random.uniform(-1, 1, weights[name].shape)
            weights[name].detach().mul_(torch.as_tensor(1 + nudge))
        nudged = _eager_results(model, weights, batch)
        expected = _eager_results(model, _weights(module), batch)
        again = _differing(_program_results(module, batch), expected, nudged)
        wrong = [key for key in wrong if key in again]
    return wrong


def _differing(actual: _Results, expected: _Results, nudged: _Results) -> list[tuple[str, str]]:
    """`nudged` is eager's with barely different weights, and shows how far it can be trusted."""
    sizes = {key: float(value.norm()) for key, value in expected.items()}
    largest = {kind: max(sizes[key] for key in sizes if key[0] == kind) for kind, _ in sizes}
    wrong = []
    for key, value in expected.items():
        floor = 0 if key[0] == _BUFFERS else _NOISE_FLOOR * largest[key[0]]
        allowed = _TOLERANCE * sizes[key] + floor + float((nudged[key] - value).norm())
        if not float((actual[key] - value).norm()) <= allowed + np.finfo(np.float32).tiny:
            wrong.append(key)
    return wrong


def _weights(module: Module) -> Tensors:
    parameters = {name: torch.tensor(v).requires_grad_() for name, v in module.parameters.items()}
    return parameters | {name: torch.tensor(value) for name, value in module.buffers.items()}


def _eager_results(model: nn.Module, weights: Tensors, batch: Sequence[Tensor]) -> _Results:
    parameters = {name: value for name, value in weights.items() if value.requires_grad}
    buffers = [name for name in weights if name not in parameters]
    with evaluating(model):
        evaluated = run(eager(model), {name: v.clone() for name, v in weights.items()}, batch)[0]
    loss = run(eager(model), weights, batch)[0]
    gradients = torch.autograd.grad(loss, list(parameters.values()))
    return _results(
        dict(zip(parameters, gradients, strict=True)),
        {name: weights[name] for name in buffers},
        {"training": loss, "evaluation": evaluated},
    )


def _program_results(module: Module, batch: Sequence[Tensor]) -> _Results:
    evaluated = module.evaluate(*batch)
    loss, gradients = module.forward_backward(*batch)
    return _results(gradients, module.buffers, {"training": loss, "evaluation": evaluated})


def _results(*kinds: Mapping[str, Any]) -> _Results:
    return {
        (kind, name): torch.as_tensor(value).detach().to(torch.float64, copy=True)
        for kind, values in zip((_GRADIENTS, _BUFFERS, _LOSSES), kinds, strict=True)
        for name, value in values.items()
    }
