"""Compile an ONNX model into a program that trains inside a budget."""

import argparse
from pathlib import Path
from typing import Any

from .._base.files import as_private_as
from .._formats import kinds
from ._describe import plan_data
from ._output import checked_output, escaped
from ._programs import (
    add_model_arguments,
    add_plan_arguments,
    kind_of_model,
    open_program,
    wrong_model,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL.onnx")
    add("--output", metavar="FILE.fprog", help="default: beside the model")
    add("--c-folder", metavar="DIR", help="also write it as C for firmware, planned for one core")
    add("--force", action="store_true", help="replace the output if it exists")
    add_model_arguments(parser)
    add_plan_arguments(parser)


def run(args: argparse.Namespace) -> tuple[dict[str, Any], str]:
    if kind_of_model(args.model) != kinds.ONNX:
        raise wrong_model(args.model, "an ONNX model")
    path = args.output or Path(args.model).with_suffix(".fprog")
    output = checked_output("--output", path, [kinds.PROGRAM], args.force)
    if args.c_folder and args.threads is None:
        args.threads = 1
    program = open_program(args)
    with as_private_as(args.model):
        if args.c_folder:
            program.save_c_folder(args.c_folder)
        program.save(output)
    data = {"output": str(output), **plan_data(program)}
    written = " and ".join(escaped(str(name)) for name in (output, args.c_folder) if name)
    return data, f"{program.plan}\n\nwrote {written}"
