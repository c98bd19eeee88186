"""A table gives the clean file's numbers, or an error with the row, the column and the cause."""

import gzip
import unicodedata
from pathlib import Path

import duckdb
import numpy as np
import pytest

import firmstep
from commands.models import HEADER, sensor_log, write_csv
from firmstep._formats.labels import Labels, encode
from firmstep._formats.table import Dialect, Table

LOG = sensor_log()
TEXT = "".join(",".join(map(str, row)) + "\n" for row in [HEADER, *LOG])


def read(path, **dialect):
    table = Table(str(path), Dialect(**dialect))
    label = table.find("activity")
    numbers, labels, _ = table.read(table.features([label]), label)
    return numbers, *encode(labels, None, 3)


def assert_is_the_log(path, **dialect):
    numbers, labels, classes = read(path, **dialect)
    np.testing.assert_array_equal(numbers, np.array([row[1:4] for row in LOG], np.float32))
    assert [classes[label] for label in labels] == [row[4] for row in LOG]


def with_line(number, line):
    lines = TEXT.splitlines()
    return "\n".join([*lines[:number], line, *lines[number:]])


@pytest.mark.parametrize(
    "text",
    [
        TEXT,
        "\ufeff" + TEXT.replace("\n", "\r\n"),
        TEXT.replace(",", ";"),
        TEXT.replace(",", "\t"),
        TEXT.replace(",", ", "),
        TEXT.replace("\n", ",\n"),
        TEXT.replace("activity", "Activity "),
        TEXT.replace(",-", ",\N{MINUS SIGN}"),
        TEXT.replace("2024-03-01", "1/3/2024"),
        TEXT.replace("2024-03-01", "1 Mar 2024"),
        TEXT.replace("2024-03-01 ", "2024-03-01T"),
        TEXT.replace("café", unicodedata.normalize("NFD", "café"), 1),
        with_line(5, "   ") + "\n,,,,\n\n",
    ],
    ids=lambda text: "",
)
def test_ordinary_spellings_give_the_same_numbers(text):
    Path("t.csv").write_bytes(text.encode())
    assert_is_the_log("t.csv")


def test_options_read_what_a_file_does_not_say_about_itself():
    text = "Report\n\n" + TEXT.replace(",", ";").replace(".", ",")
    Path("t.csv").write_text(text, "latin-1")
    assert_is_the_log("t.csv", skip=2, encoding="latin-1", decimal=",")
    Path("t.csv").write_text(TEXT.replace(",", "\t"), "utf-16")
    assert_is_the_log("t.csv", encoding="utf-16")
    with pytest.raises(firmstep.InvalidExternalData, match=r"data row 1, column 'ax'"):
        read("log.csv", decimal=",")


def test_parquet_and_gzip():
    duckdb.connect().execute("COPY (FROM 'log.csv') TO 'log.parquet'")
    assert_is_the_log("log.parquet")
    Path("log.csv.gz").write_bytes(gzip.compress(TEXT.encode()))
    assert_is_the_log("log.csv.gz")


def test_a_path_is_no_pattern_and_gives_no_column():
    folder = Path("activity=sit")
    folder.mkdir()
    write_csv(folder / "it's [1]*.csv", LOG)
    write_csv(folder / "it's 1.csv", sensor_log(1))
    assert_is_the_log(folder / "it's [1]*.csv")


def test_a_name_is_no_sql():
    write_csv("t.csv", LOG, ["time", 'a"), 1 AS x --', "$path", "*", "activity"])
    assert_is_the_log("t.csv")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("t,1,,3,sit", "data row 40, column 'ay': the value is missing"),
        ("t,1,2", "data row 40, column 'az': the value is missing"),
        ("t,,,,", "data row 40, column 'ax': the value is missing"),
        ("#t,#N/A,2,3,sit", "data row 40, column 'ax': '#N/A' is not a finite number"),
        ("t,1,NaN,3,sit", "data row 40, column 'ay': 'NaN' is not a finite number"),
        ("t,1,1e300,3,sit", "data row 40, column 'ay': '1e300' is not a finite number"),
        ('t,1,2,"1,013",sit', "data row 40, column 'az': '1,013' is ambiguous"),
        ("t,1,2,1,013,sit", "data row 40: it has more fields than the header"),
        ("Subtotal,1,2,3,sit", "data row 40: it holds the totals"),
        ("t,1,2,3,", "data row 40, column 'activity': the label is missing"),
        ("t,1,2,3,N/A", "data row 40, column 'activity': the label is missing"),
        ("t,1,2,3,Sit", "data row 40, column 'activity': 'Sit' looks like 'sit'"),
        ("t,1,2,3,swim", "data row 40, column 'activity': 'swim' is the rarest label"),
        ('"t\nu",1,2,3,sit', "line 41: a cell holds a line break"),
        ("t,1,2,3,sit\r", "it mixes two kinds of line end"),
    ],
)
def test_a_bad_row_is_named(line, message):
    Path("t.csv").write_bytes(with_line(40, line).encode())
    with pytest.raises(firmstep.Error, match=message):
        read("t.csv")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("t,1,2,1,013,sit", "line 30002: Expected Number of Columns: 5 Found: 6"),
        ('"t,1,2,3,sit', "line 30002: .*quote"),
        ("t,1,2,x,sit", "data row 30001, column 'az': 'x'"),
    ],
)
def test_a_bad_row_is_named_beyond_those_that_the_library_samples(line, message):
    rows = ["time,ax,ay,az,activity", *["10:00,1,2,3,sit"] * 30000, line, "10:00,1,2,3,walk"]
    Path("t.csv").write_text("\n".join(rows))
    with pytest.raises(firmstep.Error, match=message):
        read("t.csv")


def test_a_row_of_totals_is_refused_whatever_it_is_called():
    sums = np.sum([row[1:4] for row in LOG], axis=0).round(1)
    write_csv("t.csv", [*LOG, ["Summe", *sums, "sit"]])
    with pytest.raises(firmstep.InvalidExternalData, match="data row 97: it holds the totals"):
        read("t.csv")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"ax,activity\n", "has no rows"),
        (TEXT.encode("latin-1"), "not UTF-8"),
        (b"Report\n" + TEXT.encode(), "its header has 'Report'.*--skip"),
        (b"PAR1 and no more", "cannot read t.csv"),
    ],
    ids=lambda value: "",
)
def test_a_bad_file_is_named(content, message):
    Path("t.csv").write_bytes(content)
    with pytest.raises(firmstep.Error, match=message):
        read("t.csv")


@pytest.mark.parametrize(
    ("labels", "numbers", "classes"),
    [
        (["2", "0", "2.0", "2.000e+00"], [2, 0, 2, 2], ["0", "1", "2"]),
        (["10", "-1", "9"], [2, 0, 1], ["-1", "9", "10"]),
        (["none", "A+", "A-"], [2, 0, 1], ["A+", "A-", "none"]),
    ],
)
def test_the_order_of_classes(labels, numbers, classes):
    found, names = encode(Labels(np.array(labels, object), str), None, 3)
    assert (found.tolist(), names) == (numbers, classes)


def test_listed_classes_may_look_alike_or_missing():
    labels = Labels(np.array(["a", "NA", "A"]), str)
    assert encode(labels, ["NA", "a", "A"], 3)[0].tolist() == [1, 0, 2]


def test_two_columns_of_one_name_are_refused_but_a_numbered_name_is_not(tmp_path):
    path = tmp_path / "log.csv"
    path.write_text("x,x_1,activity\n1,2,walk\n3,4,run\n")
    assert Table(str(path), Dialect()).columns == ["x", "x_1", "activity"]
    path.write_text("x,activity,Activity\n1,0,0\n3,1,1\n")
    with pytest.raises(firmstep.InvalidExternalData, match="two columns called 'activity'"):
        Table(str(path), Dialect())
