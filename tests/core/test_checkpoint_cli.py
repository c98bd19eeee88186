"""`firmstep inspect` and `firmstep convert`."""

import contextlib
import gzip
import io
import json
import os
import pickle
import re
import struct
import subprocess
import sys
import zipfile
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from safetensors import deserialize, safe_open
from safetensors.numpy import load_file, save_file

import firmstep
from firmstep.cli import main
from support.checkpoints import outcome, patch, sections, tensors, trained, write_safetensors
from support.optimizers import refused


@pytest.fixture
def opt(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    schedule = firmstep.LinearSchedule(total_steps=6)
    opt = trained(lr=0.5, schedule=schedule, frozen={"ids\x1b[2J": np.arange(3)})
    opt.save("run.fstep", properties={"epoch": 2, "best": np.inf})
    return opt


@pytest.fixture
def cli(capsys):
    def run(command, status=0):
        assert main([*command.split(), "--json"]) == status
        return json.loads(capsys.readouterr().out, parse_constant=pytest.fail)

    return run


def test_inspect(opt, cli, capsys):
    found = cli("inspect run.fstep")
    assert (found["format"], found["algorithm"]) == ("firmstep", "adamw")
    assert found["params"]["w"] == {"dtype": "float32", "shape": [5, 7]}
    assert found["properties"] == {"best": "inf", "epoch": 2}
    (group,) = found["groups"]
    assert (group["step_count"], group["lr"], group["schedule"]["total_steps"]) == (3, 0.25, 6)
    assert main(["inspect", "run.fstep"]) == 0
    text = capsys.readouterr().out
    assert all(part in text for part in ("checksums correct", "step 3", "5 x 7", "epoch = 2"))
    assert "\x1b" not in text


def test_to_plain_weights_and_back(opt, cli):
    assert "left out" in cli("convert run.fstep model.safetensors")["notes"][0]
    np.testing.assert_equal(load_file("model.safetensors"), {**opt.params, **opt.frozen})
    assert safe_open("model.safetensors", "numpy").metadata()["epoch"] == "2"
    assert cli("inspect model.safetensors")["format"] == "safetensors"
    save_file(tensors(7), "theirs.safetensors")
    assert cli("convert theirs.safetensors new.fstep")["to"] == "firmstep"
    fresh = trained(steps=0)
    fresh.load("new.fstep", weights_only=True)
    assert outcome(fresh) == outcome(trained(steps=0, seed=7))


def test_bfloat16_weights_pass_through(opt, cli):
    header = {"w": {"dtype": "BF16", "shape": [3], "data_offsets": [0, 6]}}
    write_safetensors("in.safetensors", header, b"abcdef")
    cli("convert in.safetensors half.fstep")
    assert cli("inspect half.fstep")["frozen"] == {"w": {"dtype": "bfloat16", "shape": [3]}}
    cli("convert half.fstep out --to safetensors")
    assert deserialize(Path("out").read_bytes()) == deserialize(Path("in.safetensors").read_bytes())


def test_only_the_state_dtype_changes_in_place(opt, cli):
    os.symlink("run.fstep", "link")
    good = Path("run.fstep").read_bytes()
    for rest in ("run.fstep --to safetensors", "link", "./run.fstep --weights-only"):
        assert "the same file" in cli(f"convert run.fstep {rest}", 1)["message"]
    assert Path("run.fstep").read_bytes() == good
    cli("convert run.fstep run.fstep --state-dtype int8")
    assert cli("inspect run.fstep")["state_dtype"] == "int8"
    cli("convert run.fstep weights.fstep --weights-only")
    assert cli("inspect weights.fstep")["groups"] == []


@pytest.mark.parametrize(
    "command", ["inspect bad", "convert bad out.fstep", "convert bad out.fstep --weights-only"]
)
def test_bad_files_give_clean_errors(opt, cli, command):
    assert cli(command, 1)["error"] == "NotFound"
    good = Path("run.fstep").read_bytes()
    for data, message in [
        (b"some text", "neither"),
        (good[:-1], "truncated"),
        (good[:-20] + b"?" + good[-19:], "checksum"),
        (struct.pack("<Q", 2**31) + b"{}", "the limit"),
        (struct.pack("<Q", 2) + b"{]", "not JSON"),
    ]:
        Path("bad").write_bytes(data)
        assert message in cli(command, 1)["message"]
    for dtype, shape, end, message in [
        ("F32", [2**40], 2**42, "truncated"),
        ("F32", [2], 4, "damaged"),
        ("F32", [0, 2**70], 0, "absurd"),
        ("F32", [-1], 4, "no valid"),
        ("F1", [32], 4, "cannot read"),
    ]:
        fields = {"dtype": dtype, "shape": shape, "data_offsets": [0, end]}
        write_safetensors("bad", {"w": fields}, b"1234")
        assert message in cli(command, 1)["message"]
    assert not os.path.exists("out.fstep")


def test_bfloat16_weights_reach_an_optimizer(opt, cli):
    values = np.float32([1.5, -0.0, 2**-130])
    header = {"w": {"dtype": "BF16", "shape": [3], "data_offsets": [0, 6]}}
    write_safetensors("in.safetensors", header, values.view("<u2")[1::2].tobytes())
    assert "--float32" in cli("convert in.safetensors half.fstep")["notes"][0]
    with pytest.raises(firmstep.InvalidExternalData, match=r"bfloat16 \(3,\).*--float32"):
        trained(shapes={"w": (3,)}).load("half.fstep", weights_only=True)
    assert cli("convert in.safetensors full.fstep --float32")["notes"] == []
    assert list(cli("inspect full.fstep")["params"]) == ["w"]
    for path in ("in.safetensors", "full.fstep"):
        fresh = trained(shapes={"w": (3,)})
        fresh.load(path, weights_only=True)
        assert fresh.params["w"].tobytes() == values.tobytes()


def test_plain_weights_load_whole_or_not_at_all(opt):
    weights, fresh = tensors(7), trained(steps=0)
    save_file({**weights, "b": weights["b"][1:]}, "bad.safetensors")
    with refused(fresh, firmstep.InvalidExternalData, r"bad\.safetensors: 'b'"):
        fresh.load("bad.safetensors", weights_only=True)
    save_file({**weights, "mean": np.float32([4])}, "model.safetensors")
    with refused(fresh, firmstep.InvalidExternalData, "weights_only=True"):
        fresh.load("model.safetensors")
    fresh.load("model.safetensors", weights_only=True)
    assert outcome(fresh) == outcome(trained(steps=0, seed=7))
    assert fresh.frozen == {"mean": [4]}


def test_a_damaged_checkpoint_never_passes_for_plain_weights(opt, cli):
    Path("bad").write_bytes(Path("run.fstep").read_bytes().replace(b"manifest", b"manifeSt"))
    for command in ("inspect bad", "convert bad out.fstep", "plan bad"):
        assert "corrupt" in cli(command, 1)["message"]
    with refused(opt, firmstep.InvalidExternalData, "corrupt"):
        opt.load("bad", weights_only=True)


def test_weights_can_be_rescued_from_a_file_with_a_bad_moment(opt, cli):
    path = Path("run.fstep")
    manifest, start = sections(path.read_bytes())
    patch(path, start - manifest + opt.params["w"].nbytes, "<f", np.nan)
    assert "has a moment" in cli("convert run.fstep whole.fstep", 1)["message"]
    cli("convert run.fstep model.safetensors")
    np.testing.assert_equal(load_file("model.safetensors"), {**opt.params, **opt.frozen})


def test_a_model_is_not_overwritten_with_a_checkpoint(opt, cli):
    Path("model.onnx").write_bytes(b"the graph")
    message = cli("convert run.fstep model.onnx", 1)["message"]
    assert "no .onnx files" in message and "module.save(OUT, source=" in message
    assert Path("model.onnx").read_bytes() == b"the graph"


def test_the_extra_that_a_format_needs_is_named(opt, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "flatbuffers", None)
    assert cli("convert run.fstep run.ckpt", 1)["message"].endswith("firmstep's `ort` extra")
    assert os.listdir() == ["run.fstep"]


def test_what_plain_weights_blur_is_said(opt, cli):
    opt.save("run.fstep", frozen={"mean": np.float32([1])}, properties={"epoch": 2})
    notes = cli("convert run.fstep model.safetensors")["notes"]
    assert [any(word in note for note in notes) for word in ("frozen", "text")] == [True, True]


def zip_of(*names):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name in names:
            archive.writestr(name, "{}")
    return file.getvalue()


def test_converting_a_program_says_how_to_get_its_weights(opt, cli):
    Path("net.fprog").write_bytes((Path(__file__).parent / "programs/wide.fprog").read_bytes())
    assert "for its weights, use firmstep.load_program" in cli("convert net.fprog w", 1)["message"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"PK\3\4 and so on", "torch.save"),
        (gzip.compress(b"weights"), "gzip"),
        (b"<!DOCTYPE html><title>404</title>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 9\n", "git lfs pull"),
        (b"\x1c\0\0\0ET12 and so on", "an ExecuTorch program; save the PyTorch model's weights"),
        (b"\x1c\0\0\0FT01 and so on", "an ExecuTorch data file"),
        (b"\x1c\0\0\0TFL3 and so on", "a TensorFlow Lite model; .*tf2onnx"),
        (b"\x14\0\0\0ORTM and so on", "ONNX Runtime's own format; .*the .onnx"),
        (zip_of("metadata.json", "config.json"), r"a Keras model; .*model\.export"),
        (b"\x89HDF\r\n\x1a\n", r"HDF5 .*model\.export"),
        (b"GGUF\3\0\0\0", "a GGUF model"),
        (pickle.dumps({"w": [1.0]}, 2), "a pickle"),
        (pickle.dumps({"w": [1.0]}, 5), "a pickle"),
    ],
    ids=range(14),
)
def test_files_that_people_take_for_weights_are_named(opt, cli, data, message):
    Path("model").write_bytes(data)
    for command in ("inspect model", "plan model", "convert model out.fstep"):
        assert re.search(message, cli(command, 1)["message"])
    for load in (opt.load, partial(opt.load, weights_only=True), firmstep.load_checkpoint):
        with refused(opt, firmstep.InvalidExternalData, message):
            load("model")
    cli("convert run.fstep model --state-dtype int8 --force")
    assert cli("inspect model")["format"] == "firmstep"


@pytest.mark.parametrize(
    ("dtype", "size"), [("F8_E4M3", 8), ("F6_E3M2", 6), ("F4", 4), ("C64", 64)]
)
def test_types_that_cannot_be_loaded_are_still_listed(opt, cli, dtype, size):
    header = {"w": {"dtype": dtype, "shape": [2, 4], "data_offsets": [0, size]}}
    write_safetensors("model", header, bytes(size))
    assert deserialize(Path("model").read_bytes())  # the library agrees on the size
    assert cli("inspect model")["frozen"] == {"w": {"dtype": dtype.lower(), "shape": [2, 4]}}
    assert f"'w' as '{dtype}'" in cli("convert model out.fstep", 1)["message"]
    write_safetensors("model", header, bytes(size - 1))
    assert "truncated" in cli("inspect model", 1)["message"]


HOSTILE = "a\x1b[2J\x9b\r\N{RIGHT-TO-LEFT OVERRIDE}\nforged"


@pytest.mark.parametrize(
    "command",
    [
        "inspect {}",
        "plan {}",
        "plan {} {}",
        "plan {} --train absent",
        "convert {} {}.safetensors",
        "convert {} {}",
        "inspect {}.absent",
        "inspect {} {}",
    ],
)
def test_no_name_or_text_steers_the_terminal(opt, capsys, command):
    checkpoint = firmstep.AdamW({HOSTILE: np.float32([1])}).checkpoint()
    checkpoint.groups[0].name, checkpoint.properties = HOSTILE, {HOSTILE: HOSTILE}
    firmstep.save_checkpoint(checkpoint, HOSTILE)
    with contextlib.suppress(SystemExit):
        main([word.format(HOSTILE) for word in command.split()])
    text = "".join(capsys.readouterr())
    assert r"a\x1b[2J\x9b\r\u202e\nforged" in text
    assert text.replace("\n", "").isprintable() and "\nforged" not in text


@pytest.mark.parametrize(("file", "errors"), [("run.fstep", 0), ("absent", 1)])
def test_a_reader_that_stops_early_causes_no_traceback(opt, file, errors):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "firmstep", "inspect", file, "--json"]
    with open(writer, "wb") as pipe:
        result = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE)
    assert len(result.stderr.splitlines()) == result.returncode == errors
