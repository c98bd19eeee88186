"""Opens a .fprog file, or compiles an ONNX model, as the options say."""

import argparse
import re
from pathlib import Path
from typing import Any

import numpy as np

from .._base.arguments import at_least
from .._base.errors import InvalidArgument, InvalidExternalData
from .._base.files import reading
from .._base.tensors import Array
from .._engine.program import Program, load_program
from .._formats import kinds
from .._formats.schema import KEY, Schema
from .._settings import ALGORITHMS, CODECS
from ._options import given, refuse_options

SIZING = "optimizer", "state_dtype", "accumulate", "momentum"
"""The settings that a program is planned for, and that a session may change."""
_COMPILING = "loss", "input_shape", "train", "freeze", "frozen_dtype"
_LOSSES = "cross_entropy", "binary_cross_entropy", "mse", "l1"
_BATCH_SIZE = 32


def _shape(text: str) -> tuple[int, ...]:
    if not re.fullmatch(r"[1-9]\d*([,x][1-9]\d*)*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not like 3,32,32")
    return tuple(map(int, re.split("[,x]", text)))


def add_model_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the model").add_argument
    add("--loss", choices=_LOSSES, help="needed for an ONNX model that firmstep has not trained")
    add(
        "--input-shape",
        type=_shape,
        action="append",
        metavar="SIZES",
        help="one example's shape, such as 3,32,32, if an ONNX model leaves it open; "
        "give it once for each input",
    )
    add("--threads", type=int, metavar="N", help="how many to use; results do not depend on it")


def add_plan_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("memory").add_argument
    add(
        "--budget",
        metavar="SIZE",
        help="a cap on weights, gradients, optimizer state and activations, such as 256KiB",
    )
    add("--batch-size", type=int, metavar="ROWS", help=f"default: the program's, or {_BATCH_SIZE}")
    patterns: dict[str, Any] = {"metavar": "PATTERN", "action": "append"}
    add("--train", **patterns, help="train only the weights that match, such as 'head*'")
    add("--freeze", **patterns, help="do not train those that match; both may be repeated")
    add("--frozen-dtype", choices=["float32", "int8"], help="int8 rounds large frozen weights")
    add("--optimizer", type=str.lower, choices=ALGORITHMS, help="default: adamw")
    add("--momentum", type=float, help="for sgd (default: 0)")
    add("--state-dtype", choices=CODECS, help="the optimizer state's type (default: float32)")
    add("--accumulate", type=int, metavar="BATCHES", help="batches in each step (default: 1)")


def kind_of_model(path: str) -> kinds.Kind | None:
    """A damaged file goes by its name, so that its own reader says what is wrong with it."""
    with reading(path) as file:
        kind = kinds.kind_of(file.read(kinds.OPENING_BYTES))
    named = {each.suffix: each for each in (kinds.PROGRAM, kinds.ONNX, kinds.PTE)}
    return kind or named.get(Path(path).suffix)


def wrong_model(path: str, wanted: str) -> InvalidExternalData:
    kind = kind_of_model(path)
    advice = kind.advice if kind and ".onnx" in kind.advice else "export the model to ONNX"
    if kind == kinds.PROGRAM:
        advice = "for a C folder, call firmstep.load_program(...).save_c_folder(...) in Python"
    elif kind == kinds.CHECKPOINT:
        advice = "give the model that `firmstep train` wrote"
    found = f", but {kind.title}" if kind else ""
    return InvalidExternalData(f"{path} is not {wanted}{found}; {advice}")


def schema_of(path: str) -> Schema:
    """Of a program or an ONNX model, which need not be compiled for it."""
    if kind_of_model(path) == kinds.PROGRAM:
        return load_program(path).schema
    from .._formats.onnx_file import OnnxFile

    return Schema.parse(OnnxFile(path).metadata.get(KEY), path)


def open_program(args: argparse.Namespace, needs_loss: bool = True) -> Program:
    kind = kind_of_model(args.model)
    if kind == kinds.ONNX:
        return _compile(args, needs_loss)
    if kind != kinds.PROGRAM:
        raise wrong_model(args.model, "an ONNX model or a firmstep program")
    refuse_compiling(args)
    return load_program(args.model)


def refuse_compiling(args: argparse.Namespace) -> None:
    refuse_options(args, _COMPILING, f"applies to an ONNX model, and {args.model} is compiled")


def _compile(args: argparse.Namespace, needs_loss: bool) -> Program:
    from .._compiler.compile import compile
    from .._compiler.from_onnx import read_signature

    signature = read_signature(args.model, args.input_shape or ())
    loss = args.loss or schema_of(args.model).loss
    if loss is None and signature.outputs[0].shape:  # a scalar is its own loss
        if needs_loss:
            raise InvalidArgument(f"give --loss, as one of {', '.join(_LOSSES)}")
        loss = "cross_entropy" if signature.classes or args.classes else "mse"

    options = given(args, "train", "freeze", "budget", "threads", "frozen_dtype", *SIZING)
    if "momentum" in options and options.get("optimizer") != "sgd":
        raise InvalidArgument("--momentum needs --optimizer sgd")
    size = given(args, "batch_size").get("batch_size", _BATCH_SIZE)
    example = _example(signature, at_least(1, "--batch-size", size), loss)
    return compile(args.model, example, loss=loss, **options)


def _example(signature: Any, rows: int, loss: str | None) -> list[Array]:
    """Only its shapes and types matter."""
    for port in signature.inputs:
        if not port.shape or None in port.shape[1:]:
            raise InvalidArgument(
                f"the model leaves the shape of its input {port.name!r} open; give --input-shape"
            )
    batch = [np.zeros((rows, *port.shape[1:]), port.dtype) for port in signature.inputs]
    sizes = list(signature.outputs[0].shape[1:])
    if loss != "cross_entropy":
        return [*batch, np.zeros((rows, *sizes), np.float32)] if loss else batch
    if sum(size > 1 for size in sizes) > 1:
        raise InvalidArgument(
            f"the model gives scores of the shape {tuple(sizes)} for each row, so it takes several "
            "labels; compile it in Python, with an example of them"
        )
    return [*batch, np.zeros((rows, *[1] * (len(sizes) - 1)), np.int64)]
