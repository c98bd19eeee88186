"""Reads the names, dtypes and shapes in a model's files, and none of its weights."""

from collections.abc import Iterator
from typing import NamedTuple

from .._checkpoint.reading import outline_checkpoint
from .._errors import InvalidArgument
from ..lowlevel import lib
from ..ort import _schema as schema
from ..ort._flatbuffer import identifier, root
from ..ort._source import Malformed, Source, opened
from ._formats import format_of
from ._onnx_shapes import onnx_tensors
from ._weights import DTYPES, is_safetensors, read_header

_SAFETENSORS_FLOATS = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}
_NUMPY_FLOATS = {DTYPES[code]: name for code, name in _SAFETENSORS_FLOATS.items()}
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
    if identifier(source) == schema.IDENTIFIER:
        return _ort_checkpoint(source)
    if not is_safetensors(source):
        return ((t.name, Entry(t.shape, _ONNX_FLOATS.get(t.dtype))) for t in onnx_tensors(source))
    if format_of(path) == "firmstep":
        return _our_checkpoint(path)
    _, tensors = read_header(source)
    return ((t.name, Entry(t.shape, _SAFETENSORS_FLOATS.get(t.dtype))) for t in tensors)


def _our_checkpoint(path: str) -> _Entries:
    outline = outline_checkpoint(path)
    for name, tensor in (outline.params | outline.frozen).items():
        dtype = _NUMPY_FLOATS.get(tensor.dtype)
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
