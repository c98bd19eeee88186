"""Reads the names, dtypes and shapes in a model's files, and none of its weights."""

from collections.abc import Iterator
from typing import NamedTuple

from .._base.errors import InvalidArgument
from .._formats.checkpoint.reading import outline_checkpoint
from .._formats.safetensors import DTYPES, read_header
from .._formats.source import Malformed, Source, opened
from ..lowlevel import lib
from ._formats import FORMATS, recognise, refuse_mistaken_file
from ._onnx_shapes import onnx_tensors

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
    refuse_mistaken_file(source)
    kind = recognise(source)
    if kind is None:
        return ((t.name, Entry(t.shape, _ONNX_FLOATS.get(t.dtype))) for t in onnx_tensors(source))
    if kind == "safetensors":  # which may also hold quantised types that `inspect` cannot read
        _, tensors = read_header(source)
        return ((t.name, Entry(t.shape, _SAFETENSORS_FLOATS.get(t.dtype))) for t in tensors)
    outline = outline_checkpoint(path) if kind == "firmstep" else FORMATS[kind].outline(path)
    if outline.nominal:
        raise Malformed("is a nominal checkpoint, which has no shapes; give its training model")
    return (
        (name, Entry(tensor.shape, _NUMPY_FLOATS.get(tensor.dtype), name in outline.frozen))
        for name, tensor in (outline.params | outline.frozen).items()
    )
