"""Reads an ONNX model with the onnx library. It never opens the model's external data."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from .source import MAX_FILE_BYTES, Malformed, Source

_FLOAT32 = 1


class Stored(NamedTuple):
    """A tensor whose values the model holds."""

    name: str
    data_type: int
    shape: tuple[int, ...]


def read_model(source: Source) -> Any:
    """Its ModelProto."""
    # Imported here because they are optional, and slow to load.
    from google.protobuf.message import DecodeError
    from onnx import ModelProto

    if source.size > MAX_FILE_BYTES:
        raise Malformed(f"has {source.size:,} bytes, but an ONNX model ends at 2 GiB")
    try:
        model = ModelProto.FromString(source.read(0, source.size))
    except DecodeError:
        model = ModelProto()
    if not model.HasField("graph"):
        raise Malformed("is not an ONNX model, or is damaged")
    return model


def stored_tensors(model: Any) -> Iterator[Stored]:
    """Those of its graph, subgraphs and functions.

    Two subgraphs may use one name for different tensors, so the second is given as "name#2".
    """
    in_functions = (tensor for function in model.functions for tensor in _of_function(function))
    uses: Counter[str] = Counter()
    for tensor in (*_of_graph(model.graph), *in_functions):
        # Where a string is not UTF-8, protobuf gives its bytes.
        if not isinstance(tensor.name, str) or min(tensor.shape, default=0) < 0:
            raise Malformed(f"is damaged: {tensor.name!r:.80} has a bad name or shape")
        uses[tensor.name] += 1
        count = uses[tensor.name]
        yield tensor if count == 1 else tensor._replace(name=f"{tensor.name}#{count}")


def _of_graph(graph: Any) -> Iterator[Stored]:
    yield from (_dense(tensor.name, tensor) for tensor in graph.initializer)
    yield from (_sparse(tensor.values.name, tensor) for tensor in graph.sparse_initializer)
    yield from _of_nodes(graph.node)


def _of_function(function: Any) -> Iterator[Stored]:
    for default in function.attribute_proto:
        yield from _of_attribute(default.name, default)
    yield from _of_nodes(function.node)


def _of_nodes(nodes: Any) -> Iterator[Stored]:
    """Any node may hold tensors, such as one that passes weights to a function."""
    for node in nodes:
        if node.op_type == "ConstantOfShape":  # whose tensor is only a value to fill with
            continue
        output = node.output[0] if node.output else node.name
        for attribute in node.attribute:
            if node.op_type != "Constant":
                yield from _of_attribute(f"{output}.{attribute.name}", attribute)
            elif attribute.floats or attribute.HasField("f"):
                yield Stored(output, _FLOAT32, (len(attribute.floats),) if attribute.floats else ())
            else:
                yield from _of_attribute(output, attribute)


def _of_attribute(name: str, attribute: Any) -> Iterator[Stored]:
    def values(one: str, many: str) -> list[Any]:
        return [getattr(attribute, one)] if attribute.HasField(one) else getattr(attribute, many)

    yield from (_dense(name, tensor) for tensor in values("t", "tensors"))
    yield from (_sparse(name, tensor) for tensor in values("sparse_tensor", "sparse_tensors"))
    for graph in values("g", "graphs"):
        yield from _of_graph(graph)


def _dense(name: str, tensor: Any) -> Stored:
    return Stored(name, tensor.data_type, tuple(tensor.dims))


def _sparse(name: str, tensor: Any) -> Stored:
    return Stored(name, tensor.values.data_type, tuple(tensor.dims))
