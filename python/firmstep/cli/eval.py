"""Measure a model on labelled data: its loss, its accuracy, and which classes it confuses."""

import argparse
from typing import Any

import numpy as np

from .._engine.inputs import Inputs
from .._session.batches import Subset
from .._session.validation import Validation
from ..lowlevel import lib
from ._answers import likeliest_classes, outputs_for
from ._examples import add_data_arguments, read_examples
from ._output import escaped, finite, remark
from ._programs import add_model_arguments, open_program

_MOST_IN_A_TABLE = 30  # classes; more would fit no screen


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a .fprog or .onnx file")
    add_data_arguments(parser)
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> tuple[dict[str, Any], str]:
    program = open_program(args)
    image, session = program.image, program.session(threads=args.threads)
    examples = read_examples(args.data, args, image, program.schema.overridden(args))
    remark(examples.summary)
    usable, names = examples.usable, examples.schema.classes
    validation = Validation(session, Subset(examples.arrays, usable), epochs=1, size=None)
    loss, _ = validation.measure(epoch=0, with_accuracy=False)
    data: dict[str, Any] = {"examples": len(usable), "loss": finite(loss)}
    lines = [f"loss {loss:.4g}"]
    if names and examples.classes is not None:
        read = Inputs(image, lib.FSTEP_PREDICTION, only_used=True).numbers
        arrays = [examples.arrays[number] for number in read]
        outputs = outputs_for(session, arrays, usable, not args.json)
        actual, (predicted, _) = examples.classes[usable], likeliest_classes(image, outputs)
        correct = int((actual == predicted).sum())
        confusion = np.zeros((len(names), len(names)), np.int64)
        np.add.at(confusion, (actual, predicted), 1)
        data |= {"accuracy": correct / len(usable), "classes": names}
        data["confusion"] = confusion.tolist()
        lines.append(f"accuracy {data['accuracy']:.1%} ({correct:,} of {len(usable):,})\n")
        lines += _table(list(map(escaped, names)), data["confusion"])
    return data, "\n".join(lines)


def _table(names: list[str], confusion: list[list[int]]) -> list[str]:
    """A row for each true class, and a column for each predicted one."""
    shown = len(names) if len(names) <= _MOST_IN_A_TABLE else 0
    rows = [["true \\ predicted" if shown else "true", *names[:shown], "right"]]
    for number, (name, counts) in enumerate(zip(names, confusion, strict=True)):
        right = f"{counts[number] / sum(counts):.1%}" if sum(counts) else "-"
        rows.append([name, *map(str, counts[:shown]), right])
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]
