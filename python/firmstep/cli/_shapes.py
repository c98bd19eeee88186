"""Reads the names, dtypes and shapes in a model's files."""

from collections.abc import Iterator
from typing import NamedTuple

from .._base.errors import InvalidArgument
from .._base.files import expand
from .._formats import kinds
from .._formats.checkpoint.model import Checkpoint
from .._formats.checkpoint.reading import outline_checkpoint
from .._formats.onnx import read_model, stored_tensors
from .._formats.safetensors import DTYPES, read_header, read_index
from .._formats.source import Malformed, Source, opened
from ..lowlevel import lib
from ..ort import _load
from ..ort._graph import onnx_inputs, trained_inputs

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
    for path in map(expand, paths):
        with opened(path) as source:
            for name, entry in _entries(source, path):
                if name in model:
                    raise InvalidArgument(f"{path} holds {name!r}, which the model already has")
                if len(model) == lib.FSTEP_MAX_TENSORS:
                    raise Malformed(f"takes the model past {len(model):,} tensors")
                model[name] = entry
    return model


def _entries(source: Source, path: str) -> _Entries:
    kind = source.kind()
    if kind == kinds.SAFETENSORS:
        return _of_safetensors(source)
    if kind == kinds.JSON:
        return _of_shards(read_index(source, path))
    if kind == kinds.CHECKPOINT:
        return _of_checkpoint(outline_checkpoint(path))
    if kind == kinds.ORT_CHECKPOINT:
        return _of_checkpoint(_load.outline_checkpoint(path))
    if kind == kinds.ONNX or (kind is None and path.endswith(".onnx")):
        return _of_onnx(source)
    raise Malformed(f"is {kind or 'not a safetensors, ONNX or checkpoint file, or is damaged'}")


def _of_safetensors(source: Source) -> _Entries:
    _, tensors = read_header(source)
    return ((t.name, Entry(t.shape, _SAFETENSORS_FLOATS.get(t.dtype))) for t in tensors)


def _of_shards(shards: dict[str, set[str]]) -> _Entries:
    for path, names in shards.items():
        with opened(path) as source:
            if (kind := source.kind()) != kinds.SAFETENSORS:
                raise Malformed(f"is {kind or 'not safetensors'}")
            entries = dict(_of_safetensors(source))
            if missing := names - entries.keys():
                raise Malformed(f"lacks {min(missing)!r}, which the index says it has")
        yield from entries.items()


def _of_checkpoint(outline: Checkpoint) -> _Entries:
    if outline.nominal:
        raise Malformed("is a nominal checkpoint, which has no shapes; give its training model")
    for name, tensor in (outline.params | outline.frozen).items():
        yield name, Entry(tensor.shape, _NUMPY_FLOATS.get(tensor.dtype), name in outline.frozen)


def _of_onnx(source: Source) -> _Entries:
    """The tensors that it stores; or, of ONNX Runtime's training graph, the trained inputs."""
    model = read_model(source)
    inputs = onnx_inputs(model)
    trained = trained_inputs(inputs)
    for name in trained:
        data_type, shape = inputs[name]
        sizes = tuple(size for size in shape or () if size is not None)
        if sizes != shape:
            raise Malformed(f"leaves the shape of {name!r} open; give its checkpoint")
        yield name, Entry(sizes, _ONNX_FLOATS.get(data_type))
    for tensor in () if trained else stored_tensors(model):
        yield tensor.name, Entry(tensor.shape, _ONNX_FLOATS.get(tensor.data_type))
