"""Finds the parameters that training would change, and refuses those that it cannot."""

import torch
from torch import Tensor, nn

from .._base.errors import InvalidArgument
from .layers import blaming_a_layer


def trained_parameters(model: nn.Module, outputs: list[Tensor]) -> dict[str, Tensor]:
    """The parameters that the loss depends on, given the outputs of an eager pass, loss first."""
    trainable = {name: value for name, value in model.named_parameters() if value.requires_grad}
    for name, value in trainable.items():
        if value.dtype != torch.float32 or not value.is_cpu:
            raise InvalidArgument(
                f"'{name}' is {value.dtype} on {value.device}: only float32 on the CPU is trainable"
            )
    if not outputs or outputs[0].numel() != 1 or not outputs[0].is_floating_point():
        found = f"{outputs[0].dtype} of shape {tuple(outputs[0].shape)}" if outputs else "nothing"
        raise InvalidArgument(f"the model's first output must be its loss, one number, not {found}")
    if not (trainable and outputs[0].requires_grad):
        raise InvalidArgument("the loss depends on no parameter that requires a gradient")
    with blaming_a_layer(model):
        gradients = torch.autograd.grad(outputs[0], list(trainable.values()), allow_unused=True)
    used = {name: g for name, g in zip(trainable, gradients, strict=True) if g is not None}
    for name, gradient in used.items():
        if gradient.is_sparse:
            raise InvalidArgument(f"'{name}' has a sparse gradient: use sparse=False")
        if not (outputs[0].isfinite() and gradient.isfinite().all()):
            raise InvalidArgument(f"the example inputs give '{name}' no finite loss and gradient")
    return {name: trainable[name].detach().contiguous() for name in used}
