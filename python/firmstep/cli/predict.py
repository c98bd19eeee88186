"""Write a model's predictions for new data, as CSV."""

import argparse
import csv
import io
import re
from typing import Any

import numpy as np

from .._base.errors import InvalidArgument
from .._base.files import as_private_as, replacing
from .._base.tensors import Array
from .._engine.classes import class_count, probabilities
from .._engine.image import Image
from .._formats.schema import Schema
from ._answers import outputs_for
from ._examples import Examples, add_data_arguments, read_examples
from ._output import checked_output, escaped, remark, same_file
from ._programs import add_model_arguments, open_program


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
    names, rows = [name for name, _ in columns], list(zip(*(c for _, c in columns), strict=True))
    if not output:
        text = "" if args.json else _csv(names, rows, escaped).removesuffix("\n")
        return {"columns": names, "rows": rows}, text
    with as_private_as(args.data), replacing(output) as file:
        file.write(_csv(names, rows, str).encode(errors="backslashreplace"))
    data = {"output": str(output), "predictions": len(rows)}
    return data, escaped(f"wrote {len(rows):,} predictions to {output}")


def _answers(image: Image, schema: Schema, outputs: Array) -> list[tuple[str, list[Any]]]:
    if count := class_count(image):
        names, chances = (
            schema.classes or list(map(str, range(count))),
            probabilities(image, outputs),
        )
        return [
            ((schema.label or ["class"])[0], [names[n] for n in chances.argmax(axis=1).tolist()]),
            ("probability", chances.max(axis=1).round(6).tolist()),
        ]
    if image.notes.get("loss") == "binary_cross_entropy":  # each output is a yes or no of its own
        outputs = probabilities(image, outputs.ravel())[:, 1].reshape(outputs.shape).round(6)
    names = schema.label or []
    if len(names) != outputs.shape[1]:
        names = [f"output_{number}" for number in range(outputs.shape[1])]
    shortest = outputs.astype(str).astype(np.float64)  # 0.1, and not 0.10000000149011612
    return list(zip(names, shortest.T.tolist(), strict=True))


def _places(examples: Examples) -> list[tuple[str, list[Any]]]:
    if examples.source_rows is None:
        return []
    first, last = examples.source_rows.T.tolist()
    return [("row", first)] if first == last else [("first_row", first), ("last_row", last)]


def _csv(names: list[str], rows: list[tuple[Any, ...]], printable: Any) -> str:
    def cell(value: Any) -> Any:
        """A spreadsheet would run text that starts like a formula."""
        if not isinstance(value, str):
            return value
        is_formula = re.match(r"\s*[-=+@]", value) and not re.fullmatch(r"[-+][\d.]+", value)
        return printable(f"'{value}" if is_formula else value)

    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerows(map(cell, row) for row in [names, *rows])
    return text.getvalue()
