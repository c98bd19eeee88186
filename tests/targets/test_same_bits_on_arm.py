"""The core's C tests pass on each target, and print the host's digest of the bits.

The core is compiled as in someone else's build, with no flag but the one that is named.
"""

import re
import shutil

import numpy as np
import pytest
from cross import (
    AARCH64,
    CORE,
    CORTEX_M0,
    CORTEX_M3,
    CORTEX_M4F,
    CORTEX_M55,
    ENGINE,
    HOST,
    ROOT,
    Target,
    call,
)

from support import elementary
from support.native import SEMIHOSTED

TESTS = sorted((ROOT / "tests/c").glob("*.c"))


def clang(*flags):
    return Target(("clang", *flags))


def clang_for(target):
    """GCC gives enums on a Cortex-M the smallest size, and it builds the tests."""
    return clang("--target=arm-none-eabi", "-ffreestanding", "-fshort-enums", *target.compiler[1:])


def digests(target, folder, *flags, compiler=None, core=CORE):
    objects = (compiler or target).compile(core, folder / "core", *flags)
    start = SEMIHOSTED if "-mthumb" in target.compiler else []
    options = "-O1", "-ffp-contract=off", "-Wl,-z,noexecstack"
    output = target.run(target.link(folder / "tests", *options, *start, *TESTS, *objects))
    assert re.search(r"^[1-9]\d* checks, 0 failed", output, re.MULTILINE)
    return dict(re.findall(r"^digest (\w+) (\w+)", output, re.MULTILINE))


@pytest.fixture(scope="module")
def on_host(tmp_path_factory):
    return digests(HOST, tmp_path_factory.mktemp("host"), "-O2", "-ffp-contract=off")


BUILDS = {
    "Cortex-M0": (CORTEX_M0, "-Os", None),
    "Cortex-M3": (CORTEX_M3, "-O2", None),
    "Cortex-M4F, small": (CORTEX_M4F, "-Os", None),
    "Cortex-M4F, whole program": (CORTEX_M4F, "-O2 -flto", None),
    "Cortex-M4F, Clang": (CORTEX_M4F, "-Oz", clang_for(CORTEX_M4F)),
    "Cortex-M55": (CORTEX_M55, "-O3", None),
    "Cortex-M55, Clang": (CORTEX_M55, "-O3 -fno-math-errno", clang_for(CORTEX_M55)),
    "aarch64": (AARCH64, "-O2", None),
    "aarch64, Clang": (AARCH64, "-O2", clang("--target=aarch64-linux-gnu", "-ffreestanding")),
    "host, small": (HOST, "-Os", None),
    "host, native": (HOST, "-O3 -march=native", None),
    "host, native, Clang": (HOST, "-O3 -march=native", clang()),
}


@pytest.mark.parametrize("build", BUILDS)
def test_a_build_gives_the_bits_of_the_host(build, on_host, tmp_path):
    target, flags, compiler = BUILDS[build]
    found = digests(target, tmp_path, *flags.split(), compiler=compiler)
    assert found["scalar"] == on_host["scalar"]
    assert found == {name: on_host.get(name, on_host["scalar"]) for name in found}
    assert ("neon" in found) == (target is AARCH64)


def test_without_its_pragma_the_core_would_give_other_bits(on_host, tmp_path):
    source = shutil.copytree(ROOT / "runtime/src", tmp_path / "src")
    base = source / "base/base.h"
    base.write_text(base.read_text().replace("fp-contract=off", "fp-contract=fast"))
    found = digests(CORTEX_M4F, tmp_path, "-O2", core=sorted(source.rglob("*.c")))
    assert found["scalar"] != on_host["scalar"]


@pytest.mark.parametrize("level", ["-Os", "-O3"])
@pytest.mark.parametrize("compiler", [CORTEX_M55, clang_for(CORTEX_M55)], ids=["GCC", "Clang"])
def test_no_compiler_uses_heliums_floats_which_flush_subnormals(compiler, level, tmp_path):
    objects = compiler.compile(CORE + ENGINE, tmp_path / "core", level, "-fno-math-errno")
    code = call("arm-none-eabi-objdump", "-d", "-m", "armv8.1-m.main", *objects)
    assert re.search(r"\.f32\s+s\d", code)
    assert not re.findall(r"\w+\.f32\s+q\d", code)


def elementary_results(target, backend, folder, *flags, compiler=None):
    lanes = elementary.lanes_flag(backend)
    objects = (compiler or target).compile([elementary.FUNCTIONS], folder / "core", lanes, *flags)
    start = SEMIHOSTED if "-mthumb" in target.compiler else []
    program = target.link(folder / "main", "-Wl,-z,noexecstack", *start, elementary.MAIN, *objects)
    columns = np.hstack([[elementary.arguments(2000)] * 3, elementary.triples(2000)])
    return elementary.evaluate(program, target.run, columns)


@pytest.fixture(scope="module")
def elementary_on_host(tmp_path_factory):
    return elementary_results(HOST, "scalar", tmp_path_factory.mktemp("elementary"), "-O2")


@pytest.mark.parametrize(
    ("build", "backend"),
    [
        ("Cortex-M0", "scalar"),
        ("Cortex-M3", "scalar"),
        ("Cortex-M4F, small", "scalar"),
        ("Cortex-M4F, Clang", "scalar"),
        ("Cortex-M55", "scalar"),
        ("aarch64", "neon"),
        ("aarch64, Clang", "scalar"),
    ],
)
def test_elementary_functions_give_the_hosts_bits(build, backend, elementary_on_host, tmp_path):
    target, flags, compiler = BUILDS[build]
    found = elementary_results(target, backend, tmp_path, *flags.split(), compiler=compiler)
    elementary.assert_same_bits(found, elementary_on_host)


WITH_FUSED_MULTIPLY_ADD = {
    "Cortex-M4F": CORTEX_M4F,
    "Cortex-M4F, Clang": clang_for(CORTEX_M4F),
    "aarch64": AARCH64,
    "aarch64, Clang": clang("--target=aarch64-none-elf"),
    "RISC-V, Clang": clang("--target=riscv32-none-elf", "-march=rv32imafc"),
}


@pytest.mark.parametrize("name", WITH_FUSED_MULTIPLY_ADD)
def test_with_the_instruction_elementary_functions_call_nothing(name, tmp_path):
    flags = "-Os", "-ffreestanding", elementary.lanes_flag("scalar")
    objects = WITH_FUSED_MULTIPLY_ADD[name].compile([elementary.FUNCTIONS], tmp_path / "o", *flags)
    assert call("nm", "--undefined-only", *objects) == ""
