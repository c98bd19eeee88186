"""Which files a command or a save may replace, and who may read what it writes."""

import os
import stat
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import firmstep
from firmstep.cli import main
from support.checkpoints import trained


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    umask = os.umask(0o022)
    trained().save("run1.fstep")
    trained(steps=4).save("run2.fstep")
    for shard in "ab":
        save_file({shard: np.float32([1])}, f"{shard}.safetensors")
    Path("last.ckpt").write_bytes(b"PK\3\4 from torch.save")
    Path("zip.fstep").write_bytes(b"PK\3\4 from torch.save")
    Path("notes.txt").write_text("notes")
    Path("link.fstep").symlink_to("notes.txt")
    yield
    os.umask(umask)


def everything():
    return {path: path.read_bytes() for path in Path().iterdir()}


def convert(line):
    return main(["convert", *line.split()])


@pytest.mark.parametrize(
    "line",
    [
        "run1.fstep last.ckpt --to firmstep",
        "run1.fstep notes.txt",
        "run1.fstep link.fstep",
        "run1.fstep run2.fstep",
        "run1.fstep run2.fstep --state-dtype int8",
        "run1.fstep a.safetensors",
        "a.safetensors run1.fstep",
        "a.safetensors run1.fstep --to safetensors",
        "a.safetensors b.safetensors",
    ],
)
def test_convert_replaces_a_file_only_by_force(line, capsys):
    before = everything()
    assert convert(line) == 1
    assert "exists; give --force" in capsys.readouterr().err
    assert everything() == before
    assert convert(f"{line} --force") == 0
    output = Path(line.split()[1])
    assert output.read_bytes() != before[output]


def test_an_empty_file_as_from_mktemp_is_replaced_unasked():
    for name in ("converted.fstep", "saved"):
        Path(name).touch()
    assert convert("run1.fstep converted.fstep") == 0
    trained().save("saved")
    for name in ("converted.fstep", "saved"):
        assert firmstep.load_checkpoint(name).groups[0].step_count == 3


@pytest.mark.parametrize("output", ["out.fstep", "out.safetensors", "run2.fstep"])
@pytest.mark.parametrize(
    ("given", "wanted"), [(0o600, 0o600), (0o640, 0o640), (0o400, 0o600), (0o777, 0o644)]
)
def test_out_is_as_private_as_in(output, given, wanted):
    os.chmod("run1.fstep", given)
    assert convert(f"run1.fstep {output}" + " --force" * os.path.exists(output)) == 0
    trained().save("later.fstep")
    modes = [stat.S_IMODE(os.stat(name).st_mode) for name in (output, "later.fstep")]
    assert modes == [wanted, 0o644]


@pytest.mark.parametrize(
    ("name", "what"),
    [
        ("last.ckpt", "a zip archive"),
        ("zip.fstep", "a zip archive"),
        ("a.safetensors", "a safetensors file"),
        ("notes.txt", "a file of an unknown kind"),
        ("link.fstep", "a file of an unknown kind"),
    ],
)
def test_a_save_replaces_no_other_kind_of_file(name, what):
    opt, before = trained(), everything()
    for save in (opt.save, partial(firmstep.save_checkpoint, opt.checkpoint())):
        with pytest.raises(firmstep.InvalidArgument, match=f"{name} is {what}"):
            save(name)
    assert everything() == before


def test_a_save_replaces_a_damaged_checkpoint():
    good = Path("run1.fstep").read_bytes()
    for name, damaged in {"cut": good[:100], "zeroed.fstep": bytes(len(good))}.items():
        Path(name).write_bytes(damaged)
        trained().save(name)
        assert Path(name).read_bytes() == good
