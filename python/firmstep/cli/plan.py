"""Show where the memory goes for a program, or for a model's optimizer, and what fits."""

import argparse
import math
from typing import Any

from .._base.budget import parse_budget
from .._base.errors import InvalidArgument
from .._base.patterns import matching
from .._base.sizes import format_size
from .._engine.program import load_program
from .._formats.kinds import PROGRAM
from .._optimizer.plan import Plan, choices, plan
from .._settings import ALGORITHMS, CODECS, make_hyper
from ..lowlevel import lib
from ._c_header import c_header
from ._describe import plan_data
from ._output import PICTURES, checked_output
from ._programs import kind_of_model
from ._shapes import Entry, read_shapes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", nargs="+", help="a .fprog, safetensors, ONNX or checkpoint file; or shards")
    add("--budget", metavar="SIZE", help="show what fits in this, such as 64MiB")
    patterns: dict[str, Any] = {"metavar": "PATTERN", "action": "append", "default": []}
    add("--train", **patterns, help="train only the names that match, such as '*lora_*'")
    add("--freeze", **patterns, help="leave out the names that match; both may be repeated")
    add("--algorithm", type=str.lower, choices=ALGORITHMS, default="adamw", help="default: adamw")
    add("--state-dtype", choices=CODECS, default="float32", help="default: float32")
    add("--amsgrad", action="store_true", help="for Adam and AdamW")
    add("--momentum", type=float, help="for SGD")
    add("--groups", type=int, default=1, metavar="N", help="how many parameter groups")
    add("--c-header", action="store_true", help="print a C header with the optimizer's exact size")
    add("--plot", metavar="FILE.png", help="draw a program's memory during one step")
    add("--force", action="store_true", help="replace the plot if it exists")


def run(args: argparse.Namespace) -> tuple[dict[str, Any], str]:
    budget = None if args.budget is None else parse_budget(args.budget)
    if len(args.model) == 1 and kind_of_model(args.model[0]) == PROGRAM:
        return _of_program(args, budget)
    if args.plot:
        raise InvalidArgument("--plot needs a .fprog file, from `firmstep compile`")
    model = read_shapes(args.model)
    shapes = {name: model[name].shape for name in _trainable(model, args.train, args.freeze)}
    need = _plan(shapes, args)
    data: dict[str, Any] = {
        "algorithm": need.algorithm,
        "state_dtype": need.state_dtype,
        "tensors": need.tensors,
        "weights": need.weights,
        "nbytes": need.nbytes,
        "state_bytes": need.state_bytes,
        "metadata_bytes": need.metadata_bytes,
        "fixed_bytes": need.fixed_bytes,
        "budget": budget,
        "fits": _fits(need.nbytes, budget),
        "choices": [
            {"choice": choice, "nbytes": nbytes, "fits": _fits(nbytes, budget)}
            for choice, nbytes in choices(need).items()
        ],
        "trainable": shapes,
    }
    if args.c_header:
        algorithm = ALGORITHMS[need.algorithm]
        moments = lib.fstep_moment_count(algorithm.cdata, make_hyper(algorithm, _settings(args)))
        header = c_header(need, shapes, args.groups, moments, budget)
        return {**data, "c_header": header}, header
    parts = [str(need), _beside(need, model, shapes), _choices(data["choices"])]
    if budget is not None:
        parts.append(_verdict(need.nbytes, budget))
    return data, "\n\n".join(parts)


def _of_program(args: argparse.Namespace, budget: int | None) -> tuple[dict[str, Any], str]:
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    for name in ("train", "freeze", "algorithm", "state_dtype", "amsgrad", "momentum", "groups"):
        if getattr(args, name) != parser.get_default(name):
            option = f"--{name.replace('_', '-')}"
            raise InvalidArgument(f"{option} cannot change a compiled program; compile it again")
    if args.c_header:
        raise InvalidArgument("a program's header is in its C folder: compile with --c-folder")
    plot = args.plot and checked_output("--plot", args.plot, PICTURES, args.force)
    program = load_program(args.model[0])
    if plot:
        program.plan.plot(plot)
    nbytes = program.plan.nbytes
    data = {**plan_data(program), "budget": budget, "fits": _fits(nbytes, budget)}
    verdict = [] if budget is None else [_verdict(nbytes, budget)]
    return data, "\n\n".join([str(program.plan), *verdict])


def _trainable(model: dict[str, Entry], train: list[str], freeze: list[str]) -> list[str]:
    floats = [name for name, entry in model.items() if entry.float_dtype]
    if not floats:
        raise InvalidArgument("the model has no floating-point tensors to train")
    wanted = matching(floats, train) if train else {n for n in floats if not model[n].frozen}
    wanted -= matching(floats, freeze)
    if not wanted:
        raise InvalidArgument("every tensor is frozen; choose some with --train")
    return [name for name in floats if name in wanted]


def _plan(shapes: dict[str, tuple[int, ...]], args: argparse.Namespace) -> Plan:
    if not 1 <= args.groups <= len(shapes):
        raise InvalidArgument(f"--groups must be from 1 to {len(shapes)}, the number of tensors")
    # A group costs the same whichever tensors it holds.
    groups = [{"params": shapes}] + [{"params": {}}] * (args.groups - 1)
    return plan(groups, args.algorithm, state_dtype=args.state_dtype, **_settings(args))


def _settings(args: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in ("amsgrad", "momentum") if (value := getattr(args, name))}


def _fits(nbytes: int, budget: int | None) -> bool | None:
    return None if budget is None else nbytes <= budget


def _beside(need: Plan, model: dict[str, Entry], shapes: dict[str, tuple[int, ...]]) -> str:
    size = format_size(4 * need.weights)
    lines = [f"Outside the budget: {size} of float32 parameters, and {size} of gradients."]
    if others := sorted({str(model[name].float_dtype) for name in shapes} - {"float32"}):
        lines.append(f"The tensors stored as {' or '.join(others)} must become float32 to train.")
    if left_out := [entry for name, entry in model.items() if name not in shapes]:
        values = sum(math.prod(entry.shape) for entry in left_out)
        lines.append(f"Not trained: {len(left_out):,} of the tensors, with {values:,} values.")
    return "\n".join(lines)


def _choices(rows: list[dict[str, Any]]) -> str:
    width = max(len(row["choice"]) for row in rows)
    marks = {None: "", True: "  fits", False: "  too large"}
    lines = [
        f"  {row['choice']:{width}}  {format_size(row['nbytes']):>10}{marks[row['fits']]}"
        for row in rows
    ]
    return "\n".join(["Choices", *lines])


def _verdict(nbytes: int, budget: int) -> str:
    gap = format_size(abs(budget - nbytes))
    if nbytes <= budget:
        return f"This plan fits in {format_size(budget)}, with {gap} to spare."
    return f"This plan does not fit in {format_size(budget)}: it needs {gap} more."
