"""Saving on a real file system, and on simulated flash."""

import os
import random
import signal
import stat
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import firmstep
from support.checkpoints import outcome, step_in, trained
from support.native import CORE, ROOT, SANITIZERS, build, run
from support.optimizers import refused, run_python

PROGRAMS = ROOT / "tests/core/checkpoints"


def test_the_store_survives_a_power_cut_at_every_byte_and_a_fault_in_every_call(tmp_path):
    output = run(build(tmp_path / "faults", *SANITIZERS, PROGRAMS / "faults.c", *CORE))
    cuts, faults = map(int, output.split())
    assert cuts > 10_000
    assert faults > 1000


def test_every_checksum_kernel_agrees_with_the_definition(tmp_path):
    sources = [s for s in CORE if s.stem in ("crc", "moments", "cpu")]
    assert "0 wrong" in run(
        build(tmp_path / "kernels", *SANITIZERS, PROGRAMS / "kernels.c", *sources)
    )


def test_the_file_is_synced_whole_before_the_rename_and_the_folder_after(path, monkeypatch):
    events = []

    def record(descriptor):
        status = os.fstat(descriptor)
        events.append(("folder" if stat.S_ISDIR(status.st_mode) else status.st_size, step_in(path)))

    monkeypatch.setattr(os, "fsync", record)
    trained(steps=4).save(path)
    assert events == [(path.stat().st_size, 3), ("folder", 4)]


@pytest.mark.parametrize("weights", [10_000, 1_000_000])
def test_a_full_disk_keeps_the_old_file(path, weights):
    output = run_python(
        """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))
        try:
            firmstep.AdamW([np.ones(int(sys.argv[2]), np.float32)]).save(sys.argv[1])
        except firmstep.AccessFailed as error:
            print(error)
        """,
        path,
        weights,
    )
    assert output == f"cannot write {path}: File too large\n"
    assert (step_in(path), os.listdir(path.parent)) == (3, [path.name])


def test_the_next_save_clears_away_what_a_killed_one_left(path):
    with pytest.raises(subprocess.CalledProcessError):
        run_python(
            """
            os.fsync = lambda descriptor: os.kill(os.getpid(), 9)
            firmstep.AdamW([np.ones(9999, np.float32)]).save(sys.argv[1])
            """,
            path,
        )
    assert (step_in(path), len(os.listdir(path.parent))) == (3, 2)
    trained(steps=4).save(path)
    assert (step_in(path), os.listdir(path.parent)) == (4, [path.name])


def test_savers_of_one_path_each_leave_a_whole_file(path):
    def save_often(steps):
        opt = trained(steps=steps)
        for _ in range(20):
            opt.save(path)
            assert step_in(path) in (4, 5, 6)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(save_often, (4, 5, 6)))
    assert os.listdir(path.parent) == [path.name]


def test_an_interrupt_at_any_moment_leaves_the_old_or_the_new(path):
    output = run_python(
        """
        import random, signal, time
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        sys.unraisablehook = lambda _: None
        w = np.zeros(200_000, np.float32)
        opt, interrupts = firmstep.SGD([w]), 0
        opt.save(sys.argv[1], properties={"w": 0})
        for turn in range(1, 200):
            w[:] = opt.properties["w"] = turn
            job = opt.save if turn % 4 == 0 else opt.load
            try:
                signal.setitimer(signal.ITIMER_REAL, random.Random(turn).uniform(1e-5, 1e-3))
                job(sys.argv[1])
                signal.setitimer(signal.ITIMER_REAL, 0)
            except KeyboardInterrupt:
                interrupts += 1
            assert (w == opt.properties["w"]).all()
            opt.step([w * 0])
        opt.load(sys.argv[1])
        print(interrupts)
        """,
        path,
    )
    assert int(output) > 0


def test_a_link_is_followed_and_permissions_are_kept(path):
    umask = os.umask(0)
    os.umask(umask)
    assert stat.S_IMODE(path.stat().st_mode) == 0o666 & ~umask
    link = path.with_name("latest")
    link.symlink_to(path.name)
    path.chmod(0o640)
    trained(steps=4).save(link)
    assert (link.is_symlink(), step_in(path), stat.S_IMODE(path.stat().st_mode)) == (True, 4, 0o640)


@pytest.mark.parametrize("name", ["~/a b é.fstep", "bare", "é" * 127])
def test_paths_as_people_type_them(tmp_path, monkeypatch, name):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    opt, resumed = trained(), trained(seed=1)
    opt.save(name)
    resumed.load(name)
    assert (outcome(resumed), os.listdir()) == (outcome(opt), [name.removeprefix("~/")])


def test_paths_that_are_no_files(tmp_path):
    opt = trained()
    os.mkfifo(tmp_path / "pipe")
    for call in (opt.save, opt.load):
        for path, error, message in [
            (tmp_path / "absent/file", firmstep.NotFound, "absent"),
            (tmp_path / "absent/../file", firmstep.NotFound, "absent"),
            ("", firmstep.InvalidArgument, "must not be empty"),
            (tmp_path, firmstep.AccessFailed, "it is a folder"),
            (tmp_path / "pipe", firmstep.AccessFailed, "it is not a file"),
            (3, firmstep.InvalidArgument, "path"),
        ]:
            with refused(opt, error, message):
                call(path)
    assert os.listdir(tmp_path) == ["pipe"]


def test_a_read_only_file_or_folder_is_named(path, monkeypatch):
    for locked, message in [(path, "it is read-only"), (path.parent, "the folder .* is read-only")]:
        # The tests may run as root, whom no permission stops.
        monkeypatch.setattr(os, "access", lambda name, _, locked=locked: name != str(locked))
        with pytest.raises(firmstep.AccessFailed, match=message):
            trained(steps=4).save(path)
    assert step_in(path) == 3


def test_save_load_and_restore_need_little_memory(path):
    output = run_python(
        """
        def peak():
            return int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])

        opt = firmstep.AdamW([np.ones((2000, 1000), np.float32).T])
        opt.step([np.broadcast_to(np.arange(2000, dtype=np.float32), (1000, 2000))])
        checkpoint = opt.checkpoint()
        before = peak()
        opt.save(sys.argv[1])
        opt.load(sys.argv[1])
        opt.restore(checkpoint)
        checkpoint.frozen["turned"] = checkpoint.params["0"][::-1].T
        firmstep.save_checkpoint(checkpoint, sys.argv[1])
        print(peak() - before)
        """,
        path,
    )
    assert int(output) < 2048  # KiB
    saved = firmstep.load_checkpoint(path)
    assert (saved.frozen["turned"] == saved.params["0"][::-1].T).all()


def test_the_demo_killed_at_random_moments_ends_with_the_same_bits(tmp_path):
    def start(name):
        demo = [sys.executable, "-u", ROOT / "examples/digits.py", "--epochs=40"]
        return subprocess.Popen([*demo, f"--checkpoint={tmp_path / name}"], stdout=subprocess.PIPE)

    rng, steps = random.Random(0), []
    for _ in range(4):
        with start("broken") as process:
            next(line for line in process.stdout if line.startswith(b"epoch"))
            time.sleep(rng.uniform(0, 0.01))
            process.kill()
        assert process.returncode == -signal.SIGKILL
        steps.append(step_in(tmp_path / "broken"))
    assert steps == sorted(set(steps))
    for name in ("broken", "unbroken"):
        with start(name) as process:
            assert (b"resumed at step" in process.stdout.read()) == (name == "broken")
    assert (tmp_path / "broken").read_bytes() == (tmp_path / "unbroken").read_bytes()
    assert sorted(os.listdir(tmp_path)) == ["broken", "unbroken"]
