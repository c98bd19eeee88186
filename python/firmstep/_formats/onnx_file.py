"""An ONNX model with all its values in memory, which can be written again with new weights.

It needs the onnx library, so import it only where one is about to be read.
"""

import os
import zlib
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from functools import cache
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
_MOST_NODES = 1 << 18
_MOST_REPEATED_BYTES = 1 << 30
_DAMAGE = ValueError, TypeError, LookupError, RuntimeError, onnx.checker.ValidationError


class OnnxFile:
    """`tensors` has the initializers and constants of the main graph, by name."""

    def __init__(self, path: FilePath) -> None:
        self.path = expand(path)
        with opened(path) as source:
            if (kind := source.kind()) not in (None, ONNX):
                raise Malformed(f"is {kind.title}, not an ONNX model")
            model = read_model(source)
            try:
                _check_inlined_size(model)
                _load_external_data(model, self.path)
                self.model = inliner.inline_local_functions(model) if model.functions else model
                _separate_merged_tensors(self.model.graph)
                # Before version 4, each new initializer would also have to be an input.
                self.model.ir_version = max(self.model.ir_version, 4)
                self.tensors = {n: array_of(x) for n, x in _holders(self.model.graph).items()}
            except _DAMAGE as cause:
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


def _load_external_data(model: Any, path: str) -> None:
    bytes_read: Counter[str] = Counter()
    for tensor in _all_tensors(model):
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            continue
        place = {entry.key: entry.value for entry in tensor.external_data}
        data = os.path.join(os.path.dirname(path), place["location"])
        check_beside(path, data)
        with opened(data) as source:
            offset = int(place.get("offset", 0))
            length = max(int(place.get("length", source.size - offset)), 0)
            tensor.raw_data = source.read(offset, length)
        # Tensors may share bytes, but a small file must not fill the memory that way.
        bytes_read[file := os.path.realpath(data)] += length
        if bytes_read[file] > source.size + _MOST_REPEATED_BYTES:
            raise Malformed(f"repeats over 1 GiB of what {data} holds")
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")


def _check_inlined_size(model: Any) -> None:
    """Functions that each call the one before twice make a huge graph out of a small file."""

    def key(message: Any, name: str) -> tuple[str, str, str]:
        return "" if message.domain == "ai.onnx" else message.domain, name, message.overload

    functions = {key(function, function.name): function for function in model.functions}

    @cache
    def size_of_call(called: tuple[str, str, str]) -> tuple[int, int]:
        if called not in functions:
            return 1, 0
        count, nbytes = size_of(functions[called].node)
        return max(count, 1), nbytes + functions[called].ByteSize()

    def size_of(nodes: Any) -> tuple[int, int]:
        """The number of nodes, and the bytes that inlining adds."""
        count = nbytes = 0
        for node in nodes:
            own_count, own_bytes = size_of_call(key(node, node.op_type))
            # Every node of a function could use a graph that the function is given.
            inner_count, inner_bytes = size_of(x for a in node.attribute for x in a.g.node)
            count += own_count * (1 + inner_count)
            nbytes += own_bytes + own_count * inner_bytes
        return count, nbytes

    try:
        count, nbytes = size_of(model.graph.node)
    except RecursionError:
        raise Malformed("has functions that call themselves, or are nested too deeply") from None
    if count > _MOST_NODES:
        raise Malformed(f"has over {_MOST_NODES:,} nodes, counting each call of a function anew")
    if nbytes > MAX_FILE_BYTES:
        raise Malformed("has functions that are called so often that they take over 2 GiB")


def _separate_merged_tensors(graph: Any) -> None:
    """Exporters store equal tensors once. In a new model, that makes one tensor of all the ones
    in its norms' gains and variances, and another of all its zeros. Training must part them."""
    holders, copies = _holders(graph), {}
    for index, node in reversed(list(enumerate(graph.node))):
        if node.op_type == "Identity" and node.input[0] in holders:
            copies[node.output[0]] = node.input[0]
            del graph.node[index]
    _add_copies(graph, copies)

    copies, readers = {}, defaultdict(list)
    for node in graph.node:
        for position, name in enumerate(node.input):
            readers[name].append((node, position))
    for name, holder in _holders(graph).items():
        if len(readers[name]) > 1 and _is_newly_filled(array_of(holder)):
            for number, (node, position) in enumerate(readers[name][1:], 2):
                node.input[position] = f"{name}#{number}"
                copies[node.input[position]] = name
    _add_copies(graph, copies)


def _add_copies(graph: Any, copies: Mapping[str, str]) -> None:
    """`copies` gives the name of each one's original."""
    holders = _holders(graph)
    values = {original: array_of(holders[original]) for original in set(copies.values())}
    if sum(values[original].nbytes for original in copies.values()) > MAX_FILE_BYTES:
        raise Malformed(f"repeats tensors such as '{min(values)}' to over 2 GiB")
    for name, original in copies.items():
        graph.initializer.append(numpy_helper.from_array(values[original], name))


def _is_newly_filled(values: Array) -> bool:
    is_weight = values.dtype == np.float32 and values.ndim > 0 and values.size > 0
    return is_weight and bool((values == values.flat[0]).all())
