"""The three kinds of file that `inspect` and `convert` know."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from .. import ort
from .._base.files import OPENING_BYTES, mistaken_file
from .._formats.checkpoint.model import Checkpoint
from .._formats.checkpoint.reading import load_checkpoint, load_without_moments, outline_checkpoint
from .._formats.checkpoint.records import save_checkpoint
from .._formats.flatbuffer import identifier
from .._formats.safetensors import is_plain, is_safetensors, load_weights, save_weights
from .._formats.source import Malformed, Source, opened
from ..ort import _load
from ..ort._schema import IDENTIFIER


class Format(NamedTuple):
    title: str
    load: Callable[[str], Checkpoint]
    weights: Callable[[str], Checkpoint]
    """Like `load`, but need not keep the values of the moments."""
    outline: Callable[[str], Checkpoint]
    """Checks all that can be checked, and need not keep the tensors' values."""
    save: Callable[[Checkpoint, str], None]


FORMATS = {
    "firmstep": Format(
        "firmstep checkpoint",
        load_checkpoint,
        load_without_moments,
        partial(outline_checkpoint, verify=True),
        save_checkpoint,
    ),
    "ort": Format(
        "ONNX Runtime checkpoint",
        ort.load_checkpoint,
        ort.load_checkpoint,
        _load.outline_checkpoint,
        ort.save_checkpoint,
    ),
    "safetensors": Format(
        "safetensors weights",
        load_weights,
        load_weights,
        partial(load_weights, values=False),
        save_weights,
    ),
}


def recognise(source: Source) -> str | None:
    """By the file's first bytes."""
    if identifier(source) == IDENTIFIER:
        return "ort"
    if is_safetensors(source):
        return "safetensors" if is_plain(source) else "firmstep"
    return None


def refuse_mistaken_file(source: Source) -> None:
    what = mistaken_file(source.peek(0, min(OPENING_BYTES, source.size)))
    if what and not is_safetensors(source):  # whose length may spell anything
        raise Malformed(f"is {what}")


def format_of(path: str) -> str:
    with opened(path) as source:
        refuse_mistaken_file(source)
        if kind := recognise(source):
            return kind
        raise Malformed("is neither a firmstep or ONNX Runtime checkpoint nor safetensors")
