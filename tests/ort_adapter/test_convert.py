"""`firmstep convert` to and from ONNX Runtime's checkpoints."""

from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import firmstep.ort
from firmstep.cli import main

FILES = Path(__file__).with_name("files")


def contents(path):
    found = firmstep.ort.load_checkpoint(path)
    return [found.params, found.frozen, found.properties, [vars(group) for group in found.groups]]


@pytest.mark.parametrize("name", ["step5_frozen", "step5_sgd_clip", "external", "initial"])
def test_there_and_back(tmp_path, capsys, name):
    ours, theirs = str(tmp_path / "run.fstep"), str(tmp_path / "run.ckpt")
    assert main(["convert", str(FILES / f"{name}.ckpt"), ours]) == 0
    assert main(["convert", ours, theirs]) == 0
    np.testing.assert_equal(contents(theirs), contents(FILES / f"{name}.ckpt"))
    assert main(["inspect", theirs]) == 0
    assert "fc2.weight" in capsys.readouterr().out


def test_what_cannot_cross_is_said(tmp_path, capsys):
    ours = str(tmp_path / "run.fstep")
    firmstep.AdamW([np.ones(2, np.float32)]).save(ours)
    assert main(["convert", ours, str(tmp_path / "run.ckpt")]) == 0
    assert "does not store the hyperparameters" in capsys.readouterr().out
    assert main(["convert", str(FILES / "nominal.ckpt"), ours, "--force"]) == 1
    assert "nominal" in capsys.readouterr().err


def test_out_and_its_data_are_as_private_as_in(tmp_path, monkeypatch):
    monkeypatch.setattr(firmstep.ort._save, "_MAX_INLINE_BYTES", 0)
    firmstep.SGD([np.ones(2, np.float32)]).save(ours := tmp_path / "run.fstep")
    ours.chmod(0o600)
    assert main(["convert", str(ours), str(tmp_path / "run.ckpt")]) == 0
    assert [file.stat().st_mode & 0o777 for file in tmp_path.iterdir()] == [0o600] * 3


def test_only_force_replaces_a_torch_file_that_is_named_like_its_checkpoints(tmp_path):
    (theirs := tmp_path / "last.ckpt").write_bytes(archive := b"PK\3\4 from torch.save")
    command = ["convert", str(FILES / "initial.ckpt"), str(theirs), "--to", "ort"]
    assert (main(command), theirs.read_bytes()) == (1, archive)
    assert main([*command, "--force"]) == 0
    np.testing.assert_equal(contents(theirs), contents(FILES / "initial.ckpt"))


def test_half_precision_weights_become_its_checkpoint(tmp_path, capsys):
    plain, theirs = str(tmp_path / "model.safetensors"), str(tmp_path / "model.ckpt")
    save_file({"w": np.float16([1.5, -2])}, plain)
    assert main(["convert", plain, theirs]) == 1
    assert "--float32" in capsys.readouterr().err
    assert main(["convert", plain, theirs, "--float32"]) == 0
    np.testing.assert_array_equal(contents(theirs)[0]["w"], np.float32([1.5, -2]), strict=True)
