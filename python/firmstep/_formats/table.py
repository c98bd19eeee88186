"""Reads columns of numbers and labels from a CSV or Parquet file, through DuckDB."""

import glob
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import numpy as np

from .._base.errors import InvalidArgument, InvalidExternalData
from .._base.files import expand, reading
from .._base.tensors import Array
from .kinds import GZIP, OPENING_BYTES, PARQUET, kind_of
from .labels import Labels, listed

# DuckDB must not download extensions, or spill the user's data into the working folder.
_SETTINGS: Any = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "temp_directory": "",
}
# DuckDB finds the separator. Left to guess the rest, it drops rows that start with #, skips
# those above a ragged one, and takes columns from the names of folders.
_CSV = """read_csv($path, header = true, all_varchar = true, null_padding = true, comment = '',
    quote = '"', escape = '"', encoding = $encoding, hive_partitioning = false {skip})"""
_PARQUET = "read_parquet($path, hive_partitioning = false)"
_CAUSES = {  # by the words of DuckDB's error
    "Invalid unicode": "it is not UTF-8; save it as that, or give --encoding",
    "quoted new lines": "a cell holds a line break, or a quote is not closed",
    "when sniffing": "it is no table, or it mixes two kinds of line end; save it again as CSV",
}
_DATE_OR_TIME = re.compile(r"\d{1,4}([-/. ])(\d\d?|[^\W\d]{3,})\1\d{2,4}\b|\d{4}-\d\d-|\d\d?:\d\d")
_HEAD = 100  # rows that tell what a column is for
_FEWEST_SUMMED = 8  # rows; above fewer, one may be the sum of the others by chance


class Dialect(NamedTuple):
    """What a CSV file does not say about itself."""

    skip: int = 0
    encoding: str = "utf-8"
    decimal: str = "."


class Rows(NamedTuple):
    numbers: Array
    """A float32 matrix."""
    labels: Labels | None
    places: Array
    """Each one's number in the file."""


class Table:
    """Columns are found by name, whatever its case. Rows count from 1, below the header."""

    def __init__(self, path: str, dialect: Dialect) -> None:
        import duckdb

        self.path, self._decimal = path, dialect.decimal
        with reading(path) as file:
            kind = kind_of(file.read(OPENING_BYTES))
        if kind not in (None, PARQUET, GZIP):
            raise InvalidExternalData(f"{path} is {kind.title}; give a CSV, Parquet or .npz file")
        # With `skip`, even 0, DuckDB reads a file that has a ragged row as a single column.
        skip = f", skip = {dialect.skip:d}" if dialect.skip else ""
        self._source = _PARQUET if kind == PARQUET else _CSV.format(skip=skip)
        self._arguments: dict[str, Any] = {"path": glob.escape(os.path.abspath(expand(path)))}
        if kind != PARQUET:
            self._arguments["encoding"] = dialect.encoding
        self._database = duckdb.connect(config=_SETTINGS)
        self._database.execute("SET enable_progress_bar = false")
        # A plain scan needs no optimizer, whose time grows with the square of the columns.
        self._database.execute("PRAGMA disable_optimizer")
        head = self._select(["COLUMNS(*)::VARCHAR"], f"LIMIT {_HEAD}")
        self._head = {name: [*filter(None, map(_text, cells))] for name, cells in head.items()}
        self.columns = list(head)
        if not any(self._head.values()):
            raise InvalidExternalData(f"{path} has no rows below its header")
        # DuckDB names the fields that a row has beyond the header's.
        self._beyond: list[str] = []
        while re.fullmatch(f"column0*{len(self.columns) - 1}", self.columns[-1]):
            self._beyond.append(self.columns.pop())
            if not self.columns:
                raise InvalidExternalData(f"{path} has no header that names its columns")
        self._by_key = {_key(name): name for name in reversed(self.columns)}
        if kind != PARQUET and any(re.search(r"_\d+$", name) for name in self.columns):
            self._refuse_repeated_names()

    def _refuse_repeated_names(self) -> None:
        """DuckDB would call a second `x` `x_1`, and a second label could pass for a feature."""
        header = self._select(
            ["*"], "LIMIT 1", self._source.replace("header = true", "header = false")
        )
        names = Counter(_key(name) for cells in header.values() if (name := _text(cells[0])))
        if repeated := [name for name, count in names.items() if count > 1]:
            raise InvalidExternalData(
                f"{self.path} has two columns called {repeated[0]!r}; rename one"
            )

    def _select(
        self, expressions: Sequence[str], rest: str = "", source: str = ""
    ) -> dict[str, Any]:
        import duckdb

        query = f"SELECT {', '.join(expressions)} FROM {source or self._source} {rest}"
        try:
            return dict(self._database.execute(query, self._arguments).fetchnumpy())
        except (duckdb.Error, UnicodeError) as error:
            raise InvalidExternalData(f"cannot read {self.path}{_explained(str(error))}") from None

    def find(self, name: str) -> str:
        if found := name if name in self.columns else self._by_key.get(_key(name)):
            return found
        raise InvalidArgument(
            f"{self.path} has no column {name!r}: its header has {listed(self.columns)}. "
            "Give --skip if the names are on a later line, and see that no row has more fields"
        )

    def matching(self, patterns: Sequence[str], labels: Sequence[str]) -> list[str]:
        """In the order of the patterns. Only a whole name matches one of the labels."""
        keys = {name: _key(name) for name in self.columns if name not in labels}
        found = []
        for pattern in patterns:
            if pattern in self.columns:
                found.append(pattern)
                continue
            matches = [name for name, key in keys.items() if fnmatchcase(key, _key(pattern))]
            found += matches or [self.find(pattern)]
        return found

    def features(self, labels: Sequence[str]) -> list[str]:
        """All the columns but the labels, those that start empty, and dates or times."""
        names = [name for name in self.columns if name not in labels and self._head[name]]
        if all(re.fullmatch(r"[-+.\d][-+._\de]*", name) for name in names) and any(
            name != str(number) for number, name in enumerate(names)
        ):
            raise InvalidExternalData(f"{self.path} starts with numbers; add a header of names")
        return [name for name in names if not _DATE_OR_TIME.match(self._head[name][0])]

    def read(self, numbers: Sequence[str], label: str | None = None) -> Rows:
        """Only a row with nothing at all in it is left out."""
        # Spreadsheets put "Total" in the first column. As a number or a label it is refused later.
        first = "NULL" if self.columns[0] in (*numbers, label) else _quoted(self.columns[0])
        found = self._select(
            [
                f"coalesce({first}::VARCHAR ILIKE '%total', false) AS total",
                *(f"{self._as_number(name)} AS n{i}" for i, name in enumerate(numbers)),
                f"{_quoted(label) if label else 'NULL'}::VARCHAR AS label",
                f"{_any_filled(self.columns)} AS filled",
                f"{_any_filled(self._beyond)} AS too_long",
            ]
        )
        if (too_long := np.flatnonzero(found["too_long"])).size:
            raise InvalidExternalData(
                f"{self._place(too_long[0])}: it has more fields than the header has names"
            )
        rows = np.flatnonzero(found["filled"])
        matrix = np.empty((len(rows), len(numbers)), np.float32)
        for index in range(len(numbers)):
            matrix[:, index] = found.pop(f"n{index}")[rows]
        if not (finite := np.isfinite(matrix)).all():
            row, index = divmod(int(finite.argmin()), len(numbers))
            raise self._bad_number(rows[row], numbers[index])
        totals = rows[-1:] if _ends_in_total(matrix) else np.flatnonzero(found["total"])
        if totals.size:
            raise InvalidExternalData(
                f"{self._place(totals[0])}: it holds the totals of the rows above; remove it"
            )
        if label is None:
            return Rows(matrix, None, rows + 1)
        texts = np.ma.filled(found["label"], "")[rows]
        return Rows(matrix, Labels(texts, lambda row: self._place(rows[row], label)), rows + 1)

    def _as_number(self, name: str) -> str:
        """With the marks swapped, 1.234 among decimal commas is refused rather than misread."""
        cell = _quoted(name)
        if self._decimal == ",":
            cell = f"translate({cell}::VARCHAR, ',.', '.,')"
        with_hyphen = f"replace({cell}::VARCHAR, '\N{MINUS SIGN}', '-')"
        return (
            f"coalesce(TRY_CAST({cell} AS FLOAT), TRY_CAST({with_hyphen} AS FLOAT), 'NaN'::FLOAT)"
        )

    def _place(self, row: int, column: str | None = None) -> str:
        return f"{self.path}, data row {row + 1}" + f", column {column!r}" * (column is not None)

    def _bad_number(self, row: int, column: str) -> InvalidExternalData:
        cell = self._select([f"{_quoted(column)}::VARCHAR AS cell"], f"LIMIT 1 OFFSET {row}")
        if not (text := _text(cell["cell"][0])):
            cause = "the value is missing; fill it in, or remove the row"
        elif re.fullmatch(r"-?[\d.\s]*,[\d,.]+", text):
            cause = f"{text!r} is ambiguous; give --decimal , or remove the thousands separators"
        else:
            cause = f"{text[:60]!r} is not a finite number"
            cause += "; mend it, or choose other --columns" * (not row)
        return InvalidExternalData(f"{self._place(row, column)}: {cause}")


def _explained(error: str) -> str:
    """DuckDB's message ends in advice about options that our users lack."""
    line = re.search(r"Error on Line: (\d+)", error)
    lines = re.split(r"\n\s*(?:Possible|file =)", error)[0].strip().split("\n")
    cause = next((text for words, text in _CAUSES.items() if words in error), lines[-1][:200])
    return f", line {line[1]}: {cause}" if line else f": {cause}"


def _text(cell: object) -> str:
    return cell.strip() if isinstance(cell, str) else ""


def in_order_of(known: Sequence[str], columns: list[str]) -> list[str]:
    """The columns that a model was trained on go in the order that it learned. Others stay."""
    if sorted(map(_key, columns)) != sorted(map(_key, known)):
        return columns
    keys = list(map(_key, known))
    return sorted(columns, key=lambda name: keys.index(_key(name)))


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name).strip().casefold()


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _any_filled(columns: Sequence[str]) -> str:
    cells = [f"nullif(trim({_quoted(name)}::VARCHAR), '')" for name in columns]
    return f"coalesce({', '.join(cells) or 'NULL'}) IS NOT NULL"


def _ends_in_total(matrix: Array) -> bool:
    """Whatever the row is called. A spreadsheet may have rounded the sums."""
    if len(matrix) <= _FEWEST_SUMMED:
        return False
    sums = matrix[:-1].sum(axis=0, dtype=np.float64)
    return bool((np.abs(sums) > 1).any()) and np.allclose(matrix[-1], sums, rtol=1e-3, atol=0.05)
