"""Turns a table or a .npz file into the arrays that a program takes."""

import argparse
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._base.arguments import at_least
from .._base.errors import InvalidArgument
from .._base.files import reading
from .._base.tensors import Array
from .._engine.classes import class_count
from .._engine.image import Image, TensorInfo
from .._engine.inputs import Inputs
from .._formats.labels import Labels, class_name, encode, listed
from .._formats.npz import read_inputs
from .._formats.schema import Schema
from .._formats.table import Dialect, Table, in_order_of
from ..lowlevel import lib
from ._options import given, refuse_options
from ._output import escaped
from ._windows import of_one_class, windows

TABLE_OPTIONS = "label", "columns", "window", "stride", *Dialect._fields


class Examples(NamedTuple):
    arrays: list[Array]
    """One for each of the program's inputs. Windows are views of the table."""
    usable: Array
    """The indices of the examples to use. A window that spans two classes is left out."""
    schema: Schema
    summary: str
    source_rows: Array | None = None
    """Each example's first and last row in a table, from 1."""

    @property
    def classes(self) -> Array | None:
        return self.arrays[-1].ravel().astype(np.int64) if self.schema.classes else None


def add_data_arguments(parser: argparse.ArgumentParser, labelled: bool = True) -> None:
    parser.add_argument("data", metavar="DATA", help="a CSV, Parquet or .npz file")
    group = parser.add_argument_group(
        "the data", "A trained model remembers its label, classes, columns, window and stride."
    )
    add = group.add_argument
    if labelled:
        add(
            "--label",
            nargs="+",
            metavar="COLUMN",
            help="the column with the class, or those with the numbers to predict",
        )
    add(
        "--classes",
        nargs="+",
        metavar="NAME",
        help="the classes, in the order of the model's outputs (default: sorted)",
    )
    add(
        "--columns",
        nargs="+",
        metavar="NAME",
        help="the feature columns, or patterns such as 'acc_*'",
    )
    add("--window", type=int, metavar="ROWS", help="consecutive rows that make one example")
    add(
        "--stride", type=int, metavar="ROWS", help="how far apart windows start (default: --window)"
    )
    add("--skip", type=int, metavar="LINES", help="lines above the header of a CSV")
    add(
        "--encoding",
        type=str.lower,
        choices=["utf-8", "utf-16", "latin-1"],
        help="a CSV's encoding (default: utf-8)",
    )
    add("--decimal", choices=[".", ","], metavar="MARK", help="a comma, for numbers like 12,5")
    add("--inputs", nargs="+", metavar="NAME", help="the arrays of a .npz to use (default: all)")


def read_examples(
    path: str, args: argparse.Namespace, image: Image, schema: Schema, labelled: bool = True
) -> Examples:
    """`schema` has what is known of the data, and the result's has the rest too."""
    routine = lib.FSTEP_TRAINING if labelled else lib.FSTEP_PREDICTION
    inputs, count = Inputs(image, routine, only_used=not labelled).tensors, class_count(image)
    if schema.classes:
        _check_classes(schema.classes, count)
    with reading(path) as file:
        opening = file.read(4)
    if path.lower().endswith((".xlsx", ".xls", ".ods")):
        raise InvalidArgument(f"{path} is a workbook; save its sheet as CSV")
    if opening == b"PK\x03\x04" or path.endswith((".npz", ".npy")):
        refuse_options(args, TABLE_OPTIONS, f"applies to a table, and {path} holds arrays")
        return _from_arrays(path, args.inputs, inputs, count if labelled else None, schema)
    refuse_options(args, ["inputs"], "applies to a .npz file; give --columns")
    if len(inputs) > 1 + labelled:
        raise InvalidArgument(
            f"the model takes {len(inputs)} arrays, and a table gives one and its labels; "
            "save them with numpy.savez"
        )
    dialect = Dialect(**given(args, *Dialect._fields))
    at_least(0, "--skip", dialect.skip)
    return _from_table(Table(path, dialect), inputs, count, schema, args.columns)


def _check_classes(classes: Sequence[str], count: int | None) -> None:
    if not len(set(map(class_name, classes))) == len(classes) == count:
        raise InvalidArgument(
            f"the model has {count or 'no'} classes, so it cannot take the names {listed(classes)}"
        )


def _from_arrays(
    path: str, names: list[str] | None, inputs: list[TensorInfo], count: int | None, schema: Schema
) -> Examples:
    names, arrays = read_inputs(path, names, [tensor.sizes for tensor in inputs], bool(count))
    if len(lengths := {len(array) for array in arrays}) > 1 or 0 in lengths:
        raise InvalidArgument(f"the arrays of {path} need one length, not {[*map(len, arrays)]}")
    if count:
        # If the classes are named in words, numbers are their indices. Classes that are named by
        # numbers, such as 1 to 6, are looked up by name.
        values, in_words = arrays[-1].ravel(), any(map(str.isalpha, "".join(schema.classes or ())))
        if not (in_words and values.dtype.kind != "U" and np.isin(values, range(count)).all()):
            labels = Labels(values, lambda row: f"{path}, {names[-1]}[{row}]")
            values, classes = encode(labels, schema.classes, count)
            schema = schema._replace(classes=classes)
        arrays[-1] = values.reshape(arrays[-1].shape)
    summary = f"{len(arrays[0]):,} examples; inputs: {', '.join(names)}"
    return Examples(arrays, np.arange(len(arrays[0])), schema, escaped(summary))


def _from_table(
    table: Table,
    inputs: list[TensorInfo],
    count: int | None,
    schema: Schema,
    patterns: list[str] | None,
) -> Examples:
    label = _label_columns(table, inputs[1:], count, schema)
    not_features = label or [name for name in table.columns if name in (schema.label or ())]
    if patterns:
        columns = in_order_of(schema.columns or (), table.matching(patterns, not_features))
    elif schema.columns is None:
        columns = table.features(not_features)
    else:
        columns = list(map(table.find, schema.columns))
    window = 1 if schema.window is None else at_least(1, "--window", schema.window)
    stride = window if schema.stride is None else at_least(1, "--stride", schema.stride)
    _check_features(table, columns, label, window, inputs[0].sizes[1:])

    if count:
        numbers, labels, rows = table.read(columns, *label)
    else:
        numbers, labels, rows = table.read(columns + label)
    if len(rows) < window:
        raise InvalidArgument(f"{table.path} has {len(rows):,} rows, too few for one window")
    arrays = [windows(numbers[:, : len(columns)], window, stride, inputs[0].sizes[1:])]
    starts = np.arange(len(arrays[0])) * stride
    usable, targets = np.arange(len(starts)), numbers[:, len(columns) :]
    if count and labels:
        targets, classes = encode(labels, schema.classes, count)
        usable, schema = of_one_class(targets, starts, window), schema._replace(classes=classes)
    if label:
        arrays.append(targets[starts + window - 1].reshape(-1, *inputs[1].sizes[1:]))
    if not usable.size:
        raise InvalidArgument(f"every window of {table.path} spans two classes")

    summary = f"{len(usable):,} {'windows' if window > 1 else 'examples'} of {listed(columns)}"
    if mixed := len(starts) - len(usable):
        summary += f"; left out {mixed:,} that span two classes"
    schema = schema._replace(columns=columns, label=label or schema.label)
    source_rows = np.stack([rows[starts], rows[starts + window - 1]], axis=1)
    return Examples(arrays, usable, schema, summary, source_rows)


def _label_columns(
    table: Table, targets: list[TensorInfo], count: int | None, schema: Schema
) -> list[str]:
    if not targets:
        return []
    if not schema.label:
        raise InvalidArgument(f"give --label, as one of the columns {listed(table.columns)}")
    wanted = 1 if count else math.prod(targets[0].sizes[1:])
    if len(schema.label) != wanted:
        raise InvalidArgument(
            f"the model learns {wanted:,} value{'s' * (wanted > 1)} for each example, "
            f"but --label names {len(schema.label)}"
        )
    return list(map(table.find, schema.label))


def _check_features(
    table: Table, columns: list[str], label: list[str], window: int, shape: tuple[int, ...]
) -> None:
    if both := set(columns) & set(label):
        raise InvalidArgument(f"{min(both)!r} is the label, so it cannot be a feature too")
    if window * len(columns) != math.prod(shape):
        rows = f"{window:,} rows of " * (window > 1)
        advice = "choose them with --columns"
        if window == 1 and columns and math.prod(shape) % len(columns) == 0:
            advice += f", or give --window {math.prod(shape) // len(columns)}"
        raise InvalidArgument(
            f"the model takes {math.prod(shape):,} values for each example, in the shape {shape}, "
            f"but {table.path} gives {rows}{len(columns):,} columns ({listed(columns)}); {advice}"
        )
