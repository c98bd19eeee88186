"""Refuses hooks, custom backwards and hidden state.

A traced graph holds only the operators of one forward pass, so it would lose these without a word.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NoReturn
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.autograd.function import Function, _SingleLevelFunction
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks
from torch.utils._pytree import tree_leaves
from torch.utils.hooks import RemovableHandle

from .._base.errors import InvalidArgument
from .checkpoints import tracing_through_checkpoints
from .layers import blaming_a_layer, describe, refusal
from .state import run_refusing_hidden_state

_REMOVE_IT = (
    "which a traced graph would drop; remove it, or get its effect in forward: "
    "x * k + (x * (1 - k)).detach() has the value of x and k times its gradient"
)


def guarded_forward(model: nn.Module, batch: Sequence[Tensor]) -> Any:
    """The outputs of an eager pass, or InvalidArgument if a graph would lose part of the model.

    It sees only what a gradient would pass through, so set `requires_grad` on the parameters to be
    trained first. The buffers, the batch and torch's random generator are left as they were.
    """

    def forward() -> Any:
        with guarding(model, allow_torchs_functions=True), torch.random.fork_rng(devices=[]):
            buffers = {name: value.clone() for name, value in model.named_buffers()}
            return torch.func.functional_call(model, buffers, tuple(x.clone() for x in batch))

    return run_refusing_hidden_state(model, forward)


@contextmanager
def guarding(model: nn.Module, *, allow_torchs_functions: bool) -> Iterator[None]:
    """For running the model. Any failure in the block becomes a refusal that names a layer."""
    _refuse_registered_hooks(model)
    # torch.compile would hide what a layer does. Where nobody has used it, its import is slow.
    may_be_compiled = "torch._dynamo" in sys.modules
    with (
        blaming_a_layer(model),
        torch.enable_grad(),
        torch.compiler.set_stance("force_eager") if may_be_compiled else nullcontext(),
        tracing_through_checkpoints(),
        _refusing_new_hooks(),
        _refusing_custom_functions(allow_torchs_functions),
    ):
        yield
    _refuse_registered_hooks(model)  # forward may have added one to a layer


def _refuse_registered_hooks(model: nn.Module) -> None:
    for owner, hook in _registered_hooks(model):
        raise InvalidArgument(refusal(owner, f"it has {hook}, {_REMOVE_IT}"))


def _registered_hooks(model: nn.Module) -> Iterator[tuple[str, str]]:
    """Each hook on the backward pass, as its owner and its kind."""
    every_module = nn.modules.module
    if every_module._global_backward_hooks or every_module._global_backward_pre_hooks:
        yield "the model", "a global backward hook"
    for path, layer in model.named_modules():
        if layer._backward_hooks or layer._backward_pre_hooks:
            yield describe(path, type(layer).__name__), "a backward hook"
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad or nn.parameter.is_lazy(parameter):
            continue
        if parameter._backward_hooks:
            yield f"parameter '{name}'", "a gradient hook"
        if parameter._post_accumulate_grad_hooks:
            yield f"parameter '{name}'", "a post-accumulate gradient hook"
        node = get_gradient_edge(parameter).node
        if _holds_hooks(node.register_prehook) or _holds_hooks(node.register_hook):
            yield f"parameter '{name}'", "a hook on its AccumulateGrad node"


def _holds_hooks(register: Callable[[Any], RemovableHandle]) -> bool:
    """An autograd node hides its hooks, but the handle of a new one refers to all of them."""
    with register(lambda *_: None) as handle:
        return len(handle.hooks_dict_ref() or ()) > 1


def _is_torchs(definition: Any) -> bool:
    return str(getattr(definition, "__module__", "")).startswith("torch.")


@contextmanager
def _refusing_new_hooks() -> Iterator[None]:
    """Raises inside the layer that registers a hook, so that the traceback leads to that layer."""
    start_packing = saved_tensors_hooks.__enter__

    def register(*_: Any) -> NoReturn:
        raise InvalidArgument(f"it registers a gradient hook, {_REMOVE_IT}")

    def enter(hooks: saved_tensors_hooks) -> None:
        if not _is_torchs(hooks.unpack_hook):  # torch's own only move a tensor
            raise InvalidArgument("a traced graph would drop its saved_tensors_hooks; remove them")
        start_packing(hooks)

    with (
        patch.object(Tensor, "register_hook", register),
        patch.object(Tensor, "register_post_accumulate_grad_hook", register),
        patch.object(Function, "_register_hook", register),  # for the hooks of every autograd node
        patch.object(saved_tensors_hooks, "__enter__", enter),
    ):
        yield


@contextmanager
def _refusing_custom_functions(allow_torchs: bool) -> Iterator[None]:
    """Watches the base class that `Function.apply` calls, as models often keep `apply` by name."""

    def apply(function: Any, *args: Any, **kwargs: Any) -> Any:
        inputs = [value for value in tree_leaves((args, kwargs)) if isinstance(value, Tensor)]
        has_gradient = torch.is_grad_enabled() and any(value.requires_grad for value in inputs)
        if has_gradient and not (allow_torchs and _is_torchs(function)):
            raise InvalidArgument(
                f"a traced graph would drop the backward of the autograd.Function "
                f"{function.__name__}; use plain operators: "
                "g(x) + (f(x) - g(x)).detach() has the value of f and the gradient of g"
            )
        return super(_SingleLevelFunction, function).apply(*args, **kwargs)

    with patch.object(_SingleLevelFunction, "apply", classmethod(apply)):
        yield
