"""An ONNX model with all its values in memory, which can be written again with new weights.

It needs the onnx library, so import it only where one is about to be read.
"""

import os
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper, inliner, numpy_helper

from .._base.errors import InvalidArgument
from .._base.files import FilePath, expand, replacing
from .._base.tensors import Array
from .kinds import ONNX, check_replaceable
from .onnx import read_model
from .source import MAX_FILE_BYTES, Malformed, check_beside, opened

LINEAR_MODELS = ("LinearClassifier", "LinearRegressor")
"""scikit-learn's, which keep their weights in the attributes below."""
LINEAR_WEIGHTS = ("coefficients", "intercepts")


class OnnxFile:
    """`tensors` has the initializers and constants of the main graph, by name."""

    def __init__(self, path: FilePath) -> None:
        self.path = expand(path)
        with opened(path) as source:
            if (kind := source.kind()) not in (None, ONNX):
                raise Malformed(f"is {kind.title}, not an ONNX model")
            model = read_model(source)
            try:
                for tensor in _all_tensors(model):
                    _load_external_data(tensor, self.path)
                self.model = inliner.inline_local_functions(model) if model.functions else model
                _separate_merged_tensors(self.model.graph)
                # Before version 4, each new initializer would also have to be an input.
                self.model.ir_version = max(self.model.ir_version, 4)
                self.tensors = {n: array_of(x) for n, x in _holders(self.model.graph).items()}
            except (ValueError, TypeError, LookupError, RuntimeError) as cause:
                raise Malformed(f"is damaged: {cause}") from None

    @property
    def metadata(self) -> dict[str, str]:
        return {entry.key: entry.value for entry in self.model.metadata_props}

    def fingerprint(self, trained: Collection[str]) -> int:
        """A checksum of the model's structure, and of every value that training leaves alone."""
        nodes = [(node.op_type, *node.input, *node.output) for node in self.model.graph.node]
        checksum = zlib.crc32(repr(nodes).encode())
        for name, values in sorted(self.tensors.items()):
            checksum = zlib.crc32(repr((name, values.shape)).encode(), checksum)
            if name not in trained and not values.dtype.hasobject:
                checksum = zlib.crc32(values.tobytes(), checksum)
        return checksum

    def save(
        self, path: FilePath, weights: Mapping[str, Array], metadata: Mapping[str, str]
    ) -> None:
        """Writes one file, even if the source kept its values in several."""
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        if metadata:
            helper.set_model_props(model, {**self.metadata, **metadata})
        holders = _holders(model.graph)
        for name, values in weights.items():
            _store(holders[name], values)
        if sum(values.nbytes for values in self.tensors.values()) > MAX_FILE_BYTES:
            raise InvalidArgument(f"cannot write {path}: an ONNX file ends at 2 GiB")
        check_replaceable(path, ONNX)
        with replacing(path) as file:
            file.write(model.SerializeToString())


def array_of(holder: Any) -> Array:
    """The values of a tensor, or of an attribute that holds numbers."""
    value = holder if isinstance(holder, onnx.TensorProto) else helper.get_attribute_value(holder)
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    array = np.asarray(value)
    return array.astype(np.float32) if array.dtype.kind == "f" else array


def attribute_name(node: Any, attribute: str) -> str:
    return f"{node.output[-1]}.{attribute}"


def _store(holder: Any, values: Array) -> None:
    if isinstance(holder, onnx.TensorProto):
        holder.CopyFrom(numpy_helper.from_array(values, holder.name))
    elif holder.HasField("t"):
        _store(holder.t, values)
    else:
        holder.CopyFrom(helper.make_attribute(holder.name, values.tolist()))


def _holders(graph: Any) -> dict[str, Any]:
    """The message in which each tensor's values lie."""
    holders = {tensor.name: tensor for tensor in graph.initializer}
    for node in graph.node:
        if node.op_type == "Constant":
            holders[node.output[0]] = node.attribute[0]
        elif node.op_type in LINEAR_MODELS:
            weights = (a for a in node.attribute if a.name in LINEAR_WEIGHTS)
            holders |= {attribute_name(node, a.name): a for a in weights}
    return holders


def _all_tensors(model: Any) -> Iterator[Any]:
    waiting = [model]
    while waiting:
        message = waiting.pop()
        if isinstance(message, onnx.TensorProto):
            yield message
            continue
        for field, value in message.ListFields():
            if field.message_type and field.message_type.name != "ValueInfoProto":
                waiting += [value] if hasattr(value, "ListFields") else value


def _load_external_data(tensor: Any, path: str) -> None:
    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        return
    place = {entry.key: entry.value for entry in tensor.external_data}
    data = os.path.join(os.path.dirname(path), place["location"])
    check_beside(path, data)
    with opened(data) as source:
        offset = int(place.get("offset", 0))
        length = int(place.get("length", source.size - offset))
        tensor.raw_data = source.read(offset, max(length, 0))
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def _separate_merged_tensors(graph: Any) -> None:
    """Exporters store equal tensors once. In a new model, that makes one tensor of all the ones
    in its norms' gains and variances, and another of all its zeros. Training must part them."""
    holders, room = _holders(graph), MAX_FILE_BYTES

    def add_copy(original: str, name: str) -> None:
        nonlocal room
        values = array_of(holders[original])
        if (room := room - values.nbytes) < 0:
            raise Malformed(f"repeats tensors such as '{original}' to over 2 GiB")
        graph.initializer.append(numpy_helper.from_array(values, name))

    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "Identity" and node.input[0] in holders:
            add_copy(node.input[0], node.output[0])
            del graph.node[index]

    holders, readers = _holders(graph), defaultdict(list)
    for node in graph.node:
        for position, name in enumerate(node.input):
            readers[name].append((node, position))
    for name, holder in holders.items():
        if len(readers[name]) > 1 and _is_newly_filled(array_of(holder)):
            for number, (node, position) in enumerate(readers[name][1:], 2):
                node.input[position] = f"{name}#{number}"
                add_copy(name, node.input[position])


def _is_newly_filled(values: Array) -> bool:
    is_weight = values.dtype == np.float32 and values.ndim > 0 and values.size > 0
    return is_weight and bool((values == values.flat[0]).all())
