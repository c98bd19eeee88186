"""The C core without Python: tests/c under sanitizers, strict warnings, and what it links to."""

import re

import pytest

import firmstep
from support.native import CORE, ENGINE, POOL, ROOT, SANITIZERS, build, run

TESTS = ROOT / "tests/c"


def test_the_c_tests_pass_under_sanitizers_with_one_digest_for_all_backends(tmp_path):
    output = run(build(tmp_path / "tests", *SANITIZERS, *TESTS.glob("*.c"), *CORE))
    digests = dict(re.findall(r"^digest (\w+) (\w+)$", output, re.MULTILINE))
    assert sorted(digests) == sorted(firmstep.backends())
    assert len(set(digests.values())) == 1


def test_the_thread_pool_passes_under_sanitizers(tmp_path):
    sources = TESTS / "host/stress_pool.c", POOL
    assert run(build(tmp_path / "pool", *SANITIZERS, *sources, "-pthread", "-lm")) == ""


@pytest.mark.parametrize("level", ["-O2", "-Os"])
def test_the_core_needs_no_allocator_no_library_and_no_writable_global(tmp_path, level):
    headers = run("cc", "-print-file-name=include").strip()
    freestanding = ["-ffreestanding", "-nostdinc", "-isystem", headers, "-nostdlib"]
    plain = ["-fno-pic", "-fno-stack-protector"]
    core = build(tmp_path / "core.o", level, *freestanding, *plain, "-r", *CORE, *ENGINE)
    symbols = [line.split()[:2] for line in run("nm", "-P", core).splitlines()]
    needed = {name for name, kind in symbols if kind == "U"}
    assert needed <= {"memcpy", "memmove", "memset", "memcmp"}
    assert [name for name, kind in symbols if kind in "bBdDC"] == []
    exported = [name for name, kind in symbols if kind in "TR"]
    assert {"fstep_step", "fstep_train"} <= {*exported}
    assert [name for name in exported if not name.startswith("fstep_")] == []


def test_the_work_of_set_up_and_step_grows_nearly_linearly(tmp_path):
    core = build(tmp_path / "core.o", "-fsanitize-coverage=trace-pc", "-nostdlib", "-r", *CORE)
    program = build(tmp_path / "count", TESTS / "host/count_work.c", core, "-lm")
    few, many = (int(run(program, count)) / count for count in (200, 10_000))
    assert few > 10
    assert many < 2.5 * few


def test_the_file_medium_suits_the_system_calls_of_macos(tmp_path):
    output = run(build(tmp_path / "macos", ROOT / "tests/core/checkpoints/macos.c"))
    assert output.splitlines() == [
        "read 1, written 1",
        "synced 1: 1 full, 0 plain",
        "synced 1: 0 full, 1 plain",  # a file system without F_FULLFSYNC
        "synced 0: 0 full, 0 plain",  # an I/O error
    ]
