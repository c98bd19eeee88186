"""`firmstep train` does the whole job, and resumes after a kill."""

import json
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import firmstep
from executorch_adapter.models import Classifier
from firmstep.cli import main
from firmstep.executorch import Module, export

X = np.random.default_rng(0).standard_normal((205, 6))
Y = (X[:, 0] > X[:, 1]).astype(np.uint8)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    torch.manual_seed(0)
    model = Classifier(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 2))
    batch = torch.randn(10, 6), torch.arange(10) % 2
    export(model, batch, folder / "m.pte")
    export(model, batch, folder / "split.pte", data=folder / "weights.ptd", xnnpack=False)
    np.savez(folder / "data.npz", x=X, y=Y)
    np.savez_compressed(folder / "more.npz", y=Y, x_test=X[:3], x=X)
    np.savez(folder / "objects.npz", x=np.array([None]), y=Y)
    np.savez(folder / "narrow.npz", x=X[:, :5], y=Y)
    np.savez_compressed(folder / "my data.npz", labels=Y.astype(float), features=X)
    np.savez(folder / "holes.npz", x=np.where(np.arange(205)[:, None] == 17, np.nan, X), y=Y)
    np.savez(folder / "void.npz", x=X * np.nan, y=Y)
    np.savez(folder / "vast.npz", x=X * 1e300, y=Y)
    np.savez(folder / "one.npz", x=X)
    np.savez(folder / "foreign.npz", x=np.asfortranarray(X, ">f8"), y=Y.astype(">i4"))
    np.savez(folder / "escapes.npz", **{"x\x1b[2J": X, "y\n\x9b": Y})
    np.save(folder / "x.npy", X)
    torch.save(batch, folder / "data.pt")
    with zipfile.ZipFile(folder / "huge.npz", "w") as archive, archive.open("x.npy", "w") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**16, 6)}
        np.lib.format.write_array_header_1_0(file, header)
    return folder


@pytest.fixture(autouse=True)
def in_a_copy(files, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "copy"))


def train(line, capsys):
    assert main(["train", *line.split(), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_trains_within_the_budget_and_writes_the_model(capsys):
    result = train("m.pte data.npz --budget 4KiB --epochs 5 --lr 0.02", capsys)
    assert (result["steps"], result["output"]) == (100, "m.trained.pte")
    assert result["losses"][-1] < result["losses"][0]
    assert result["bytes"]["optimizer"] <= 4096 < result["bytes"]["total"]
    batch = X[:10], Y[:10]
    assert Module("m.trained.pte").evaluate(*batch) < Module("m.pte").evaluate(*batch) / 2


def test_options_reach_the_optimizer(capsys):
    line = "split.pte more.npz --weights weights.ptd --inputs x y --optimizer sgd --momentum 0.5 "
    line += "--lr 0.1 --weight-decay 0.01 --schedule linear --warmup-steps 2 --max-grad-norm 0.5 "
    train(line + "--accumulate 3 --state-dtype bfloat16 --epochs 2 --seed 7", capsys)
    module = Module("split.pte", "weights.ptd")
    schedule = firmstep.LinearSchedule(warmup_steps=2, total_steps=14)
    settings = {"schedule": schedule, "max_grad_norm": 0.5, "state_dtype": "bfloat16"}
    optimizer = firmstep.SGD(module.parameters, 0.1, 0.5, weight_decay=0.01, **settings)
    firmstep.Session(module, optimizer, accumulate=3).fit(X, Y, epochs=2, seed=7)
    module.save("expected.ptd")
    assert Path("weights.trained.ptd").read_bytes() == Path("expected.ptd").read_bytes()


def test_arrays_in_another_order_and_paths_as_typed(capsys, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    expected = train("m.pte data.npz --output expected.pte", capsys)
    assert train("m.pte foreign.npz --optimizer AdamW", capsys)["losses"] == expected["losses"]
    assert main(["train", "~/m.pte", "~/my data.npz", "--force", "--checkpoint=~/my run"]) == 0
    assert "inputs: features, labels" in capsys.readouterr().err
    assert Path("m.trained.pte").read_bytes() == Path("expected.pte").read_bytes()
    assert firmstep.load_checkpoint("my run").groups[0].step_count == expected["steps"]


def test_a_second_run_says_what_it_did_and_refuses_another_model(capsys):
    def output_of(line):
        status = main(["train", *line.split(), "--checkpoint", "run"])
        return status, "".join(capsys.readouterr())

    line = "m.pte holes.npz --nonfinite skip --seed 1"
    assert "skipped 1 steps" in output_of(line)[1]
    assert "trained nothing" in output_of(f"{line} --lr 0.1")[1]
    assert "resumed from run at step 19" in output_of(f"{line} --epochs 2")[1]
    saved = Path("run").read_bytes()
    for changed, what in {
        line.replace("m.pte", "m.trained.pte"): "model",
        f"{line} --optimizer sgd": "optimizer (adamw, not sgd)",
        f"{line} --optimizer adam": "optimizer (adamw, not adam)",
    }.items():
        status, text = output_of(changed)
        assert status == 1 and f"differs in its {what};" in text
    assert Path("run").read_bytes() == saved


def test_only_a_resumed_run_or_force_replaces_a_trained_model(capsys):
    train("m.pte data.npz --checkpoint run", capsys)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    for options in ("", "--checkpoint other", "--checkpoint run --output split.pte"):
        assert main(["train", "m.pte", "data.npz", "--epochs=2", *options.split()]) == 1
        assert "--force" in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in Path().iterdir()}
    for options in ("--checkpoint run --epochs 2", "--force --lr 0.1"):
        old = Path("m.trained.pte").read_bytes()
        train(f"m.pte data.npz {options}", capsys)
        assert Path("m.trained.pte").read_bytes() != old


def test_saving_and_exporting_replace_no_other_kind_of_file():
    model, batch = Classifier(nn.Linear(6, 2)), (torch.randn(10, 6), torch.arange(10) % 2)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    for write in (
        Module("m.pte").save,
        Module("split.pte", "weights.ptd").save,
        lambda path: export(model, batch, path),
        lambda path: export(model, batch, "new.pte", data=path),
    ):
        with pytest.raises(firmstep.InvalidArgument, match=r"data\.pt is a zip archive"):
            write("data.pt")
    assert before == {path: path.read_bytes() for path in Path().iterdir()}


def test_what_it_writes_is_as_private_as_the_weights(capsys):
    Path("weights.ptd").chmod(0o600)
    train("split.pte data.npz --weights weights.ptd --checkpoint run", capsys)
    modes = [Path(name).stat().st_mode & 0o777 for name in ("weights.trained.ptd", "run")]
    assert modes == [0o600, 0o600]


@pytest.mark.parametrize(
    "line",
    [
        "m.pte escapes.npz",
        "m.pte escapes.npz --inputs x y",
        "m.pte data.npz --output \x1b[2J.pte",
        "escapes.pte data.npz",
    ],
)
def test_no_name_in_a_file_steers_the_terminal(line, capfd):
    """ExecuTorch itself logs the name of an operator that it lacks."""
    Path("escapes.pte").write_bytes(Path("m.pte").read_bytes().replace(b"aten::", b"\x1b[2J::"))
    main(["train", *line.split(" ")])
    text = "".join(capfd.readouterr())
    assert r"\x1b[2J" in text
    assert not {"\x1b", "\x9b"} & set(text)


def test_killed_and_run_again_it_writes_the_same_model(capsys):
    line = "m.pte data.npz --epochs 200 --schedule cosine --accumulate 2"
    command = [sys.executable, "-m", "firmstep", "train", *line.split()]
    with subprocess.Popen([*command, "--checkpoint", "run", "--checkpoint-every", "1"]) as child:
        while child.poll() is None:
            if Path("run").exists() and firmstep.load_checkpoint("run").groups[0].step_count > 13:
                child.kill()
            time.sleep(0.002)
    assert child.returncode == -signal.SIGKILL and not Path("m.trained.pte").exists()
    resumed = train(f"{line} --checkpoint run", capsys)
    assert resumed["losses"] == train(f"{line} --output unbroken.pte", capsys)["losses"]
    assert Path("m.trained.pte").read_bytes() == Path("unbroken.pte").read_bytes()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("m.pte data.npz --budget 1KiB", "but the budget is 1 KiB"),
        ("absent.pte data.npz", "cannot read absent.pte"),
        ("data.npz data.npz", "data.npz is not an ExecuTorch .pte"),
        ("split.pte data.npz", "weights are in a .ptd"),
        ("m.pte x.npy", "x.npy is not a .npz"),
        ("m.pte data.pt", "data.pt is not a .npz"),
        ("m.pte huge.npz --inputs x x", "'x' in huge.npz is too large"),
        ("m.pte vast.npz", "is float32, which cannot hold"),
        ("m.pte one.npz", "gives x; save an array for each"),
        ("m.pte objects.npz", "'x' in objects.npz is not an array of numbers"),
        ("m.pte more.npz", "gives y, x_test, x; choose with --inputs"),
        ("m.pte more.npz --inputs x z", "has no 'z'"),
        ("m.pte narrow.npz", "shape (205, 5), but the model's input 0 needs (rows, 6)"),
        ("m.pte data.npz --inputs y x", "'y' in data.npz has shape (205,)"),
        ("m.pte holes.npz", "data 0 holds nan in row 17"),
        ("m.pte void.npz --nonfinite skip", "every step was skipped"),
        ("m.pte data.npz --output m.pte --checkpoint run", "cannot replace m.pte"),
        ("m.pte data.npz --output m.pte", "m.pte exists; give --force"),
        ("m.pte data.npz --output split.pte --checkpoint run", "split.pte exists; give --force"),
        ("m.pte data.npz --output data.npz", "must be a .pte file"),
        ("m.pte data.npz --output absent/m.pte", "folder is missing"),
        ("m.pte data.npz --checkpoint m.trained.pte", "different files"),
        ("m.pte data.npz --checkpoint data.npz", "data.npz"),
        ("m.pte data.npz --momentum 0.9", "needs --optimizer sgd"),
        ("m.pte data.npz --accumulate 0", "--accumulate must be"),
        ("m.pte data.npz --schedule linear --warmup-steps 21", "whole run's 20 steps"),
        ("m.pte data.npz --lr nan", "lr must"),
    ],
)
def test_bad_input_is_named_and_no_file_changes(line, message, capsys):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert main(["train", *line.split()]) == 1
    assert message in capsys.readouterr().err
    assert before == {path: path.read_bytes() for path in Path().iterdir()}
