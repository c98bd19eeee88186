"""Ctrl-C and kill -9, at points all through `fit`, `predict` and `save`."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from support.interrupts import count_points, in_child, interrupt
from support.programs import PATHS, snapshot, stored, tagger_data

DATA = tagger_data(27)


def spread_over(action, count):
    action()  # the first call also imports and fills caches
    points = count_points(action)
    return range(0, points, max(1, points // count))


def fit(session, path):
    losses = session.fit(*DATA, epochs=2, checkpoint=path, checkpoint_every=1)
    return losses, snapshot(session), path.read_bytes()


def points_of_fit(program, settings, path, count):
    def run():
        path.unlink(missing_ok=True)
        program.session(**settings).fit(*DATA, epochs=2, checkpoint=path, checkpoint_every=1)

    return spread_over(run, count)


@pytest.mark.parametrize("settings", [{}, {"accumulate": 3}], ids=str)
def test_fit_goes_on_after_ctrl_c_to_the_same_checkpoint(tmp_path, settings):
    program, path = stored(), tmp_path / "run.fstep"
    expected = fit(program.session(**settings), path)
    for turn, at in enumerate(points_of_fit(program, settings, path, 40)):
        path.unlink()
        session = program.session(**settings)
        interrupt(lambda session=session: fit(session, path), at)
        assert fit(session if turn % 2 else program.session(**settings), path) == expected, at
        assert [*tmp_path.iterdir()] == [path]


def test_fit_goes_on_after_being_killed_to_the_same_checkpoint(tmp_path):
    program, path, settings = stored(), tmp_path / "run.fstep", {"accumulate": 2}
    expected = fit(program.session(**settings), path)

    def killed_at(at):
        session = program.session(**settings)
        interrupt(lambda: fit(session, path), at, lambda: os.kill(os.getpid(), signal.SIGKILL))

    for at in points_of_fit(program, settings, path, 20)[:16]:
        path.unlink()
        assert in_child(lambda at=at: killed_at(at)) == -signal.SIGKILL
        assert fit(program.session(**settings), path) == expected, at
        assert [*tmp_path.iterdir()] == [path]


def test_ctrl_c_in_predict_changes_nothing_and_leaves_the_session_free():
    session, inputs = stored().session(), DATA[:2]
    before, expected = snapshot(session), session.predict(*inputs)
    with ThreadPoolExecutor(1) as other_thread:
        for at in spread_over(lambda: session.predict(*inputs), 100):
            interrupt(lambda: session.predict(*inputs), at)
            found = other_thread.submit(session.predict, *inputs).result(timeout=300)
            np.testing.assert_array_equal(found, expected)
    assert snapshot(session) == before


def test_ctrl_c_in_save_leaves_the_old_program_or_the_new(tmp_path):
    session, path, old = stored().session(), tmp_path / "net.fprog", PATHS[0].read_bytes()
    session.train_step(*tagger_data(8))
    points, found = spread_over(lambda: session.module.save(path), 200), set()
    new = path.read_bytes()
    for at in points:
        path.write_bytes(old)
        interrupt(lambda: session.module.save(path), at)
        found.add(path.read_bytes())
    assert found == {old, new}
    session.module.save(path)
    assert [*tmp_path.iterdir()] == [path]
