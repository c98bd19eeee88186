"""Check a program, a checkpoint or a safetensors file, and show what it holds."""

import argparse
import math
import os
import warnings
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from .._base.files import expand
from .._base.sizes import format_size
from .._base.tensors import Array, dtype_name, format_name
from .._formats.checkpoint.model import Checkpoint, GroupRecord
from .._formats.kinds import PROGRAM
from .._formats.source import opened
from .._schedules import Schedule
from .._settings import ALGORITHMS
from ._formats import FORMATS, format_of
from ._output import escaped, tensor_lines


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE")


def run(args: argparse.Namespace) -> tuple[dict[str, Any], str]:
    with opened(args.file) as source:
        is_program = source.kind() == PROGRAM
    if is_program:
        from .._engine.program import load_program  # a checkpoint needs nothing of the engine
        from ._describe import describe

        return describe(load_program(args.file), args.file)
    kind = format_of(args.file)
    with warnings.catch_warnings(record=True) as doubts:
        warnings.simplefilter("always")
        checkpoint = FORMATS[kind].outline(args.file)
    notes = [str(doubt.message) for doubt in doubts]
    size = os.path.getsize(expand(args.file))
    data = {
        "file": args.file,
        "format": kind,
        "bytes": size,
        "nominal": checkpoint.nominal,
        "algorithm": checkpoint.algorithm,
        "state_dtype": checkpoint.state_dtype if checkpoint.groups else None,
        "max_grad_norm": _plain(checkpoint.max_grad_norm),
        "groups": [_group_data(group) for group in checkpoint.groups],
        "params": _tensor_data(checkpoint.params, checkpoint.nominal),
        "frozen": _tensor_data(checkpoint.frozen, checkpoint.nominal),
        "properties": {name: _plain(value) for name, value in checkpoint.properties.items()},
        "notes": notes,
    }
    title = f"{format_name(args.file)}: {FORMATS[kind].title}, {format_size(size)}"
    title += ", checksums correct" * (kind == "firmstep") + ", nominal" * checkpoint.nominal
    return data, "\n".join(
        [title, *(f"note: {escaped(note)}" for note in notes), *_lines(checkpoint)]
    )


def _plain(value: Any) -> Any:
    """As JSON can hold it, which has no NaN or infinity."""
    if isinstance(value, Schedule):
        return {"kind": type(value).__name__, **asdict(value)}
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _settings(group: GroupRecord) -> dict[str, Any]:
    return {"initial_lr": group.initial_lr, "lr": group.lr, **(group.settings or {})}


def _group_data(group: GroupRecord) -> dict[str, Any]:
    settings = {key: _plain(value) for key, value in _settings(group).items()}
    return {
        "name": group.name,
        "step_count": group.step_count,
        **settings,
        "params": [*group.state],
    }


def _tensor_data(tensors: dict[str, Array], nominal: bool) -> dict[str, Any]:
    return {
        name: {"dtype": dtype_name(array.dtype), "shape": None if nominal else array.shape}
        for name, array in tensors.items()
    }


def _lines(checkpoint: Checkpoint) -> Iterator[str]:
    if checkpoint.algorithm:
        yield (
            f"{ALGORITHMS[checkpoint.algorithm].title} with {checkpoint.state_dtype} state, "
            f"max_grad_norm={checkpoint.max_grad_norm}"
        )
    for group in checkpoint.groups:
        yield f"\n{format_name(group.name)}: step {group.step_count:,}"
        known = {key: value for key, value in _settings(group).items() if value is not None}
        yield from (f"  {key} = {value}" for key, value in known.items())
    for title, tensors in (("parameters", checkpoint.params), ("frozen", checkpoint.frozen)):
        yield from tensor_lines(title, _tensor_data(tensors, checkpoint.nominal))
    if checkpoint.properties:
        yield "\nproperties:"
    yield from (
        f"  {format_name(name)} = {value!r}" for name, value in checkpoint.properties.items()
    )
