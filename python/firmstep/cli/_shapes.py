"""Reads the names, dtypes and shapes in a model's files, and none of its weights."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from .._checkpoint.reading import outline_checkpoint
from .._errors import InvalidArgument
from ..lowlevel import lib
from ..ort import _schema as schema
from ..ort._flatbuffer import identifier, root
from ..ort._source import Malformed, Source, opened
from ._onnx_shapes import onnx_tensors

_MANIFEST = "__firmstep__.manifest"
_SAFETENSORS_FLOATS = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}
_ONNX_FLOATS = {10: "float16", 16: "bfloat16", 1: "float32", 11: "float64"}


class Entry(NamedTuple):
    shape: tuple[int, ...]
    float_dtype: str | None
    """None for integers and quantised weights, which cannot be trained."""
    frozen: bool = False
    """A checkpoint says so."""


_Entries = Iterator[tuple[str, Entry]]


def read_shapes(paths: list[str]) -> dict[str, Entry]:
    model: dict[str, Entry] = {}
    for path in paths:
        with opened(path) as source:
            for name, entry in _entries(source, path):
                if name in model:
                    raise InvalidArgument(f"{path} holds {name!r}, which the model already has")
                if len(model) == lib.FSTEP_MAX_TENSORS:
                    raise Malformed(f"takes the model past {len(model):,} tensors")
                model[name] = entry
    return model


def _entries(source: Source, path: str) -> _Entries:
    start = source.peek(0, min(source.size, 9))
    length = int.from_bytes(start[:8], "little")
    if identifier(source) == schema.IDENTIFIER:
        return _ort_checkpoint(source)
    if start[8:] == b"{" and length < 2**32:  # an ONNX model has text, not zeros, before that
        return _safetensors(source, length, path)
    return ((t.name, Entry(t.shape, _ONNX_FLOATS.get(t.data_type))) for t in onnx_tensors(source))


def _safetensors(source: Source, length: int, path: str) -> _Entries:
    if length > lib.FSTEP_MAX_HEADER:
        raise Malformed(f"has a header of {length:,} bytes; the limit is {lib.FSTEP_MAX_HEADER:,}")
    try:
        header = json.loads(source.read(8, length))
    except (ValueError, RecursionError):
        raise Malformed("is damaged: its safetensors header is not JSON") from None
    if _MANIFEST in header:
        return _our_checkpoint(path)
    header.pop("__metadata__", None)
    return ((name, _safetensors_entry(name, fields)) for name, fields in header.items())


def _safetensors_entry(name: str, fields: Any) -> Entry:
    match fields:
        case {"dtype": str(dtype), "shape": list(shape)} if all(
            type(size) is int and size >= 0 for size in shape
        ):
            return Entry(tuple(shape), _SAFETENSORS_FLOATS.get(dtype))
    raise Malformed(f"is damaged: {name!r} has no valid dtype and shape")


def _our_checkpoint(path: str) -> _Entries:
    outline = outline_checkpoint(path)
    for name, tensor in (outline.params | outline.frozen).items():
        dtype = tensor.dtype.name if "float" in tensor.dtype.name else None
        yield name, Entry(tensor.shape, dtype, frozen=name in outline.frozen)


def _ort_checkpoint(source: Source) -> _Entries:
    module = root(source).table(schema.Root.MODULE)
    if module is None:
        raise Malformed("is damaged: it has no module state")
    if module.scalar(schema.ModuleState.NOMINAL, "?"):
        raise Malformed("is a nominal checkpoint, which has no shapes; give its training model")
    for slot in (schema.ModuleState.TRAINABLE, schema.ModuleState.FROZEN):
        for tensor in module.tables(slot, "tensors", lib.FSTEP_MAX_TENSORS):
            name = tensor.text(schema.Tensor.NAME)
            shape = tensor.integers(schema.Tensor.DIMS, f"axes for {name!r}", lib.FSTEP_MAX_RANK)
            dtype = _ONNX_FLOATS.get(tensor.scalar(schema.Tensor.DATA_TYPE, "i"))
            yield name, Entry(shape, dtype, frozen=slot == schema.ModuleState.FROZEN)
