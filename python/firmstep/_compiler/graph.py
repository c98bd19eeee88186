"""The graph: nodes that each apply one operation to earlier nodes.

Every value is float32. Truth is 0 or 1, and a whole number is exact up to 2^24.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, ClassVar, Protocol

import numpy as np

from .._base.tensors import Array
from .shapes import Ints, Shape, broadcast_shapes
from .steps import Access, Apply, Expression, Step, redirect

_serials = itertools.count()
_layer = ContextVar("layer", default="the model")
_check: ContextVar["Callable[[Node], None] | None"] = ContextVar("check", default=None)


@contextmanager
def in_layer(layer: str) -> Iterator[None]:
    """Nodes made in this block belong to `layer`, which errors and plans then name."""
    token = _layer.set(layer)
    try:
        yield
    finally:
        _layer.reset(token)


@contextmanager
def checking_nodes(check: Callable[["Node"], None]) -> Iterator[None]:
    """`check` sees each node that is made in this block."""
    token = _check.set(check)
    try:
        yield
    finally:
        _check.reset(token)


class Lowering(Protocol):
    """What an operation uses to turn its node into steps."""

    def home(self, node: "Node") -> Access | None:
        """Where the result is wanted, if that is settled already."""

    def place(self, node: "Node", order: Ints) -> Access:
        """Memory for the result: its home if that suits `order`, or else a new buffer."""

    def stored(self, node: "Node", order: Ints | None = None) -> Access:
        """An earlier node's value in memory, as floats that are dense in any given `order`."""

    def readable(self, node: "Node") -> Access:
        """The same, but a frozen weight stays as small as it is stored."""

    def reader_count(self, node: "Node") -> int: ...

    def has_copy(self, node: "Node", access: Access) -> bool:
        """An earlier node has been written there already."""

    def twin(self, node: "Node", op: "Op") -> "Node":
        """The node that applies `op` to the same inputs, for a kernel with two results."""

    def scalar(self, value: float, rank: int) -> Access: ...

    def add(self, step: Step) -> None: ...


class Op:
    """An operation. Subclasses are frozen dataclasses, so that equal work can be recognised."""

    reads_memory: ClassVar[bool] = False
    """Its kernel takes no expressions, so its inputs must be stored."""

    def gradient(self, node: "Node", index: int, g: "Node") -> "Node | None":
        """That of input `index`, given the result's. The caller sums over any broadcast axes."""
        return None

    def expand(self, node: "Node") -> "Node":
        """The same in simpler operations, which is done after gradients are derived."""
        return node

    def evaluate(self, node: "Node", *inputs: Array) -> Array:
        """In NumPy, for folding constants. Only what `expand` leaves needs this and `lower`."""
        raise NotImplementedError

    def lower(self, node: "Node", to: Lowering, *inputs: Expression) -> Expression:
        raise NotImplementedError


@dataclass(eq=False, repr=False)
class Node:
    op: Op
    inputs: tuple["Node", ...]
    shape: Shape
    layer: str = field(default_factory=_layer.get)
    serial: int = field(default_factory=lambda: next(_serials))  # nodes run in this order

    __array_ufunc__ = None  # so that `array * node` comes here, and is no array of nodes

    def __post_init__(self) -> None:
        if check := _check.get():
            check(self)

    @property
    def rank(self) -> int:
        return len(self.shape)

    def __add__(self, other: "Operand") -> "Node":
        return add(self, other)

    def __radd__(self, other: "Operand") -> "Node":
        return add(other, self)

    def __sub__(self, other: "Operand") -> "Node":
        return subtract(self, other)

    def __rsub__(self, other: "Operand") -> "Node":
        return subtract(other, self)

    def __mul__(self, other: "Operand") -> "Node":
        return multiply(self, other)

    def __rmul__(self, other: "Operand") -> "Node":
        return multiply(other, self)

    def __truediv__(self, other: "Operand") -> "Node":
        return divide(self, other)

    def __rtruediv__(self, other: "Operand") -> "Node":
        return divide(other, self)

    def __neg__(self) -> "Node":
        return multiply(self, -1)

    def __repr__(self) -> str:
        return f"<{self.op} {list(self.shape)}>"


Operand = Node | float


# ---- Leaves ----


@dataclass(frozen=True)
class Input(Op):
    """One of the batch's arrays, row-major."""

    number: int
    dtype: str


@dataclass(frozen=True)
class State(Op):
    """A tensor that training changes: a weight, or a buffer such as a running mean."""

    name: str
    trained: bool
    values: Array = field(compare=False, repr=False)


@dataclass(frozen=True, eq=False)
class Constant(Op):
    """Data in the program, such as a frozen weight."""

    values: Array = field(repr=False)


@dataclass(frozen=True)
class Noise(Op):
    """Uniform in [0, 1): a hash of the stream, the element's number and the count of steps."""

    stream: int


def constant(values: Any) -> Node:
    array = np.asarray(values, np.float32)
    return Node(Constant(array), (), array.shape)


def as_node(value: Operand) -> Node:
    return value if isinstance(value, Node) else constant(value)


def scalar_value(node: Node) -> float | None:
    """The value of a constant with one element."""
    op = node.op
    return op.values.item() if isinstance(op, Constant) and op.values.size == 1 else None


# ---- Arithmetic ----


@dataclass(frozen=True, repr=False)
class Function(Op):
    """Elementwise, with broadcasting. `name` is that of the executor's function.

    Each derivative takes the result's gradient, the result, and then the arguments.
    """

    name: str
    formula: Callable[..., Any]
    derivatives: tuple[Callable[..., Node] | None, ...] = ()

    def __call__(self, *arguments: Operand) -> Node:
        inputs = tuple(map(as_node, arguments))
        return Node(self, inputs, broadcast_shapes(*(node.shape for node in inputs)))

    def gradient(self, node: Node, index: int, g: Node) -> Node | None:
        derivative = self.derivatives[index] if self.derivatives else None
        return derivative(g, node, *node.inputs) if derivative else None

    def evaluate(self, node: Node, *inputs: Array) -> Array:
        return np.asarray(self.formula(*inputs), np.result_type(*inputs))

    def lower(self, node: Node, to: Lowering, *inputs: Expression) -> Expression:
        def widen(access: Access) -> Access:
            missing = node.rank - len(access.strides)
            return access._replace(strides=(0,) * missing + access.strides)

        return Apply(self.name, tuple(redirect(value, widen) for value in inputs))

    def __repr__(self) -> str:
        return self.name


add = Function("add", np.add, (lambda g, *_: g, lambda g, *_: g))
subtract = Function("subtract", np.subtract, (lambda g, *_: g, lambda g, *_: -g))
multiply = Function("multiply", np.multiply, (lambda g, y, a, b: g * b, lambda g, y, a, b: g * a))
divide = Function("divide", np.divide, (lambda g, y, a, b: g / b, lambda g, y, a, b: -g * y / b))


# ---- Whole graphs ----

Graph = Mapping[str, Node]
"""The wanted results, by name."""


def nodes_of(results: Iterable[Node]) -> list[Node]:
    """All that the results depend on, in the order in which it was made."""
    waiting = list(results)
    seen = set(waiting)
    while waiting:
        for node in waiting.pop().inputs:
            if node not in seen:
                seen.add(node)
                waiting.append(node)
    return sorted(seen, key=lambda node: node.serial)


def rewrite(graph: Graph, rule: Callable[[Node], Node]) -> dict[str, Node]:
    """A copy, in which `rule` has replaced each node. It sees inputs that are already replaced."""
    new: dict[Node, Node] = {}
    for old in nodes_of(graph.values()):
        with in_layer(old.layer):
            new[old] = rule(Node(old.op, tuple(new[node] for node in old.inputs), old.shape))
    return {name: new[node] for name, node in graph.items()}


def readers_of(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    readers: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node in nodes:
        for source in dict.fromkeys(node.inputs):
            readers[source].append(node)
    return readers


def describe(graph: Graph) -> str:
    """One line for each node, and then the results."""
    names = {node: f"%{number}" for number, node in enumerate(nodes_of(graph.values()))}
    lines = []
    for node, name in names.items():
        value = scalar_value(node)
        what = f"{node.op if value is None else value} {' '.join(names[i] for i in node.inputs)}"
        lines.append(f"{name:>6} = {what.strip()} -> {list(node.shape)}  # {node.layer}")
    return "\n".join([*lines, *(f"{key} = {names[node]}" for key, node in graph.items())])
