"""One run at a time may use a checkpoint."""

import errno
import fcntl
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from core.session_model import Regression, data
from firmstep import AdamW, InvalidState, Session, load_checkpoint

X, Y = data()


def train(path, y=Y, meanwhile=lambda: None):
    module = Regression()

    def forward_backward(*batch):
        if len(module.seen) == 1:
            meanwhile()
        return Regression.forward_backward(module, *batch)

    module.forward_backward = forward_backward
    Session(module, AdamW(module.parameters)).fit(X, y, epochs=2, checkpoint=path)
    return module.parameters["w"].tolist()


def saved(path):
    return load_checkpoint(path).params["w"].tolist()


def wait_with_a_worker():
    if os.fork():  # the child stands for a DataLoader's worker
        sys.stdin.readline()
    else:
        print("training", flush=True)
        sys.stdin.read()
        os._exit(0)


def start(path):
    script = "import sys; sys.path.append(sys.argv[1]); import core.test_session_claim as t; "
    script += "t.train(sys.argv[2], meanwhile=t.wait_with_a_worker)"
    command = [sys.executable, "-c", script, Path(__file__).parents[1], path]
    first = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert first.stdout.readline() == b"training\n"
    return first


def test_a_second_process_is_refused(tmp_path):
    (tmp_path / "link").symlink_to("run")
    with start(tmp_path / "run") as first:
        for name in ("run", "link"):
            with pytest.raises(InvalidState, match=f"another run is using .*{name}"):
                train(tmp_path / name, -Y)
        train(tmp_path / "other", -Y)
    assert first.returncode == 0 and saved(tmp_path / "run") == train(None)
    assert sorted(os.listdir(tmp_path)) == ["link", "other", "run"]


def test_a_killed_run_and_its_workers_hold_nothing(tmp_path):
    with start(tmp_path / "run") as first:
        first.send_signal(signal.SIGKILL)
        first.wait()
        assert train(tmp_path / "run") == train(None)
    assert os.listdir(tmp_path) == ["run"]


def test_a_second_run_in_the_same_process_is_refused(tmp_path):
    def second():
        with pytest.raises(InvalidState, match="another run"):
            train(tmp_path / "run", -Y)

    assert train(tmp_path / "run", meanwhile=second) == saved(tmp_path / "run")


def test_without_locks_the_run_that_saves_later_is_refused(tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", no_locks)
    with pytest.raises(InvalidState, match="another run"):
        train(tmp_path / "run", meanwhile=lambda: train(tmp_path / "run", -Y))
    assert saved(tmp_path / "run") == train(None, -Y) and os.listdir(tmp_path) == ["run"]
