"""A run that is stopped anywhere and started again ends as an unbroken one does."""

import contextlib
import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import firmstep
from core.session_model import Regression, data, weights
from firmstep import AdamW, InvalidExternalData, Session
from firmstep._session import resume

X, Y = data()
SCHEDULE = firmstep.CosineSchedule(warmup_steps=2, total_steps=30)


class Drifting(Regression):
    """Its buffer affects training, and it calls `stop` at a chosen batch."""

    def __init__(self, lifetime=None, stop=None):
        super().__init__()
        self.buffers = {"mean": np.zeros(5, np.float32)}
        self.lifetime, self.stop = lifetime, stop

    def forward_backward(self, x, y):
        self.buffers["mean"] += (x.mean(0) - self.buffers["mean"]) / 4
        if len(self.seen) == self.lifetime:
            self.stop()
        return super().forward_backward(x - self.buffers["mean"], y)


def session_for(module=None, accumulate=1, **settings):
    module = module or Drifting()
    settings = {"lr": 0.05, "schedule": SCHEDULE, **settings}
    return Session(module, AdamW(module.parameters, **settings), accumulate=accumulate)


def outcome(session, path=None, **options):
    options = {"epochs": 3, "batch_size": 8, "checkpoint": path, **options}
    losses = session.fit(X, Y, **options)
    return losses, weights(session.module), session.optimizer.step_count, session.optimizer.lr


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize(("accumulate", "state_dtype"), [(1, "float32"), (3, "int8")])
def test_stopped_at_every_batch(tmp_path, accumulate, state_dtype):
    settings = {"accumulate": accumulate, "state_dtype": state_dtype}
    expected = outcome(session_for(**settings))
    for lifetime in range(21):
        path = tmp_path / str(lifetime)
        stopped = session_for(Drifting(lifetime, interrupt), **settings)
        with pytest.raises(KeyboardInterrupt):
            outcome(stopped, path, checkpoint_every=2)
        stopped.module.lifetime = None
        stopped.module.seen.clear()
        resumed = stopped if lifetime % 2 else session_for(**settings)
        assert outcome(resumed, path) == expected
        assert 0 <= len(resumed.module.seen) - (21 - lifetime) < 2 * accumulate


def run_until_killed(path, lifetime):
    module = Drifting(lifetime, lambda: os.kill(os.getpid(), signal.SIGKILL))
    outcome(session_for(module), path, checkpoint_every=3)


def test_killed_twice(tmp_path):
    script = "import sys; sys.path.append(sys.argv[1]); import core.test_session_resume as t; "
    script += "t.run_until_killed(sys.argv[2], 8)"
    path = tmp_path / "run"
    for saved in (6, 12):
        child = subprocess.run([sys.executable, "-c", script, Path(__file__).parents[1], path])
        assert child.returncode == -signal.SIGKILL
        assert firmstep.load_checkpoint(path).groups[0].step_count == saved
    assert outcome(session_for(), path) == outcome(session_for())


def test_saves_by_the_clock_by_default(tmp_path, monkeypatch):
    monkeypatch.setattr(resume.time, "monotonic", itertools.count(step=10).__next__)
    with pytest.raises(KeyboardInterrupt):
        outcome(session_for(Drifting(8, interrupt)), tmp_path / "run")
    assert firmstep.load_checkpoint(tmp_path / "run").groups[0].step_count == 6


def test_a_finished_run_only_loads_and_can_be_extended(tmp_path):
    first = outcome(session_for(), tmp_path / "run")
    again = session_for()
    assert outcome(again, tmp_path / "run") == first and not again.module.seen
    assert outcome(session_for(), tmp_path / "run", epochs=4) == outcome(session_for(), epochs=4)


def test_new_settings_apply_from_the_saved_step(tmp_path):
    outcome(session_for(), tmp_path / "run")
    longer = firmstep.LinearSchedule(total_steps=100)
    session = session_for(lr=0.5, schedule=longer, weight_decay=0.25, max_grad_norm=2)
    assert outcome(session, tmp_path / "run")[2:] == (21, longer.lr_at(21, 0.5))
    assert (session.optimizer.groups[0].weight_decay, session.optimizer.max_grad_norm) == (0.25, 2)

    session = session_for(schedule=None)
    before = outcome(session, tmp_path / "other")[1]
    session.optimizer.lr = 0
    assert outcome(session, tmp_path / "other", epochs=4)[1:3] == (before, 28)


def test_a_checkpoint_of_another_run_is_refused_and_kept(tmp_path):
    path, changed = tmp_path / "run", Y.copy()
    changed[-1, -1] += 1
    outcome(session_for(), path)
    saved, session = path.read_bytes(), session_for()
    for message, attempt in {
        "data": lambda: session.fit(X, changed, batch_size=8, checkpoint=path),
        "batch size (8, not 4)": lambda: outcome(session, path, batch_size=4),
        "seed (0, not 1)": lambda: outcome(session, path, seed=1),
        "accumulate (1, not 2)": lambda: outcome(session_for(accumulate=2), path),
        "model": lambda: outcome(session, path, model_id="v2"),
        "state dtype (float32, not int8)": lambda: outcome(session_for(state_dtype="int8"), path),
    }.items():
        with pytest.raises(InvalidExternalData, match=re.escape(f"differs in its {message};")):
            attempt()
    assert path.read_bytes() == saved and weights(session.module) == weights(Drifting())

    session.fit(np.asfortranarray(X), Y, epochs=4, batch_size=8, checkpoint=path)
    session.optimizer.save(path)
    with pytest.raises(InvalidExternalData, match="not written by fit"):
        outcome(session, path)
    path.write_text("my notes")
    with pytest.raises(InvalidExternalData):
        outcome(session, path)
    assert path.read_text() == "my notes"


def test_a_bad_path_shows_before_any_training(tmp_path):
    session = session_for()
    with pytest.raises(firmstep.NotFound, match="absent"):
        outcome(session, tmp_path / "absent/run")
    with pytest.raises(firmstep.InvalidArgument, match="needs a checkpoint"):
        outcome(session, checkpoint_every=5)
    assert not session.module.seen


def test_a_run_that_failed_at_once_does_not_block_the_mended_one(tmp_path):
    with pytest.raises(firmstep.NonFiniteGradient):
        session_for().fit(X * np.nan, Y, checkpoint=tmp_path / "run")
    assert outcome(session_for(), tmp_path / "run") == outcome(session_for())


@pytest.mark.parametrize("same_session", [False, True])
@pytest.mark.parametrize("bad", [np.nan, 1e30, 0.5])
@pytest.mark.parametrize("nonfinite", ["raise", "skip"])
def test_an_untrained_checkpoint_gives_way_to_new_weights(tmp_path, same_session, bad, nonfinite):
    stopping = Drifting(0 if bad == 0.5 else None, interrupt)
    session = session_for(stopping, nonfinite=nonfinite)
    stopping.parameters["w"][:] = bad
    with (  # weights that are NaN already stop the first save
        contextlib.suppress(firmstep.InvalidArgument, InvalidExternalData, KeyboardInterrupt),
        np.errstate(all="ignore"),
    ):
        outcome(session, tmp_path / "run")
    stopping.parameters["w"][:] = stopping.buffers["mean"][:] = 0
    stopping.lifetime = None
    assert session.optimizer.step_count == 0
    mended = session if same_session else session_for()
    assert outcome(mended, tmp_path / "run") == outcome(session_for())


def test_other_frozen_parameters_are_refused_unless_the_checkpoint_has_them(tmp_path):
    def train(w, path, saved=False):
        module = Regression()
        module.parameters["w"][:] = w
        frozen = {"w": module.parameters["w"]} if saved else None
        return outcome(Session(module, AdamW({"b": module.parameters["b"]}, frozen=frozen)), path)

    assert train(1, tmp_path / "run") == train(1, tmp_path / "run")
    with pytest.raises(InvalidExternalData, match="differs in its frozen parameters;"):
        train(2, tmp_path / "run")
    assert train(1, tmp_path / "whole", saved=True) == train(2, tmp_path / "whole", saved=True)


def test_a_parameter_that_was_rebound_is_refused():
    session = session_for()
    session.module.parameters["w"] = np.ones((5, 3), np.float32)
    with pytest.raises(firmstep.InvalidArgument, match="'w' is not the module's"):
        outcome(session)


@pytest.mark.parametrize(("kind", "name"), [("buffers", "mean"), ("parameters", "w")])
def test_a_module_that_replaces_what_is_saved_is_refused_at_its_first_step(tmp_path, kind, name):
    module = Drifting(
        0, lambda: getattr(module, kind).update({name: getattr(module, kind)[name] + 1})
    )
    with pytest.raises(firmstep.InvalidArgument, match=f"'{name}' is not the .* only in place"):
        outcome(session_for(module), tmp_path / "run")
    assert len(module.seen) == 1


def test_skipped_steps_are_counted_across_runs(tmp_path):
    y = Y.copy()
    y[0] = np.inf
    for epochs in (1, 3):
        session = session_for(nonfinite="skip")
        with np.errstate(invalid="ignore"):
            session.fit(X, y, epochs=epochs, checkpoint=tmp_path / "run")
    assert session.optimizer.skipped_steps == 3


def shuffled(epoch):
    order = np.random.default_rng(epoch).permutation(len(X))
    return ((X[rows], Y[rows]) for rows in np.array_split(order, 7))


def stream(source, path=None, lifetime=None):
    session = session_for(Drifting(lifetime, interrupt), accumulate=3)
    losses = session.fit(source, epochs=3, checkpoint=path, checkpoint_every=path and 1)
    return losses, weights(session.module)


@pytest.mark.parametrize("source", [shuffled, list(shuffled(0))])
def test_a_source_of_batches_stopped_at_every_batch(tmp_path, source):
    for lifetime in range(21):
        with pytest.raises(KeyboardInterrupt):
            stream(source, tmp_path / str(lifetime), lifetime)
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            assert stream(source, tmp_path / str(lifetime)) == stream(source)


def test_other_batches_on_resuming_are_noticed(tmp_path):
    for name, source in {"function": shuffled, "list": list(shuffled(0))}.items():
        with pytest.raises(KeyboardInterrupt):
            stream(source, tmp_path / name, lifetime=11)
    with pytest.warns(UserWarning, match="repeats some examples") as caught:
        stream(lambda epoch: shuffled(epoch + 1), tmp_path / "function")
    assert [warning.filename for warning in caught] == [__file__]
    with pytest.raises(InvalidExternalData, match="differs in its data"):
        stream(list(shuffled(1)), tmp_path / "list")


@pytest.mark.parametrize("kind", ["arrays", "function", "function-finished"])
def test_a_checkpoint_of_the_first_release_resumes(tmp_path, kind):
    """The first two were stopped in the second epoch, as `Drifting(11, interrupt)` does."""
    path = shutil.copy(Path(__file__).parent / f"checkpoints/fit-{kind}.fstep", tmp_path)
    if kind == "function":
        with pytest.warns(UserWarning, match="repeats some examples"):
            stream(lambda epoch: shuffled(epoch + 1), shutil.copy(path, tmp_path / "copy"))

    def train(path):
        session = session_for(accumulate=3)
        data, options = ((X, Y), {"batch_size": 8}) if kind == "arrays" else ([shuffled], {})
        return session.fit(*data, epochs=3, checkpoint=path, **options), session.module

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        (losses, resumed), (expected, unbroken) = train(path), train(None)
    assert len(resumed.seen) == (0 if kind == "function-finished" else 11)
    np.testing.assert_allclose(losses, expected, rtol=1e-5)  # its BLAS may have rounded otherwise
    np.testing.assert_allclose(resumed.parameters["w"], unbroken.parameters["w"], atol=1e-5)


def test_buffers_that_were_loaded_before_the_session_reach_the_module(tmp_path):
    params, mean = {"w": np.ones(2, np.float32)}, np.zeros(2)
    module = SimpleNamespace(parameters=params, buffers={"mean": mean}, forward_backward=None)
    opt = firmstep.SGD(params)
    opt.save(tmp_path / "c", frozen={"mean": mean + 7})
    opt.load(tmp_path / "c")
    firmstep.Session(module, opt)
    assert mean.tolist() == [7, 7]
    assert opt.frozen["mean"] is mean
    with pytest.raises(firmstep.InvalidArgument, match="'mean' does not fit"):
        firmstep.Session(module, firmstep.SGD(params, frozen={"mean": np.ones(1)}))
