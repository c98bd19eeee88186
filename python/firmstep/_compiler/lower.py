"""Turns a graph into steps, and decides which values are stored, where, and in what order.

An elementwise value stays an expression for as long as it can, and a view only changes strides.
A part of a larger value, such as the inside of a padded image, is written straight to its place.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from .graph import Graph, Node, Op, constant, nodes_of, readers_of
from .primitives.movement import Assemble, Reshape, View
from .shapes import Ints, Rows, dense_strides, elements
from .steps import (
    Access,
    Apply,
    Buffer,
    Expression,
    Step,
    accesses,
    covers,
    map_step,
    natural_order,
    parts,
)
from .storage import Storage

_QUICK = {"add", "subtract", "multiply", "fused", "relu", "less", "at_most", "equal", "copy"}

Link = Access | tuple[Node, int]
"""Where a value is wanted: in a result's memory, or as an input of a node that only moves data."""


def lower(graph: Graph, results: Mapping[str, Access], storage: Storage) -> list[Step]:
    """Steps that leave each of the graph's results at its access."""
    lowering = _Lowering(graph, results, storage)
    for node in lowering.nodes:
        lowering.visit(node)
    return lowering.steps


def _is_floats(access: Access) -> bool:
    return access.buffer.region != "noise" and access.buffer.dtype == "float32"


class _Lowering:
    def __init__(self, graph: Graph, results: Mapping[str, Access], storage: Storage) -> None:
        self.nodes = nodes_of(graph.values())
        self.steps: list[Step] = []
        self._storage = storage
        self._readers = readers_of(self.nodes)
        self._values: dict[Node, Expression] = {}
        self._places: dict[Node, Access] = {}
        self._copies: set[tuple[Node, Access]] = set()
        self._reordered: dict[tuple[Node, Ints], Access] = {}
        self._links: dict[Node, list[Link]] = defaultdict(list)
        self._needs_memory: set[Node] = set()
        self._layer = ""
        for name, node in graph.items():
            self._links[node].append(results[name])
        for node in reversed(self.nodes):
            self._note_needs(node)

    def _note_needs(self, node: Node) -> None:
        op, is_view = node.op, isinstance(node.op, View | Reshape)
        for index, x in enumerate(node.inputs):
            # A value that is broadcast would otherwise be computed again for each use.
            repeated = elements(x.shape) < elements(node.shape) and not isinstance(op, Assemble)
            if op.reads_memory or repeated or (is_view and node in self._needs_memory):
                self._needs_memory.add(x)
            passes_on = (
                isinstance(op, View | Reshape)
                and self._links[node]
                and op.inverse(x.shape, node.shape)
            )
            if passes_on or (isinstance(op, Assemble) and op.disjoint):
                self._links[x].append((node, index))

    def visit(self, node: Node) -> None:
        self._layer = node.layer
        computed = bool(node.inputs) and not isinstance(node.op, View | Reshape)
        if not node.inputs:
            value: Expression = self._storage.access(node)
        elif node in self._places and not isinstance(node.op, Assemble):
            value = self._places[node]  # its twin's kernel has written it
        else:
            value = node.op.lower(node, self, *(self._values[x] for x in node.inputs))
        self._values[node] = value
        if self._should_store(node, value, computed):
            value = self.stored(node)
        for link in self._links[node]:
            if isinstance(link, Access):
                self._copy(node, link)
            elif computed and isinstance(link[0].op, Assemble) and isinstance(value, Access):
                self._copy(node, self._follow(node, link, value.strides))

    def _should_store(self, node: Node, value: Expression, computed: bool) -> bool:
        if isinstance(value, Access):  # a kernel that reads memory wants floats in it
            foreign = not _is_floats(value) and value.buffer.region != "constant"
            return foreign and self._feeds_kernel(node)
        functions = [part.function for part in parts(value) if isinstance(part, Apply)]
        sources = accesses(value)
        large = [a for a in sources if covers(a, node.shape) and a.buffer.region != "noise"]
        cheap = len(large) <= 1 and len(functions) <= 4 and _QUICK.issuperset(functions)
        return (
            node in self._needs_memory
            or (computed and bool(self._links[node]))
            or (len(self._readers[node]) > 1 and not cheap)
            or len(sources) > 5
            or len(functions) > 12
        )

    def _feeds_kernel(self, node: Node) -> bool:
        return any(
            reader.op.reads_memory
            or (isinstance(reader.op, View | Reshape) and self._feeds_kernel(reader))
            for reader in self._readers[node]
        )

    def _copy(self, node: Node, place: Access | None) -> None:
        if place and self._values[node] != place and not self.has_copy(node, place):
            self._copies.add((node, place))
            self.add(map_step(node.shape, place, self._values[node]))

    def _follow(self, node: Node, link: Link, strides: Ints | None) -> Access | None:
        """The place that a link stands for. Given `strides` to suit, it may allocate that."""
        if isinstance(link, Access):
            return link
        parent, index = link
        op = parent.op
        if isinstance(op, Assemble):
            if strides is None:
                whole = self.home(parent)
            else:
                whole = self.place(parent, op.order_for(parent, index, strides))
            return op.views[index].follow(whole, parent.shape, node.shape) if whole else None
        assert isinstance(op, View | Reshape)
        seen = strides and op.follow(Access(Buffer(0), 0, strides), node.shape, parent.shape)
        whole = self._follow(parent, self._links[parent][0], seen.strides if seen else None)
        back = op.inverse(node.shape, parent.shape)
        return back.follow(whole, parent.shape, node.shape) if whole and back else None

    def _allocate(self, node: Node, order: Ints) -> Access:
        per_row = any(isinstance(size, Rows) for size in node.shape)
        buffer = Buffer(elements(node.shape), layer=node.layer, per_row=per_row)
        return Access(buffer, 0, dense_strides(node.shape, order))

    # ---- For the operations; graph.Lowering says what each does. ----

    def home(self, node: Node) -> Access | None:
        if node in self._places or not self._links[node]:
            return self._places.get(node)
        return self._follow(node, self._links[node][0], None)

    def place(self, node: Node, order: Ints) -> Access:
        if node not in self._places:
            fastest = [axis for axis in order if node.shape[axis] != 1][-1:]
            strides = dense_strides(node.shape, order)
            homes = (self._follow(node, link, strides) for link in self._links[node])
            suitable = (h for h in homes if h and all(h.strides[axis] == 1 for axis in fastest))
            self._places[node] = place = next(suitable, None) or self._allocate(node, order)
            if isinstance(node.op, Assemble) and node.op.has_gaps:
                self.add(map_step(node.shape, place, self.scalar(node.op.fill, node.rank)))
        return self._places[node]

    def stored(self, node: Node, order: Ints | None = None) -> Access:
        value = self._values[node]
        if isinstance(value, Apply) or not _is_floats(value):
            self._places.pop(node, None)  # a product's own result, if a bias is still to be added
            loops = natural_order(node.shape, value) if order is None else order
            self._copy(node, place := self.place(node, loops))
            value = self._values[node] = place
        assert isinstance(value, Access)
        if order is None or value.strides == dense_strides(node.shape, order):
            return value
        if (node, order) not in self._reordered:
            self._reordered[node, order] = self._allocate(node, order)
            self._copy(node, self._reordered[node, order])
        return self._reordered[node, order]

    def readable(self, node: Node) -> Access:
        value = self._values[node]
        is_frozen = isinstance(value, Access) and value.buffer.region == "constant"
        return value if isinstance(value, Access) and is_frozen else self.stored(node)

    def reader_count(self, node: Node) -> int:
        return len(self._readers[node])

    def has_copy(self, node: Node, access: Access) -> bool:
        return (node, access) in self._copies

    def twin(self, node: Node, op: Op) -> Node:
        siblings = (other for other in self._readers[node.inputs[0]] if other.op == op)
        return next(siblings, None) or Node(op, node.inputs, node.shape, node.layer)

    def scalar(self, value: float, rank: int) -> Access:
        return self._storage.access(constant(value)).along([None] * rank)

    def add(self, step: Step) -> None:
        self.steps.append(replace(step, layer=self._layer))
