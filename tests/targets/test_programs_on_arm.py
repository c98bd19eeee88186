"""The stored programs, which use every kernel and function, give the host's bits on Arm."""

import pytest
from cross import AARCH64, CORE, CORTEX_M4F, ENGINE, HOST, ROOT, call

from support.native import SEMIHOSTED
from support.programs import FOLDER, PATHS


def harness(target, folder, *options):
    sources = f"-I{ROOT}/runtime/host", FOLDER / "run.c", *CORE, *ENGINE
    return target.link(folder / "run", *options, *sources)


@pytest.fixture(scope="module")
def on_host(tmp_path_factory):
    return call(harness(HOST, tmp_path_factory.mktemp("host"), "-Og"), *PATHS)


def test_aarch64_with_and_without_neon(on_host, tmp_path):
    assert call(*AARCH64.emulator, harness(AARCH64, tmp_path, "-O2"), *PATHS) == on_host


def test_a_cortex_m4f_with_its_smaller_tiles(on_host, tmp_path):
    large_heap = "-Wl,-Tdata=0x21000000"  # the board has 16 MiB there, and only 4 after the code
    program = harness(CORTEX_M4F, tmp_path, "-Os", *SEMIHOSTED, large_heap)
    names = " ".join(path.name for path in PATHS)
    assert call(*CORTEX_M4F.emulator, program, "-append", names, cwd=FOLDER) == on_host
