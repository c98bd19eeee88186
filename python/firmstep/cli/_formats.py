"""The three kinds of file that `inspect` and `convert` know."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from .. import ort
from .._checkpoint.model import Checkpoint
from .._checkpoint.reading import load_checkpoint, outline_checkpoint
from .._checkpoint.writing import save_checkpoint
from ..ort._flatbuffer import identifier
from ..ort._schema import IDENTIFIER
from ..ort._source import Malformed, opened
from ._weights import is_safetensors, load_weights, save_weights

_OUR_OPENING = b'{"__firmstep__.manifest"'


class Format(NamedTuple):
    title: str
    load: Callable[[str], Checkpoint]
    outline: Callable[[str], Checkpoint]
    """Checks all that can be checked, and need not keep the tensors' values."""
    save: Callable[[Checkpoint, str], None]


FORMATS = {
    "firmstep": Format(
        "firmstep checkpoint",
        load_checkpoint,
        partial(outline_checkpoint, verify=True),
        save_checkpoint,
    ),
    "ort": Format(
        "ONNX Runtime checkpoint", ort.load_checkpoint, ort.load_checkpoint, ort.save_checkpoint
    ),
    "safetensors": Format(
        "safetensors weights", load_weights, partial(load_weights, values=False), save_weights
    ),
}


def format_of(path: str) -> str:
    """By the file's first bytes."""
    with opened(path) as source:
        if identifier(source) == IDENTIFIER:
            return "ort"
        if not is_safetensors(source):
            raise Malformed("is neither a firmstep or ONNX Runtime checkpoint nor safetensors")
        opening = source.peek(8, min(len(_OUR_OPENING), source.size - 8))
        return "firmstep" if opening == _OUR_OPENING else "safetensors"
