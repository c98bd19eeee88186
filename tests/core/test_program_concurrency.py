"""Programs on several threads, after a fork, and in a process that has no torch."""

import os
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.interrupts import in_child
from support.native import run
from support.programs import FOLDER, example, snapshot, stored

BATCH = example("wide")


def train(session, steps=3):
    for _ in range(steps):
        session.train_step(*BATCH)
    return snapshot(session)


def test_two_sessions_of_one_program_train_side_by_side():
    program, together = stored("wide"), threading.Barrier(2, timeout=300)

    def work(rows, wait=together.wait):
        session, batch, outputs = program.session(threads=2), [x[:rows] for x in BATCH], []
        for _ in range(4):
            wait()
            session.train_step(*batch)
            outputs.append(session.predict(batch[0]).tobytes())
        return outputs, snapshot(session)

    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(work, [5, 3]))
    assert results == [work(rows, wait=lambda: None) for rows in (5, 3)]


def test_threads_that_share_a_session_take_turns():
    session = stored("wide").session(threads=2)
    with ThreadPoolExecutor(3) as pool:
        jobs = [pool.submit(session.train_step, *BATCH) for _ in range(3)]
        jobs += [pool.submit(session.predict, BATCH[0]) for _ in range(3)]
        jobs += [pool.submit(session.train_step, *BATCH) for _ in range(3)]
    assert not any(job.exception() for job in jobs)
    assert snapshot(session) == train(stored("wide").session(), 6)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_during_training_gets_whole_steps_and_goes_on(tmp_path):
    session, stop = stored("wide").session(threads=2), threading.Event()
    train(session, 1)

    def keep_training():
        while not stop.is_set():
            session.train_step(*BATCH)

    (trainer := threading.Thread(target=keep_training)).start()
    if not (child := os.fork()):
        try:
            (tmp_path / "result").write_bytes(
                pickle.dumps((train(session), session.optimizer.step_count))
            )
        finally:
            os._exit(0)
    stop.set()
    trainer.join()
    os.waitpid(child, 0)
    result, steps = pickle.loads((tmp_path / "result").read_bytes())
    assert result == train(stored("wide").session(), steps)


def test_a_child_gets_threads_of_its_own_and_leaves_its_parents_session_alone():
    session = stored("wide").session(threads=2)
    before, expected = train(session, 1), train(stored("wide").session(threads=1), 4)

    def go_on():
        assert train(session) == expected
        assert len(os.listdir("/proc/self/task")) == 2

    assert in_child(go_on) == 0
    assert snapshot(session) == before
    assert train(session) == expected


def test_a_saved_program_trains_with_only_numpy_and_cffi():
    script = f"""
import sys
class OnlyThese:
    def find_spec(self, name, *_):
        allowed = {{*sys.stdlib_module_names, "numpy", "_cffi_backend", "firmstep"}}
        if name.split(".")[0] not in allowed or name.startswith("firmstep._compiler"):
            raise ImportError(name)
sys.meta_path.insert(0, OnlyThese())
import numpy, firmstep
data = numpy.load({str(FOLDER / "tagger.npz")!r})
session = firmstep.load_program({str(FOLDER / "tagger.fprog")!r}).session(lr=0.02)
losses = session.fit(*(data[f"input {{n}}"] for n in range(3)), epochs=30)
print(losses[-1] / losses[0])
"""
    assert float(run(sys.executable, "-c", script)) < 0.2
