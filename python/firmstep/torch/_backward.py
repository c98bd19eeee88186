"""Stepping during backward, so that the gradients never all exist at once."""

import math
from contextlib import ExitStack
from functools import partial
from itertools import chain
from typing import Any

from torch import Tensor

from .._errors import InvalidArgument, InvalidState
from .._optimizer import StepInfo
from ._binding import Binding
from ._ranks import Ranks
from ._settings import ParamGroup
from ._state import State


class PerTensorBackward:
    """One backward pass. It travels through `step` in the place of a closure."""

    def __init__(self, loss: Tensor) -> None:
        self._loss = loss
        self._steps: dict[int, StepInfo] = {}

    def __call__(self) -> Tensor:
        return self._loss

    def run(
        self, binding: Binding, groups: list[ParamGroup], state: State, ranks: Ranks
    ) -> StepInfo:
        if binding.core.max_grad_norm is not None:
            raise InvalidArgument(
                "max_grad_norm needs every gradient before the first update, "
                "so it cannot be used with backward_and_step_per_tensor"
            )
        if ranks.groups:
            raise InvalidState(
                "backward_and_step_per_tensor would update tensors before the ranks have combined "
                "their gradients; use loss.backward() and step()"
            )
        binding.follow(groups, state)
        try:
            self._backward(binding)
            binding.count_step([i for i, step in self._steps.items() if step.applied], state)
        except BaseException:
            binding.recover(list(self._steps), state)
            raise
        steps = self._steps.values()
        return StepInfo(math.hypot(*(s.grad_norm for s in steps)), all(s.applied for s in steps))

    def _backward(self, binding: Binding) -> None:
        parameters: list[Any] = [member.parameter for member in binding.members]
        with ExitStack() as hooks:
            for index, parameter in enumerate(parameters):
                if parameter.requires_grad and parameter.is_leaf:
                    hook = partial(self._step_one, binding, index)
                    hooks.enter_context(parameter.register_post_accumulate_grad_hook(hook))
            for node in _feeders_of_tied_weights(self._loss):
                hooks.enter_context(node.register_hook(_without_view_history))
            self._loss.backward()  # type: ignore[no-untyped-call]
        for index, parameter in enumerate(parameters):  # gradients left by earlier passes
            self._step_one(binding, index, parameter)

    def _step_one(self, binding: Binding, index: int, parameter: Tensor) -> None:
        if (gradient := parameter.grad) is None:
            return
        parameter.grad = None
        if index in self._steps:
            raise InvalidState(
                f"parameter {binding.members[index].name!r} got a second gradient after it was "
                "updated; if you use activation checkpointing, pass use_reentrant=False"
            )
        table = binding.describe([index], [gradient])
        self._steps[index] = binding.core.step(table)  # type: ignore[arg-type]
        if self._steps[index].applied:
            binding.mark_written([index])


def _feeders_of_tied_weights(loss: Tensor) -> list[Any]:
    """The nodes of the graph that each give a leaf one of its several gradients."""
    feeders: dict[Any, list[Any]] = {}
    pending = [loss.grad_fn]
    while pending:
        node = pending.pop()
        for child, _ in node.next_functions if node else ():
            if child not in feeders:
                pending.append(child)
            feeders.setdefault(child, []).append(node)
    tied = [some for leaf, some in feeders.items() if len(some) > 1 and hasattr(leaf, "variable")]
    return list(chain.from_iterable(tied))


def _without_view_history(gradients: tuple[Tensor | None, ...], _: object) -> tuple[Any, ...]:
    """Autograd adds in place only to a tensor that is alone with its memory, which a view is not.
    An output layer's gradient is a view, so a tied embedding's would exist three times over."""
    return tuple(None if gradient is None else gradient.data for gradient in gradients)
