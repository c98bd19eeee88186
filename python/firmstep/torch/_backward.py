"""Stepping during backward, so that the gradients never all exist at once."""

import math
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor
from torch._C._autograd import _saved_tensors_hooks_disable

from .._base.errors import InvalidArgument, InvalidState
from .._optimizer.optimizer import StepInfo
from ._binding import Binding
from ._graph import Node, Readers, feeders_of, feeders_of_tied_weights, is_sealed
from ._ranks import Ranks
from ._settings import ParamGroup
from ._state import State


class PerTensorBackward:
    """One backward pass. It travels through `step` in the place of a closure."""

    def __init__(self, loss: Tensor, wait_for_recomputation: bool) -> None:
        self._loss = loss
        self._wait_for_recomputation = wait_for_recomputation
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
        binding.propose(groups, state)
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
        feeders = feeders_of(self._loss)
        readers = Readers(feeders, parameters, self._wait_for_recomputation)
        held: set[int] = set()  # their gradients are complete, but they may yet be read

        def step_or_hold(index: int, _: object = None) -> None:
            if readers.may_read(index):
                held.add(index)
            else:
                held.discard(index)
                self._step_one(binding, index)

        def after(node: Node, *_: object) -> None:
            if readers.strike_off(node):
                for index in sorted(held):
                    step_or_hold(index)

        with ExitStack() as stack:
            keep = stack.enter_context
            for index, parameter in enumerate(parameters):
                if parameter.requires_grad and parameter.is_leaf:
                    keep(parameter.register_post_accumulate_grad_hook(partial(step_or_hold, index)))
            for node in readers.nodes:
                keep(node.register_hook(partial(after, node)))
                if is_sealed(node) and self._wait_for_recomputation:
                    keep(node.register_prehook(self._forbid_late_recomputation))
            for node in feeders_of_tied_weights(feeders):
                keep(node.register_hook(_without_view_history))
            self._loss.backward()  # type: ignore[no-untyped-call]
        for index in range(len(parameters)):  # gradients left by earlier passes
            self._step_one(binding, index)

    def _forbid_late_recomputation(self, _: object) -> None:
        """A checkpoint of sealed nodes alone shows only as it starts. This lasts for one node."""
        if self._steps:
            _saved_tensors_hooks_disable(
                "backward_and_step_per_tensor met a checkpoint that it could not foresee, after "
                "weights were updated; replace the in-place operations in it, or if it reads no "
                "weight but those it gives a gradient, pass wait_for_recomputation=False",
                fail_if_non_empty=False,
            )

    def _step_one(self, binding: Binding, index: int) -> None:
        parameter = binding.members[index].parameter
        if (gradient := parameter.grad) is None:
            return
        parameter.grad = None
        if index in self._steps:
            raise InvalidState(
                f"parameter {binding.members[index].name!r} got a second gradient after it was "
                "updated; if you use activation checkpointing, pass use_reentrant=False"
            )
        table = binding.describe([index], [gradient])
        self._steps[index] = binding.step(table)
        if self._steps[index].applied:
            binding.mark_written([index])


def _without_view_history(gradients: tuple[Tensor | None, ...], _: object) -> tuple[Any, ...]:
    """Autograd adds in place only to a tensor that is alone with its memory, which a view is not.
    An output layer's gradient is a view, so a tied embedding's would exist three times over."""
    return tuple(None if gradient is None else gradient.data for gradient in gradients)
