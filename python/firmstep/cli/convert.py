"""Convert between firmstep checkpoints, ONNX Runtime's, and plain safetensors weights."""

import argparse
import os
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from .._base.errors import InvalidArgument
from .._base.files import as_private_as, expand
from .._base.tensors import dtype_name, format_name
from .._formats.checkpoint.model import Checkpoint
from .._formats.safetensors import RENAMED_FORMAT, names_no_framework, widen
from .._settings import CODECS
from ._formats import FORMATS, format_of
from ._output import escaped, refuse_to_replace

_BY_EXTENSION = {".safetensors": "safetensors", ".ckpt": "ort", ".ort": "ort"}
_FOREIGN = {".onnx", ".pte", ".pt", ".pth", ".npz", ".gguf"}
_TO_ONNX = (
    "on a session of the same program, call optimizer.load(IN) "
    "and then module.save(OUT, source=MODEL.onnx)"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", metavar="IN")
    parser.add_argument("output", metavar="OUT")
    parser.add_argument(
        "--to",
        choices=FORMATS,
        help="OUT's format. By default, a .safetensors name gets plain weights, a .ckpt or .ort "
        "name gets ort, and so does a name without an extension if IN is firmstep's. Any other "
        "name, or one that would keep IN's format, gets firmstep",
    )
    parser.add_argument(
        "--state-dtype", choices=CODECS, help="store the optimizer's state in this type"
    )
    parser.add_argument("--weights-only", action="store_true", help="leave the optimizer out")
    parser.add_argument("--float32", action="store_true", help="widen 16-bit floats, to train them")
    parser.add_argument("--force", action="store_true", help="replace OUT if it exists")


def _default_target(source: str, output: str) -> str:
    extension = os.path.splitext(output)[1].lower()
    if extension in _FOREIGN:  # which may well be the user's model
        advice = _TO_ONNX if extension == ".onnx" else "name a format with --to"
        raise InvalidArgument(f"convert writes no {extension} files; {advice}")
    if not extension:  # as ONNX Runtime names its own
        return "ort" if source == "firmstep" else "firmstep"
    named = _BY_EXTENSION.get(extension, "firmstep")
    return "firmstep" if named == source else named


def _target(args: argparse.Namespace, source: str) -> str:
    output = expand(args.output)
    in_place = os.path.exists(output) and os.path.samefile(expand(args.input), output)
    target = args.to or ("firmstep" if args.state_dtype else _default_target(source, output))
    if args.state_dtype and target != "firmstep":
        raise InvalidArgument("--state-dtype is only for a firmstep checkpoint as OUT")
    if in_place and not (args.state_dtype and source == "firmstep" and not args.weights_only):
        raise InvalidArgument(
            f"IN and OUT are the same file, {args.output}; only --state-dtype works in place"
        )
    if not (in_place or args.force):
        refuse_to_replace(output)
    return str(target)


def _widened(checkpoint: Checkpoint, source: str) -> Checkpoint:
    """Only a plain file's tensors become parameters: a checkpoint says what is frozen."""
    frozen = {name: widen(array) for name, array in checkpoint.frozen.items()}
    if source != "safetensors":
        return replace(checkpoint, frozen=frozen)
    params = {name: frozen.pop(name) for name in [*frozen] if frozen[name].dtype == "float32"}
    return replace(checkpoint, params=checkpoint.params | params, frozen=frozen)


def _notes(checkpoint: Checkpoint, source: str, target: str) -> Iterator[str]:
    """What changes its meaning on the way to or from plain weights."""
    frozen = [dtype_name(array.dtype) for array in checkpoint.frozen.values()]
    if source == "safetensors" != target and any(name.endswith("float16") for name in frozen):
        yield "16-bit floats are stored as frozen tensors; --float32 makes them parameters"
    if target == "safetensors" and "float32" in frozen:
        yield "plain weights do not record which tensors are frozen"
    if target == "safetensors" and not all(type(v) is str for v in checkpoint.properties.values()):
        yield "the properties become text"
    if target == "safetensors" and names_no_framework(checkpoint.properties):
        yield f"loaders reserve the property 'format', so it becomes {RENAMED_FORMAT!r}"


def run(args: argparse.Namespace) -> tuple[dict[str, Any], str]:
    source = format_of(args.input)
    target = _target(args, source)
    weights_only = args.weights_only or target == "safetensors"
    notes = []
    with as_private_as(args.input), warnings.catch_warnings(record=True) as losses:
        warnings.simplefilter("always")
        checkpoint = (FORMATS[source].weights if weights_only else FORMATS[source].load)(args.input)
        if checkpoint.groups and weights_only:
            checkpoint = replace(checkpoint, groups=[], algorithm=None, max_grad_norm=None)
            notes.append("the optimizer's state and settings are left out")
        if args.float32:
            checkpoint = _widened(checkpoint, source)
        if args.state_dtype:
            checkpoint = checkpoint.with_state_dtype(args.state_dtype)
        FORMATS[target].save(checkpoint, args.output)
    notes += [*_notes(checkpoint, source, target), *dict.fromkeys(str(w.message) for w in losses)]
    data = {"input": args.input, "output": args.output, "from": source, "to": target}
    ends = (args.input, source), (args.output, target)
    line = " -> ".join(f"{format_name(path)} ({FORMATS[kind].title})" for path, kind in ends)
    return {**data, "notes": notes}, "\n".join(
        [line, *(f"note: {escaped(note)}" for note in notes)]
    )
