"""The node that each torch tensor holds, kept true through views and in-place writes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..._base.errors import InvalidArgument
from ..._tracing.layers import CUMULATIVE_AVERAGE
from ..graph import Node, State, constant
from ..layers.indexing import overwrite
from ..primitives.elementwise import detach
from .weights import Weights

Viewer = Callable[[Node], Node]


@dataclass(eq=False)
class _AutogradGroup:
    """Tensors that autograd treats as one, such as a tensor and its views but not its `.data`."""

    bypassed: bool = False  # their memory was written in a way that autograd did not see


@dataclass(eq=False)
class Block:
    """A piece of memory, in the shape of the tensor that it was made for.

    It is *live* if it depends on the batch, on noise, or on something that training changes.
    Otherwise it is a constant: torch has computed it, and `constant` makes a node of its values.
    """

    node: Node | None = None  # only if it is live
    constant: Callable[[], Node] | None = None
    name: str | None = None  # of a parameter or a buffer
    predates_pass: bool = False
    written: bool = False
    owners: _AutogradGroup = field(default_factory=_AutogradGroup)  # only these pass on a gradient


@dataclass(frozen=True)
class _Alias:
    """How a tensor sees a block. `viewer` makes its node from the block's, if a rule says how."""

    block: Block
    group: _AutogradGroup
    viewer: Viewer | None = lambda node: node


class Memory:
    """The tensors of one forward pass."""

    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self._aliases = WeakIdKeyDictionary()
        self._blocks: Any = WeakIdKeyDictionary()  # by storage, for those made in the pass
        self._has_gradient: dict[Node, bool] = {}

    def add_stored(self, name: str, tensor: Tensor, state: Node | None) -> Block:
        self._weights.refuse_stale(tensor, name)
        block = Block(state, partial(self._weights.frozen, name), name, predates_pass=True)
        self._aliases[tensor] = _Alias(block, block.owners)
        return block

    def add_new(self, tensor: Tensor, node: Node | None) -> None:
        """A tensor with memory of its own. Without a node, it is a constant."""
        block = Block(node, None if node else partial(self._weights.constant, tensor.detach()))
        self._aliases[tensor] = _Alias(block, block.owners)
        self._blocks[tensor.untyped_storage()] = block

    def add_unknown(self, tensor: Tensor) -> None:
        """A live result that has no node. It is refused only if it is used."""
        self.add_new(tensor, constant(0))
        self.add_view(tensor, tensor, None, detached=False)

    def add_view(self, tensor: Tensor, source: Tensor, step: Viewer | None, detached: bool) -> None:
        alias = self._alias(source)
        first = alias.viewer
        viewer = cache(lambda node: step(first(node))) if step and first else None
        group = _AutogradGroup() if detached else alias.group
        self._aliases[tensor] = replace(alias, group=group, viewer=viewer)

    def block(self, tensor: Tensor) -> Block:
        return self._alias(tensor).block

    def is_live(self, tensor: Tensor) -> bool:
        return self.block(tensor).node is not None

    def any_is_live(self, tensors: Sequence[Tensor]) -> bool:
        """It does not stop at the first, since looking a tensor up also refuses a stale one."""
        return sum(map(self.is_live, tensors)) > 0

    def requires_grad(self, tensor: Tensor) -> bool:
        alias = self._alias(tensor)
        node = alias.block.node
        owns = alias.group is alias.block.owners and tensor.is_floating_point()
        return node is not None and owns and self.has_gradient(node)

    def has_gradient(self, node: Node) -> bool:
        """Some trained weight would get a gradient through this node."""
        known, waiting = self._has_gradient, [node]
        while waiting:
            last = waiting[-1]
            inputs = () if last.op == detach else last.inputs
            if unknown := [x for x in inputs if x not in known]:
                waiting += unknown
                continue
            trained = isinstance(last.op, State) and last.op.trained
            known[waiting.pop()] = trained or any(known[x] for x in inputs)
        return known[node]

    def detached(self, node: Node) -> Node:
        return detach(node) if self.has_gradient(node) else node

    def read(self, tensor: Tensor) -> Node:
        alias = self._alias(tensor)
        block = alias.block
        if block.node is None and (block.name is None or block.written or not alias.viewer):
            return self._weights.constant(tensor)
        if block.name and self._weights.is_counter(block.name):
            raise InvalidArgument(
                f"it reads the counter '{block.name}', which may only be increased with +=. "
                f"In a batch norm, {CUMULATIVE_AVERAGE}"
            )
        if alias.group.bypassed:
            raise InvalidArgument(
                "it uses a tensor that was changed in place under no_grad, or through .data or "
                ".detach(); x + (new - x).detach() has the new value and the gradient of x"
            )
        node = _viewer(alias)(self.contents(block))
        return node if alias.group is block.owners else self.detached(node)

    def contents(self, block: Block) -> Node:
        make = block.constant
        return block.node or make()  # type: ignore[misc]

    def prepare_write(self, tensor: Tensor, live: bool) -> None:
        """Comes before torch writes, so that a refusal leaves the model as it was."""
        block = self.block(tensor)
        if block.predates_pass and block.name not in self._weights.buffers:
            what = f"the parameter '{block.name}'" if block.name else "a tensor that is no buffer"
            raise InvalidArgument(
                f"it changes {what} in place; "
                "compute a new tensor, and keep what must last in a registered buffer"
            )
        if live:
            if _overlaps_itself(tensor):
                raise InvalidArgument("it writes to a view that repeats elements; clone it first")
            block.node = self.contents(block)
        block.written = True

    def write(self, tensor: Tensor, values: Node) -> None:
        """A write that autograd does not see, as under no_grad, cuts the block's gradient."""
        alias = self._alias(tensor)
        block, whole = alias.block, self.contents(alias.block)
        writers = alias.group if torch.is_grad_enabled() else _AutogradGroup()
        if writers is not block.owners:
            block.owners.bypassed = self.has_gradient(whole)
            whole, block.owners = self.detached(whole), writers
        block.node = overwrite(whole, _viewer(alias)(whole), values)

    def _alias(self, tensor: Tensor) -> _Alias:
        if tensor not in self._aliases:
            if block := self._blocks.get(tensor.untyped_storage()):
                self._aliases[tensor] = _Alias(block, _AutogradGroup(), None)
            else:
                self._weights.refuse_stale(tensor, None)
                block = Block(predates_pass=True)
                self._aliases[tensor] = _Alias(block, block.owners)
        alias: _Alias = self._aliases[tensor]
        return alias


def _viewer(alias: _Alias) -> Viewer:
    if alias.viewer is None:
        raise InvalidArgument(
            "it uses a tensor that cannot be followed, such as the indices of a max pooling, "
            "or one made with nn.Parameter or as_strided inside forward"
        )
    return alias.viewer


def _overlaps_itself(tensor: Tensor) -> bool:
    """Whether two of its elements may share memory, as after `expand` or `unfold`."""
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False
