"""Finds the shapes in an ONNX model. The onnx library would read all of its weights as well."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from .._formats.source import Malformed, Source
from ..ort._graph import trained_inputs

# Field numbers, from onnx.proto.
_MODEL_GRAPH = 7
_GRAPH_INITIALIZER, _GRAPH_INPUT = 5, 11
_TENSOR_DIMS, _TENSOR_TYPE, _TENSOR_NAME = 1, 2, 8
_VALUE_NAME, _VALUE_TYPE = 1, 2
_TYPE_TENSOR, _TYPE_ELEMENT, _TYPE_SHAPE = 1, 1, 2
_SHAPE_DIM, _DIM_VALUE = 1, 1

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}

_UNKNOWN = "is not a safetensors, ONNX or checkpoint file, or is damaged"


class OnnxTensor(NamedTuple):
    name: str
    dtype: int
    shape: tuple[int, ...]


def onnx_tensors(source: Source) -> list[OnnxTensor]:
    """The initializers; or, of ONNX Runtime's training graph, the inputs that have gradients."""
    graph = _Message(source, 0, source.size).child(_MODEL_GRAPH)
    inputs = {value.text(_VALUE_NAME): value for value in graph.children(_GRAPH_INPUT)}
    if trained := trained_inputs(inputs):
        return [_input(name, inputs[name]) for name in trained]
    return [
        OnnxTensor(
            tensor.text(_TENSOR_NAME),
            tensor.integer(_TENSOR_TYPE),
            tuple(tensor.integers(_TENSOR_DIMS)),
        )
        for tensor in graph.children(_GRAPH_INITIALIZER)
    ]


def _input(name: str, value: _Message) -> OnnxTensor:
    kind = value.child(_VALUE_TYPE).child(_TYPE_TENSOR)
    shape = tuple(dim.integer(_DIM_VALUE) for dim in kind.child(_TYPE_SHAPE).children(_SHAPE_DIM))
    return OnnxTensor(name, kind.integer(_TYPE_ELEMENT), shape)


class _Message(NamedTuple):
    """A protobuf message: the bytes of the file from `start` up to `end`."""

    source: Source
    start: int
    end: int

    def children(self, number: int) -> Iterator[_Message]:
        """The payload of each field with this number. The others are stepped over."""
        at = self.start
        while at < self.end:
            key, start = self._varint(at)
            wire_type = key & 7
            if wire_type == _VARINT:
                _, at = self._varint(start)
            elif wire_type == _LENGTH_DELIMITED:
                length, start = self._varint(start)
                at = start + length
            elif wire_type in _FIXED_WIDTHS:
                at = start + _FIXED_WIDTHS[wire_type]
            else:
                raise Malformed(_UNKNOWN)
            if at > self.end or key >> 3 == 0:
                raise Malformed(_UNKNOWN)
            if key >> 3 == number:
                yield _Message(self.source, start, at)

    def child(self, number: int) -> _Message:
        if not (found := list(self.children(number))):
            raise Malformed(_UNKNOWN)
        return found[-1]

    def integers(self, number: int) -> Iterator[int]:
        """Packed or not."""
        for payload in self.children(number):
            at = payload.start
            while at < payload.end:
                value, at = payload._varint(at)
                yield value

    def integer(self, number: int) -> int:
        payload = self.child(number)
        return payload._varint(payload.start)[0]

    def text(self, number: int) -> str:
        payload = self.child(number)
        try:
            return self.source.read(payload.start, payload.end - payload.start).decode()
        except UnicodeDecodeError:
            raise Malformed(_UNKNOWN) from None

    def _varint(self, at: int) -> tuple[int, int]:
        """The value, and where it ends."""
        value = 0
        for index, byte in enumerate(self.source.peek(at, min(10, self.end - at))):
            value |= (byte & 0x7F) << 7 * index
            if byte < 0x80:
                return value, at + index + 1
        raise Malformed(_UNKNOWN)
