"""Builds C programs against the core with the system's compiler."""

import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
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


_OBJECTS = tempfile.TemporaryDirectory()


def build(output, *arguments, compiler="cc"):
    """The runtime's files are compiled side by side, and only once for the same options."""
    includes = [f"-I{ROOT}/runtime/{folder}" for folder in ("include", "host")]
    command = (compiler, *STRICT, *includes, "-fno-math-errno")
    options = [x for x in arguments if isinstance(x, str) and x not in ("-r", "-lm", "-nostdlib")]

    def for_linker(argument):
        is_ours = argument in CORE or argument in ENGINE
        return _compiled(argument, *command, *options) if is_ours else argument

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        subprocess.run([*command, *pool.map(for_linker, arguments), "-o", output], check=True)
    return output


@cache
def _compiled(source, *command):
    path = Path(tempfile.mkdtemp(dir=_OBJECTS.name), "object.o")
    subprocess.run([*command, "-c", source, "-o", path], check=True)
    return path


def run(*command):
    """The program's output. It must succeed."""
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
