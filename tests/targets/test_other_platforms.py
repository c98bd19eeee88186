"""Platforms that cannot be run here: a CPU that QEMU lacks, and some that are only compiled for."""

import sys
from pathlib import Path

import numpy as np
import pytest
from cross import AARCH64, CORE, ENGINE, INCLUDE, ROOT, call

from support.native import STRICT

HOST_FILES = sorted((ROOT / "runtime/host").glob("*.c"))


def test_an_armv8_0_cpu_is_asked_before_its_crc_instruction_is_used(tmp_path):
    sources = Path(__file__).with_name("without_crc.c"), ROOT / "runtime/host/media.c", *CORE
    options = "-march=armv8-a", f"-I{ROOT}/runtime/host", "-Wl,--wrap=getauxval"
    program = AARCH64.link(tmp_path / "program", *options, *sources)
    # Every CPU of QEMU's has CRC32X, so turn each into an instruction that is not defined.
    words = np.memmap(program, "<u4", "r+", shape=program.stat().st_size // 4)
    words[words & 0xFFE0FC00 == 0x9AC04C00] = 0
    words.flush()
    del words
    call(*AARCH64.emulator, program, "without", cwd=tmp_path)
    with pytest.raises(RuntimeError, match="Illegal instruction"):
        call("sh", "-c", 'ulimit -c 0; "$@"', "sh", *AARCH64.emulator, program, cwd=tmp_path)


@pytest.mark.parametrize(
    "target",
    [
        *("aarch64-macos", "x86_64-macos"),
        *("aarch64-linux-musl", "x86_64-linux-musl", "riscv32-linux-musl"),
        "riscv32-freestanding",
    ],
)
def test_the_runtime_compiles_without_a_warning(target, tmp_path, monkeypatch):
    monkeypatch.setenv("ZIG_GLOBAL_CACHE_DIR", str(tmp_path / "cache"))
    bare = target.endswith("freestanding")
    flags = ["-Os", "-ffreestanding"] if bare else ["-O2"]
    compiler = sys.executable, "-m", "ziglang", "cc", "-target", target, *STRICT, f"-I{INCLUDE}"
    for source in CORE + ENGINE + ([] if bare else HOST_FILES):
        built = tmp_path / f"{source.parent.name}_{source.stem}.o"
        assert call(*compiler, *flags, "-c", source, "-o", built) == ""
        assert built.stat().st_size
