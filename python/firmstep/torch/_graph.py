"""What a backward pass will do with the weights, as far as its graph shows."""

import functools
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils._pytree import tree_leaves

from ._tensors import span

Node = Any

_INERT = (type(None), int, float, str, torch.Size, torch.dtype, torch.device, slice)
# In the place of a parameter's index, for a node that may read...
_ANY = -1  # every weight, since it runs code of the user's, as a checkpoint does
_ALIASED = -2  # every weight that has an alias, since it does not show what it has saved


def feeders_of(loss: Tensor) -> dict[Node, list[Node]]:
    """Every node of the graph, with those that give it a gradient."""
    pending = [loss.grad_fn] if loss.grad_fn else []
    feeders: dict[Node, list[Node]] = {node: [] for node in pending}
    while pending:
        node = pending.pop()
        for child in (child for child, _ in node.next_functions if child):
            if child not in feeders:
                pending.append(child)
            feeders.setdefault(child, []).append(node)
    return feeders


def feeders_of_tied_weights(feeders: dict[Node, list[Node]]) -> Iterator[Node]:
    for leaf, nodes in feeders.items():
        if len(nodes) > 1 and hasattr(leaf, "variable"):
            yield from nodes


class Readers:
    """The nodes that have yet to run and may read a weight.

    A weight's gradient waits only for the nodes that add to it. One that got the weight through
    `detach()` or `.data` may run later, and so may the recomputation of a checkpoint. Unless
    `wary`, the user's own code is trusted to read no such weight.
    """

    def __init__(self, nodes: Iterable[Node], parameters: list[Tensor], wary: bool) -> None:
        self._parameters = parameters
        extents = sorted((*_extent(p), index) for index, p in enumerate(parameters) if p.numel())
        self._starts, self._ends, self._indices = ([one[i] for one in extents] for i in range(3))
        ignored = set() if wary else {_ANY}
        self.nodes = {node: read for node in nodes if (read := self._read_by(node) - ignored)}
        self._counts = Counter(index for read in self.nodes.values() for index in read)

    def may_read(self, index: int) -> bool:
        counts = self._counts
        if counts[index] or counts[_ANY]:
            return True
        return bool(counts[_ALIASED]) and _has_alias(self._parameters[index])

    def strike_off(self, node: Node) -> bool:
        """For a node that has run. Returns whether that may have freed some weight."""
        read = self.nodes.pop(node, set())
        self._counts.subtract(read)
        return not self._counts[_ANY] and not all(map(self._counts.__getitem__, read))

    def _read_by(self, node: Node) -> set[int]:
        if is_sealed(node):
            return {_ALIASED}
        read: set[int] = set()
        for kept in _kept_by(node):
            if _is_plain(kept):
                start, end = _extent(kept)
                first, last = bisect_right(self._ends, start), bisect_left(self._starts, end)
                read.update(self._indices[first:last])
            elif not isinstance(kept, _INERT):
                read.add(_ANY)
        return read


def is_sealed(node: Node) -> bool:
    """An in-place operation on a view, or a function from a C++ extension."""
    return bool(node.name().startswith(("torch::autograd::CopySlices", "torch::autograd::CppNode")))


def _kept_by(node: Node) -> Iterator[Any]:
    for name in _saved_names(type(node)):  # type: ignore[arg-type]
        found = getattr(node, name)
        for saved in found if isinstance(found, tuple) else (found,):
            yield saved and (saved.unpack_hook or saved.data)
    if isinstance(node, BackwardCFunction):  # it is the `ctx` of a custom function
        yield from tree_leaves(vars(node))


@functools.lru_cache(1024)
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def _is_plain(value: Any) -> bool:
    """Whether it is a tensor whose values lie at its address."""
    dispatch = getattr(type(value), "__torch_dispatch__", None)
    dense = dispatch is Tensor.__torch_dispatch__ and value.layout == torch.strided
    return dense and not value.is_nested


def _extent(tensor: Tensor) -> tuple[int, int]:
    return tensor.data_ptr(), tensor.data_ptr() + span(tensor)


def _has_alias(parameter: Tensor) -> bool:
    """Three are expected to hold its memory: itself, the core's array, and `storage`."""
    storage = parameter.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 3
