"""Reads graphs, in ONNX's format (.onnx) or ONNX Runtime's own (.ort)."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

from .._formats.flatbuffer import Table, identifier, root
from .._formats.onnx import read_model
from .._formats.source import Malformed, Source

_FLOAT, _INT, _STRING = 1, 2, 3  # attribute types, the same in both formats
_MAX_ITEMS = 10_000_000


class Node(NamedTuple):
    domain: str
    op_type: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, float | int | str | None]
    """None stands for a type that no optimizer's attribute has."""


class Input(NamedTuple):
    data_type: int
    shape: tuple[int | None, ...] | None
    """None stands for a size, or a rank, that the graph leaves open."""


class Graph(NamedTuple):
    nodes: list[Node]
    inputs: dict[str, Input]
    shapes: dict[str, tuple[int | None, ...] | None]
    """Of the other values, as far as the graph records them."""
    data_files: set[str]
    """Where its tensors' external data lies, relative to the graph's folder."""


def trained_inputs(inputs: Collection[str]) -> list[str]:
    """A training graph has a gradient buffer for each of them."""
    return [name for name in inputs if f"{name}_grad.accumulation.buffer" in inputs]


def read_graph(source: Source) -> Graph:
    return _read_ort(source) if identifier(source) == b"ORTM" else _onnx_graph(read_model(source))


def onnx_inputs(model: Any) -> dict[str, Input]:
    inputs = {each.name: _onnx_input(each.type.tensor_type) for each in model.graph.input}
    _check_names(inputs)
    return inputs


def _onnx_graph(model: Any) -> Graph:
    nodes = list(map(_onnx_node, model.graph.node))
    _check_names(node.op_type for node in nodes)
    values = *model.graph.value_info, *model.graph.output
    shapes = {each.name: _onnx_input(each.type.tensor_type).shape for each in values}
    return Graph(nodes, onnx_inputs(model), shapes, set(_data_files(model)))


def _check_names(names: Iterable[str | bytes]) -> None:
    """Where a string is not UTF-8, protobuf gives its bytes."""
    if any(isinstance(name, bytes) for name in names):
        raise Malformed("is damaged: the name of an input or an operator is not UTF-8")


def _onnx_node(node: Any) -> Node:
    attributes = {}
    for each in node.attribute:
        values = {_FLOAT: each.f, _INT: each.i, _STRING: each.s.decode(errors="replace")}
        attributes[each.name] = values.get(each.type)
    return Node(node.domain, node.op_type, list(node.input), list(node.output), attributes)


def _onnx_input(tensor: Any) -> Input:
    shape = tuple(dim.dim_value if dim.HasField("dim_value") else None for dim in tensor.shape.dim)
    return Input(tensor.elem_type, shape if tensor.HasField("shape") else None)


def _data_files(message: Any) -> Iterator[str]:
    """Tensors also sit in attributes, subgraphs and functions, so this looks everywhere."""
    for field, value in message.ListFields():
        if field.name == "external_data":
            for location in (entry.value for entry in value if entry.key == "location"):
                if not isinstance(location, str) or "\0" in location:
                    raise Malformed(f"is damaged: {location[:40]!r} is not a file name")
                yield location
        elif field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _data_files(child)


def _read_ort(source: Source) -> Graph:
    source.allow_rereads(8)  # all the nodes that use a value share one copy of its name
    graph = root(source).table(1, 7)  # InferenceSession.model.graph
    if graph is None:
        raise Malformed("holds no graph")
    nodes = list(map(_ort_node, graph.tables(2, "nodes", _MAX_ITEMS)))
    values = {each.text(0): _ort_input(each) for each in graph.tables(1, "values", _MAX_ITEMS)}
    inputs = {name: values[name] for name in graph.texts(5, "inputs", _MAX_ITEMS) if name in values}
    return Graph(nodes, inputs, {name: value.shape for name, value in values.items()}, set())


def _ort_node(node: Table) -> Node:
    attributes = {}
    for each in node.tables(10, "attributes", _MAX_ITEMS):
        values = {_FLOAT: each.scalar(3, "f"), _INT: each.scalar(4, "q"), _STRING: each.text(5)}
        attributes[each.text(0)] = values.get(each.scalar(2, "i"))
    inputs, outputs = (list(node.texts(slot, "arguments", _MAX_ITEMS)) for slot in (8, 9))
    return Node(node.text(2), node.text(5), inputs, outputs, attributes)


def _ort_input(value: Table) -> Input:
    kind = value.table(2)  # TypeInfo, a union whose first choice is a tensor
    tensor = kind.table(2) if kind and kind.scalar(1, "B") == 1 else None
    if tensor is None:
        return Input(0, None)
    shape = tensor.table(1)
    if shape is None:
        return Input(tensor.scalar(0, "i"), None)
    dims = (dim.table(0) for dim in shape.tables(0, "dimensions", _MAX_ITEMS))
    sizes = (dim.scalar(1, "q") if dim and dim.scalar(0, "b") == 1 else None for dim in dims)
    return Input(tensor.scalar(0, "i"), tuple(sizes))
