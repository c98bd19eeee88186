"""Convert between firmstep checkpoints, ONNX Runtime's, and plain safetensors weights."""

import argparse
import os
import warnings
from dataclasses import replace
from typing import Any

from .._errors import InvalidArgument
from .._files import expand
from .._settings import CODECS
from ._formats import FORMATS, format_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("input", metavar="IN")
    parser.add_argument("output", metavar="OUT")
    parser.add_argument(
        "--to",
        choices=FORMATS,
        help="by default, safetensors for an OUT that ends in .safetensors, ort for a firmstep IN "
        "and an OUT that ends in .ckpt or .ort or has no extension, and otherwise firmstep",
    )
    parser.add_argument("--state-dtype", choices=CODECS, help="round or widen the moments")
    parser.add_argument("--weights-only", action="store_true", help="leave the optimizer out")


def _default_target(source: str, output: str) -> str:
    extension = os.path.splitext(output)[1].lower()
    if extension == ".safetensors" and source != "safetensors":
        return "safetensors"
    return "ort" if source == "firmstep" and extension in (".ckpt", ".ort", "") else "firmstep"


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
    return str(target)


def run(args: argparse.Namespace) -> tuple[dict[str, Any], str]:
    source = format_of(args.input)
    target = _target(args, source)
    checkpoint = FORMATS[source].load(args.input)
    notes = []
    if checkpoint.groups and (args.weights_only or target == "safetensors"):
        checkpoint = replace(checkpoint, groups=[], algorithm=None, max_grad_norm=None)
        notes.append("the optimizer's state and settings are left out")
    if args.state_dtype:
        checkpoint = checkpoint.with_state_dtype(args.state_dtype)
    with warnings.catch_warnings(record=True) as losses:
        warnings.simplefilter("always")
        FORMATS[target].save(checkpoint, args.output)
    notes += [str(loss.message) for loss in losses]
    data = {"input": args.input, "output": args.output, "from": source, "to": target}
    line = f"{args.input} ({FORMATS[source].title}) -> {args.output} ({FORMATS[target].title})"
    return {**data, "notes": notes}, "\n".join([line, *(f"note: {note}" for note in notes)])
