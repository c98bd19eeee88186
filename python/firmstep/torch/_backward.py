"""Stepping during backward, so that the gradients never all exist at once.

The rule: a weight is updated early only if no other tensor has its memory, and the graph has none
of the user's code left to run. Otherwise it waits. Most hooks do not show in the graph, so an
updated weight is also locked until backward ends, and reading it or its `.grad` is an error.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.autograd.graph import get_gradient_edge
from torch.nn import Parameter

from .._base.errors import InvalidState
from ._core import Slot
from ._internals import (
    as_plain_tensors,
    has_post_accumulate_hooks,
    hooks_of,
    saved_by,
    storage_users,
)

Node = Any

_GET_GRAD = Tensor.grad.__get__  # type: ignore[union-attr]


def step_during_backward(
    loss: Tensor,
    slots: list[Slot],
    update: Callable[[int, Tensor], None],
    wait_for_user_code: bool,
) -> None:
    """Calls `update` with each slot's index and gradient, and frees the gradient."""
    children = _graph_of(loss)
    blocking = _unknown_readers(children, slots, wait_for_user_code)
    waiting: set[int] = set()
    cleanup = ExitStack()

    def step(index: int) -> None:
        parameter = slots[index].parameter
        if not isinstance(parameter, _Locked) and (gradient := parameter.grad) is not None:
            parameter.grad = None
            update(index, gradient)
            cleanup.callback(setattr, parameter, "__class__", type(parameter))
            parameter.__class__ = _locked(slots[index].name)

    def after_gradient(index: int, *_: object) -> None:
        if blocking:
            waiting.add(index)
        elif not _has_alias(slots[index].parameter):
            step(index)

    def after_blocking(node: Node, *_: object) -> None:
        blocking.discard(node)
        while waiting and not blocking:
            after_gradient(waiting.pop())

    with cleanup:
        # A node's last hook runs after all of the user's own, which may still change the gradient.
        hooks: list[tuple[Node, Any]] = []
        hooks += [(node, partial(after_gradient, i)) for i, node in _leaves(children, slots)]
        hooks += [(node, partial(after_blocking, node)) for node in blocking]
        hooks += [(node, _without_view_history) for node in _users_of_tied_weights(children)]
        for node, hook in hooks:
            cleanup.enter_context(node.register_hook(hook))
        loss.backward()  # type: ignore[no-untyped-call]
        for index in range(len(slots)):  # those that waited, and gradients from earlier passes
            step(index)


def _leaves(nodes: dict[Node, Any], slots: list[Slot]) -> Iterator[tuple[int, Node]]:
    """The node that stores each gradient. A reentrant checkpoint hides its own."""
    shown = {id(node.variable): node for node in nodes if hasattr(node, "variable")}
    for index, slot in enumerate(slots):
        if slot.parameter.requires_grad and slot.parameter.is_leaf:
            yield index, shown.get(id(slot.parameter)) or get_gradient_edge(slot.parameter).node


def _has_alias(parameter: Tensor) -> bool:
    return storage_users(parameter) > 2  # itself, and the core's array


def _graph_of(loss: Tensor) -> dict[Node, list[Node]]:
    """Every node, with those that it gives a gradient."""
    children: dict[Node, list[Node]] = {}
    pending = [loss.grad_fn] if loss.grad_fn else []
    while pending:
        if (node := pending.pop()) not in children:
            children[node] = [child for child, _ in node.next_functions if child]
            pending += children[node]
    return children


def _unknown_readers(nodes: dict[Node, Any], slots: list[Slot], user_code: bool) -> set[Node]:
    """The nodes that may read any weight, and so make every update wait until they have run.

    With `user_code`, they include custom functions, hooks that follow the storing of a `.grad`, and
    checkpoints or other hooks on saved tensors. They always include those that have saved a
    weight's memory by way of NumPy, which torch does not count as an alias.
    """
    starts = np.array([slot.parameter.data_ptr() for slot in slots])
    ends = starts + [slot.parameter.nbytes for slot in slots]

    def is_unknown(saved: Any) -> bool:
        if saved.unpack_hook or (tensor := saved.data) is None or tensor.requires_grad:
            return user_code and bool(saved.unpack_hook)
        if type(tensor) not in (Tensor, Parameter) or tensor.layout != torch.strided:
            return True
        if (storage := tensor.untyped_storage()).resizable():
            return False
        start = storage.data_ptr()
        return bool(np.any((starts < start + storage.nbytes()) & (start < ends)))

    def may_read(node: Node) -> bool:
        if user_code and (isinstance(node, BackwardCFunction) or _has_late_hooks(node)):
            return True
        return any(map(is_unknown, saved_by(node)))

    return set(filter(may_read, nodes))


def _has_late_hooks(node: Node) -> bool:
    """Whether the node stores a gradient in `.grad`, and then runs hooks."""
    if not hasattr(node, "variable"):
        return False
    return has_post_accumulate_hooks(node.variable) or bool(hooks_of(node.register_hook))


class _Locked(Parameter):
    """The class that a parameter has from its update until backward ends."""

    label: str

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # The gradient has been freed, and a hook would take None for "no gradient".
        if func.__name__ in ("__get__", "size", "dim", "numel") and func != _GET_GRAD:
            answer = as_plain_tensors(partial(func, *args, **(kwargs or {})))
            if not isinstance(answer, Tensor):
                return answer
        raise InvalidState(
            f"backward used the values or the .grad of parameter {cls.label!r} after its update, "
            "in a hook or checkpoint that backward_and_step_per_tensor could not foresee; use "
            "loss.backward() and step(), or if a checkpoint shares this weight with other code, "
            "give it use_reentrant=False"
        )


@cache
def _locked(name: str) -> type:
    return type("Parameter", (_Locked,), {"label": name})


def _users_of_tied_weights(children: dict[Node, list[Node]]) -> list[Node]:
    uses = Counter(leaf for some in children.values() for leaf in some if hasattr(leaf, "variable"))
    return [node for node, some in children.items() if any(uses[leaf] > 1 for leaf in some)]


def _without_view_history(gradients: tuple[Tensor | None, ...], _: object) -> tuple[Any, ...]:
    """Autograd adds in place only to a tensor that is alone with its memory, which a view is not.
    An output layer's gradient is a view, so a tied embedding's would exist three times over."""
    return tuple(None if gradient is None else gradient.data for gradient in gradients)
