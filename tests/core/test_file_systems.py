"""Saves that overlap, and saves on file systems that lack a call."""

import errno
import fcntl
import os
import stat
import subprocess
import tempfile
import threading
import time
from pathlib import Path

import pytest

import firmstep
from support.checkpoints import step_in, trained
from support.optimizers import run_python


def failing(code, when=lambda descriptor: True):
    def call(descriptor, *_):
        if when(descriptor):
            raise OSError(code, os.strerror(code))

    return call


def is_folder(descriptor):
    return stat.S_ISDIR(os.fstat(descriptor).st_mode)


def killed_save(path):
    """Returns the draft that it leaves."""
    before = set(path.parent.iterdir())
    with pytest.raises(subprocess.CalledProcessError):
        run_python(
            """
            os.fsync = lambda descriptor: os.kill(os.getpid(), 9)
            firmstep.AdamW([np.ones(9, np.float32)]).save(sys.argv[1])
            """,
            path,
        )
    (draft,) = set(path.parent.iterdir()) - before
    return draft


@pytest.mark.parametrize("then", ["pass", "sys.exit()"])
def test_a_signal_handler_saves_to_the_path_that_is_being_saved(path, then):
    run_python(
        f"""
        import signal
        signal.alarm(20)
        opt, fsync = firmstep.AdamW([np.ones(9, np.float32)]), os.fsync

        def interrupted(descriptor):
            os.fsync = fsync
            signal.raise_signal(signal.SIGTERM)

        def handler(*_):
            opt.save(sys.argv[1], properties={{"by": "handler"}})
            {then}

        signal.signal(signal.SIGTERM, handler)
        os.fsync = interrupted
        opt.save(sys.argv[1], properties={{"by": "loop"}})
        """,
        path,
    )
    assert firmstep.load_checkpoint(path).properties == {"by": "handler"}
    assert os.listdir(path.parent) == [path.name]


def test_a_slow_save_neither_holds_up_nor_undoes_a_later_one(path, monkeypatch):
    stalled, overtaken, in_time = threading.Event(), threading.Event(), []

    def fsync(descriptor):
        if not stalled.is_set():
            stalled.set()
            in_time.append(overtaken.wait(20))

    monkeypatch.setattr(os, "fsync", fsync)
    slow = threading.Thread(target=trained(steps=4).save, args=[path])
    slow.start()
    stalled.wait()
    trained(steps=5).save(path)
    overtaken.set()
    slow.join()
    assert (in_time, step_in(path), os.listdir(path.parent)) == ([True], 5, [path.name])


def test_a_draft_that_is_cleared_away_before_it_is_locked_is_made_again(path, monkeypatch):
    flock = fcntl.flock

    def late(file, operation):
        monkeypatch.setattr(fcntl, "flock", flock)
        run_python("firmstep.SGD([np.ones(9, np.float32)]).save(sys.argv[1])", path)
        assert os.listdir(path.parent) == [path.name]
        flock(file, operation)

    monkeypatch.setattr(fcntl, "flock", late)
    trained(steps=4).save(path)
    assert (step_in(path), os.listdir(path.parent)) == (4, [path.name])


@pytest.mark.parametrize("code", ["ENOSYS", "EOPNOTSUPP", "EINVAL"])
@pytest.mark.parametrize("call", ["flock", "fchmod", "fchown", "fsync"])
def test_a_file_system_may_lack_a_call(path, monkeypatch, call, code):
    monkeypatch.setattr(fcntl if call == "flock" else os, call, failing(getattr(errno, code)))
    trained(steps=4).save(path)
    assert (step_in(path), os.listdir(path.parent)) == (4, [path.name])


def test_a_failing_drive_is_reported_with_what_became_of_the_file(path, monkeypatch):
    for when, message, step in [
        (lambda _: True, "cannot write", 3),
        (is_folder, "cannot sync the folder of the newly written", 4),
    ]:
        monkeypatch.setattr(os, "fsync", failing(errno.EIO, when))
        with pytest.raises(firmstep.AccessFailed, match=message):
            trained(steps=4).save(path)
        assert (step_in(path), os.listdir(path.parent)) == (step, [path.name])


def test_without_locks_a_draft_is_cleared_away_once_it_is_old(path, monkeypatch):
    draft = killed_save(path)
    monkeypatch.setattr(fcntl, "flock", failing(errno.ENOLCK))
    trained(steps=4).save(path)
    assert (step_in(path), draft.exists()) == (4, True)  # it might be a live save's
    os.utime(draft, (time.time() - 7200,) * 2)
    trained(steps=5).save(path)
    assert (step_in(path), os.listdir(path.parent)) == (5, [path.name])


@pytest.mark.parametrize("folder_mode", [0o777, 0o1777, 0o333], ids=oct)
def test_a_draft_that_one_may_not_open_is_no_obstacle(folder_mode):
    """As root, the save runs as another user, to whom pytest's own folders are closed."""
    with tempfile.TemporaryDirectory() as folder:
        killed_save(path := Path(folder, "run.fstep")).chmod(0)
        os.chmod(folder, folder_mode)
        run_python(
            """
            opt = firmstep.SGD([np.ones(9, np.float32)])
            if os.getuid() == 0:
                os.setuid(1234)
            opt.save(sys.argv[1])
            """,
            path,
        )
        assert firmstep.load_checkpoint(path).algorithm == "sgd"


@pytest.mark.parametrize("code", [None, errno.ENOTSUP, errno.ENOTTY])
def test_where_there_is_a_full_sync_as_on_macos_it_is_used(path, monkeypatch, code):
    calls = []

    def control(descriptor, command):
        calls.append((command, is_folder(descriptor), step_in(path)))
        failing(code, lambda _: code)(descriptor)

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda _: calls.append("fsync"))
    monkeypatch.delattr(os, "posix_fallocate")
    trained(steps=4, shapes={"w": (100_000,)}).save(path)
    fallback = ["fsync"] if code else []
    assert calls == [(51, False, 3), *fallback, (51, True, 4), *fallback]
