"""Write a model's predictions for new data, as CSV."""

import argparse
import csv
import functools
import io
import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from .._base.errors import InvalidArgument
from .._base.files import as_private_as, replacing
from .._base.tensors import Array
from .._engine.classes import class_count, probabilities
from .._engine.image import Image
from .._formats.schema import Schema
from ._answers import likeliest_classes, outputs_for
from ._examples import Examples, add_data_arguments, read_examples
from ._output import checked_output, escaped, remark, same_file
from ._programs import add_model_arguments, open_program

Column = tuple[str, list[Any]]
"""A name, and a value for each example."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a .fprog or .onnx file")
    add_data_arguments(parser, labelled=False)
    add("--output", metavar="FILE.csv", help="default: the standard output")
    add("--force", action="store_true", help="replace the output if it exists")
    add_model_arguments(parser)


def run(args: argparse.Namespace) -> tuple[dict[str, Any], str]:
    if same_file(args.data, args.output):
        raise InvalidArgument(f"--output cannot replace the data, {args.data}")
    output = args.output and checked_output("--output", args.output, [".csv"], args.force)
    program = open_program(args, needs_loss=False)
    image, session = program.image, program.session(threads=args.threads)
    examples = read_examples(
        args.data, args, image, program.schema.overridden(args), labelled=False
    )
    remark(examples.summary)
    outputs = outputs_for(session, examples.arrays, examples.usable, not args.json)
    columns = [*_answers(image, examples.schema, outputs), *_places(examples)]
    if output:
        with as_private_as(args.data), replacing(output) as file:
            file.write(_csv(columns, str).encode(errors="backslashreplace"))
        count = len(examples.usable)
        data = {"output": str(output), "predictions": count}
        return data, escaped(f"wrote {count:,} predictions to {output}")
    if args.json:  # the result is large, so only the form that will be printed is made
        names, values = zip(*columns, strict=True)
        return {"columns": names, "rows": list(zip(*values, strict=True))}, ""
    return {}, _csv(columns, escaped).removesuffix("\n")


def _answers(image: Image, schema: Schema, parts: Iterable[Array]) -> list[Column]:
    if count := class_count(image):
        names = schema.classes or list(map(str, range(count)))
        classes, chances = likeliest_classes(image, parts)
        return [
            ((schema.label or ["class"])[0], [names[number] for number in classes.tolist()]),
            ("probability", chances.round(6).tolist()),
        ]
    outputs = np.concatenate(list(parts))
    if image.notes.get("loss") == "binary_cross_entropy":  # each output is a yes or no of its own
        outputs = probabilities(image, outputs.ravel())[:, 1].reshape(outputs.shape).round(6)
    names = schema.label or []
    if len(names) != outputs.shape[1]:
        names = [f"output_{number}" for number in range(outputs.shape[1])]
    # By way of text, so that a float32 0.1 does not become 0.10000000149011612.
    shortest = [list(map(float, map(str, column))) for column in outputs.T]
    return list(zip(names, shortest, strict=True))


def _places(examples: Examples) -> list[Column]:
    if examples.source_rows is None:
        return []
    first, last = examples.source_rows.T.tolist()
    return [("row", first)] if first == last else [("first_row", first), ("last_row", last)]


def _csv(columns: list[Column], printable: Callable[[str], str]) -> str:
    @functools.cache
    def cell(text: str) -> str:
        """A spreadsheet would run text that starts like a formula."""
        is_formula = re.match(r"\s*[-=+@]", text) and not re.fullmatch(r"[-+][\d.]+", text)
        return printable(f"'{text}" if is_formula else text)

    cells = [map(cell, values) if isinstance(values[0], str) else values for _, values in columns]
    file = io.StringIO()
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow(cell(name) for name, _ in columns)
    writer.writerows(zip(*cells, strict=True))
    return file.getvalue()
