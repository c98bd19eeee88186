"""The three kinds of file that `inspect` and `convert` know."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from .._base.files import expand
from .._formats import kinds
from .._formats.checkpoint.media import save_to_file
from .._formats.checkpoint.model import Checkpoint
from .._formats.checkpoint.reading import load_checkpoint, load_without_moments, outline_checkpoint
from .._formats.checkpoint.records import Records
from .._formats.safetensors import load_weights, save_weights
from .._formats.source import Malformed, opened
from ..ort import _load, _save


class Format(NamedTuple):
    title: str
    kind: kinds.Kind
    load: Callable[[str], Checkpoint]
    weights: Callable[[str], Checkpoint]
    """Like `load`, but need not keep the values of the moments."""
    outline: Callable[[str], Checkpoint]
    """Checks all that can be checked, and need not keep the tensors' values."""
    save: Callable[[Checkpoint, str], None]
    """Replaces any file: the command has asked the user."""


FORMATS = {
    "firmstep": Format(
        "firmstep checkpoint",
        kinds.CHECKPOINT,
        load_checkpoint,
        load_without_moments,
        partial(outline_checkpoint, verify=True),
        lambda checkpoint, path: save_to_file(Records(checkpoint).save, path, force=True),
    ),
    "ort": Format(
        "ONNX Runtime checkpoint",
        kinds.ORT_CHECKPOINT,
        _load.load_checkpoint,
        _load.load_checkpoint,
        _load.outline_checkpoint,
        lambda checkpoint, path: _save.save(checkpoint, expand(path), force=True),
    ),
    "safetensors": Format(
        "safetensors weights",
        kinds.SAFETENSORS,
        load_weights,
        load_weights,
        partial(load_weights, values=False),
        save_weights,
    ),
}


def format_of(path: str) -> str:
    with opened(path) as source:
        kind = source.kind()
        if name := next((name for name, each in FORMATS.items() if each.kind == kind), None):
            return name
        unknown = "neither a firmstep or ONNX Runtime checkpoint nor safetensors"
        raise Malformed(f"is {kind or unknown}")
