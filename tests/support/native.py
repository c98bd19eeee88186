"""Builds C programs against the core with the system's compiler."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
ENGINE = sorted((ROOT / "runtime/src/engine").rglob("*.c"))
CORE = sorted({*(ROOT / "runtime/src").rglob("*.c")} - {*ENGINE})  # all that the optimizer needs
POOL = ROOT / "runtime/host/pool.c"

STRICT = [
    *("-std=c11", "-Werror", "-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Wconversion", "-Wvla"),
    *("-Wdouble-promotion", "-Wstrict-prototypes", "-Wmissing-prototypes", "-Wundef"),
]
SANITIZERS = ["-O1", "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]

#: What a Cortex-M program needs in order to use stdio under QEMU.
SEMIHOSTED = [
    ROOT / "tests/targets/start.c",
    "--specs=rdimon.specs",
    "-Wl,--section-start=.vectors=0,--defsym=__stack=0x20080000",
]


def build(output, *arguments, compiler="cc"):
    includes = [f"-I{ROOT}/runtime/{folder}" for folder in ("include", "host")]
    command = [compiler, *STRICT, *includes, "-fno-math-errno", *arguments, "-o", output]
    subprocess.run(command, check=True)
    return output


def run(*command):
    """The program's output. It must succeed."""
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
