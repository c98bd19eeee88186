"""Walks an ONNX graph. What depends on no input is worked out in NumPy, and the rest translated."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from onnx import defs, helper

from ..._base.errors import InvalidArgument
from ..._base.tensors import Array
from ..._formats.onnx_file import LINEAR_MODELS, LINEAR_WEIGHTS, OnnxFile, array_of, attribute_name
from ..graph import Constant, Node, State, in_layer
from ..limits import within_limits
from ..shapes import full
from .each_row import for_each_row, one_row
from .folding import MOST_FOLDED_BYTES, can_fold, fold
from .interface import Port
from .operators import OPERATORS, Call

_DOMAINS = ("", "ai.onnx", "ai.onnx.ml")
_FLOAT = np.dtype("float32")


class Translator:
    """Turns a file's graph into nodes, as often as it is asked, on the same weights."""

    def __init__(self, file: OnnxFile, trained: Iterable[str]) -> None:
        self._file = file
        self._states = {name: State(name, True, file.tensors[name]) for name in trained}
        versions = [x.version for x in file.model.opset_import if x.domain in _DOMAINS[:2]]
        self._opset = max(versions, default=1)

    def states(self) -> tuple[Node, ...]:
        return tuple(Node(state, (), state.values.shape) for state in self._states.values())

    def run(self, inputs: Mapping[Port, Node], outputs: Sequence[str]) -> list[Node]:
        """A model that was exported for one row is applied to each row by itself."""
        port, first = next(iter(inputs.items()))
        declared, rows = (*port.shape, None)[0], (*full(first.shape), 1)[0]
        if declared != 1 or rows == 1:
            return self._run(inputs, outputs, (declared, rows))
        batched = [x for port, x in inputs.items() if port.shape[:1] == (1,)]
        singles = {x: one_row(x) for x in batched if x.shape[0] == rows}
        results = self._run({p: singles.get(x, x) for p, x in inputs.items()}, outputs, (1, 1))
        return for_each_row(results, singles)

    def _run(
        self, inputs: Mapping[Port, Node], outputs: Sequence[str], rows: tuple[int | None, int]
    ) -> list[Node]:
        walk = _Walk(self._opset, *rows)
        for name, values in self._file.tensors.items():
            state = self._states.get(name)
            walk.define(name, Node(state, (), values.shape) if state else values, values.dtype)
        for port, node in inputs.items():
            walk.define(port.name, node, port.dtype)
        with within_limits(rows[1]):
            walk.run(self._file.model.graph.node, outputs)
        with _blaming("the model's output"):
            return [walk.node(name) for name in outputs]


class _Walk:
    """One pass. Each of its values is an array if it is known already, or else a node."""

    def __init__(self, opset: int, declared_rows: int | None, rows: int) -> None:
        self._opset, self._declared_rows, self._rows = opset, declared_rows, rows
        self._values: dict[str, Node | Array] = {}
        self._dtypes: dict[str, np.dtype[Any]] = {}
        self._constants: dict[str, Node] = {}
        self._folded_bytes = 0

    def define(self, name: str, value: Node | Array, dtype: np.dtype[Any]) -> None:
        self._values[name] = value
        self._dtypes[name] = dtype if isinstance(value, Node) else value.dtype

    def value(self, name: str) -> Node | Array:
        if name not in self._values:
            raise InvalidArgument(f"nothing before it makes '{name}'")
        return self._values[name]

    def node(self, name: str) -> Node:
        value = self.value(name)
        if isinstance(value, Node):
            return value
        if name not in self._constants:
            self._constants[name] = Node(Constant(np.asarray(value, _FLOAT)), (), value.shape)
        return self._constants[name]

    def known(self, name: str) -> Any:
        value = self.value(name)
        if isinstance(value, Node):
            raise InvalidArgument(f"'{name}' must be a constant, but is trained or comes from data")
        return value.tolist()

    def run(self, nodes: Sequence[Any], outputs: Iterable[str]) -> None:
        """Only what the outputs need is translated, so a classifier's labels cost nothing."""
        wanted, needed = set(outputs), []
        for node in reversed(nodes):
            if not wanted.isdisjoint(node.output):
                wanted.update(_reads(node))
                needed.append(node)
        for node in reversed(needed):
            layer = f"node '{node.name or node.output[0]}' ({node.op_type})"
            with _blaming(layer), in_layer(layer):
                self._apply(node)
                for name in wanted.intersection(node.output) - {""}:
                    if name not in self._values:
                        raise InvalidArgument(f"firmstep cannot compute its output '{name}'")

    def _apply(self, node: Any) -> None:
        if node.domain not in _DOMAINS:
            raise InvalidArgument(f"it belongs to '{node.domain}', and is no standard operator")
        if node.op_type == "Constant":
            if node.output[0] not in self._values:  # one in a branch
                self.define(node.output[0], array_of(node.attribute[0]), _FLOAT)
        elif node.op_type == "If":
            self._branch(node)
        elif can_fold(node.op_type, given := {x: self.value(x) for x in node.input if x}):
            for name, array in zip(node.output, fold(node, given, self._opset), strict=False):
                self.define(name, array, array.dtype)
                self._folded_bytes += array.nbytes
            if self._folded_bytes > MOST_FOLDED_BYTES:
                raise InvalidArgument("the model's operators make over 2 GiB of constants")
        else:
            self._translate(node)

    def _branch(self, node: Any) -> None:
        """Exporters branch on sizes, which are known here."""
        taken = "then_branch" if np.all(self.known(node.input[0])) else "else_branch"
        graph = helper.get_node_attr_value(node, taken)
        for tensor in graph.initializer:
            self.define(tensor.name, array_of(tensor), _FLOAT)
        self.run(graph.node, [output.name for output in graph.output])
        for name, output in zip(node.output, graph.output, strict=True):
            self.define(name, self.value(output.name), self._dtypes[output.name])

    def _translate(self, node: Any) -> None:
        if node.op_type not in OPERATORS:
            raise InvalidArgument("firmstep does not have this operator")
        operator = OPERATORS[node.op_type]
        version, domain = (1, node.domain) if node.domain == "ai.onnx.ml" else (self._opset, "")
        schema = defs.get_schema(node.op_type, version, domain)
        if not schema.min_input <= len(node.input) <= schema.max_input:
            raise InvalidArgument(f"it cannot take {len(node.input)} inputs")
        arguments = [
            (self.node if position < operator.tensors else self.known)(name) if name else None
            for position, name in enumerate(node.input)
        ]
        attributes = {a.name: _plain(helper.get_attribute_value(a)) for a in node.attribute}
        if node.op_type in LINEAR_MODELS:
            for name in attributes.keys() & LINEAR_WEIGHTS:
                attributes[name] = self.node(attribute_name(node, name))
        dtypes = [self._dtypes.get(name, _FLOAT) for name in node.input]
        call = Call(self._opset, dtypes, len(node.output), self._declared_rows, self._rows)
        results = operator.apply(call, arguments, attributes)
        for name, result in zip(node.output, results, strict=False):
            if isinstance(result, Node) and min(full(result.shape), default=1) < 1:
                raise InvalidArgument(f"its result is empty, with the shape {result.shape}")
            if result is not None:
                self.define(name, result, operator.dtype(call, attributes))


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return [_plain(item) for item in value]
    return value.decode() if isinstance(value, bytes) else value


def _reads(node: Any) -> Iterator[str]:
    """A branch may read any value from outside itself."""
    yield from filter(None, node.input)
    for attribute in node.attribute:
        yield from (output.name for output in attribute.g.output)
        for inner in attribute.g.node:
            yield from _reads(inner)


@contextmanager
def _blaming(layer: str) -> Iterator[None]:
    """A file may hold anything, so any failure to translate it is a refusal."""
    try:
        yield
    except Exception as cause:
        raise InvalidArgument(f"cannot compile {layer}: {cause}") from cause
