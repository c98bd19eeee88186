"""Plain safetensors, held against the official library."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import SafetensorError, deserialize, safe_open

import firmstep
from firmstep.cli import main
from support.checkpoints import trained, write_safetensors
from support.optimizers import refused

DATA = np.arange(1, 5, dtype="<f4").tobytes()


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def entry(first, last, dtype="F32", **more):
    """The tensor that takes these of DATA's floats."""
    count = (last - first) * (4 if dtype.startswith("F8") else 1)
    return {"dtype": dtype, "shape": [count], "data_offsets": [4 * first, 4 * last], **more}


def assert_agrees_with_the_library(header, data):
    write_safetensors("model", header, data)
    opt = firmstep.SGD({"w": np.zeros(2, np.float32)})
    try:
        theirs = {name: bytes(t["data"]) for name, t in deserialize(Path("model").read_bytes())}
    except SafetensorError:
        with refused(opt, firmstep.InvalidExternalData, "model"):
            opt.load("model", weights_only=True)
        assert main(["inspect", "model"]) == main(["plan", "model"]) == 1
        return False
    opt.load("model", weights_only=True)
    assert {name: t.tobytes() for name, t in {**opt.params, **opt.frozen}.items()} == theirs
    assert main(["inspect", "model"]) == main(["plan", "model"]) == 0
    return True


GOOD = {"w": entry(2, 4), "v": entry(0, 2)}
FILES = {
    "leading spaces": (True, " " * 100 + json.dumps(GOOD), DATA),
    "other white space": (True, f"\n\t\r{json.dumps(GOOD, indent=1)}\n", DATA),
    "null metadata": (True, {"__metadata__": None, **GOOD}, DATA),
    "a further field": (True, {**GOOD, "v": entry(0, 2, note="\N{GRINNING FACE}")}, DATA),
    "an empty tensor": (True, {**GOOD, "e": entry(2, 2)}, DATA),
    "an empty tensor inside another": (False, {**GOOD, "e": entry(1, 1)}, DATA),
    "shared bytes": (False, {**GOOD, "u": entry(0, 2)}, DATA),
    "an overlap": (False, {**GOOD, "v": entry(0, 3)}, DATA),
    "a gap": (False, {**GOOD, "v": entry(0, 1)}, DATA),
    "bytes after the end": (False, GOOD, DATA + b"?"),
    "truncated": (False, GOOD, DATA[:-1]),
    "an unknown type": (False, {**GOOD, "v": entry(0, 2, "Q32")}, DATA),
    "a number in the metadata": (False, {"__metadata__": {"a": 1}, **GOOD}, DATA),
    "half a character": (False, {"__metadata__": {"a": "\ud800"}, **GOOD}, DATA),
    "NaN": (False, {**GOOD, "v": entry(0, 2, note=np.nan)}, DATA),
    "a list": (False, " []", b""),
}


@pytest.mark.parametrize("case", FILES)
def test_it_takes_and_refuses_what_the_library_does(case):
    valid, header, data = FILES[case]
    assert assert_agrees_with_the_library(header, data) == valid


@given(st.integers(0, 2), st.lists(st.tuples(*[st.integers(0, 4)] * 2), max_size=3))
def test_any_offsets_are_judged_as_the_library_does(start, spans):
    others = {f"t{index}": entry(*sorted(span)) for index, span in enumerate(spans)}
    assert_agrees_with_the_library({"w": entry(start, start + 2), **others}, DATA)


def test_a_type_that_cannot_be_loaded_matters_only_if_it_is_needed():
    write_safetensors("model", {"q": entry(0, 2, "F8_E4M3"), "w": entry(2, 4)}, DATA)
    opt = firmstep.SGD({"w": np.zeros(2, np.float32)})
    opt.load("model", weights_only=True)
    assert (opt.params["w"].tolist(), opt.frozen) == ([3, 4], {})
    w, q = np.zeros(2, np.float32), np.zeros(8, np.float32)
    for opt in (firmstep.SGD({"w": w, "q": q}), firmstep.SGD({"w": w}, frozen={"q": q})):
        with refused(opt, firmstep.InvalidExternalData, "'q' as 'F8_E4M3'"):
            opt.load("model", weights_only=True)


@pytest.mark.parametrize(
    ("properties", "metadata"),
    [
        ({}, {"format": "pt"}),
        ({"epoch": 2}, {"format": "pt", "epoch": "2"}),
        ({"format": "flax"}, {"format": "flax"}),
        ({"format": 3}, {"format": "pt", "firmstep.format": "3"}),
    ],
)
def test_converted_weights_name_a_format_as_hugging_faces_loaders_require(properties, metadata):
    trained().save("run.fstep", properties=properties)
    assert main(["convert", "run.fstep", "model.safetensors"]) == 0
    assert safe_open("model.safetensors", "numpy").metadata() == metadata
