"""Builds C programs for the desktop and for Arm, and runs the Arm ones under QEMU."""

import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
INCLUDE = ROOT / "runtime/include"
ENGINE = sorted((ROOT / "runtime/src/engine").rglob("*.c"))
CORE = sorted({*(ROOT / "runtime/src").rglob("*.c")} - {*ENGINE})  # all that the optimizer needs
BOARD = ROOT / "examples/firmware/board"

WARNINGS = ["-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Wdouble-promotion", "-Werror"]
SMALL = ["-Os", "-fno-math-errno", "-ffunction-sections", "-fdata-sections"]
ON_BOARD = [
    *("-nostartfiles", "--specs=nano.specs", "-Wl,--gc-sections"),
    *(f"-I{BOARD}", f"-T{BOARD}/cortex_m.ld", BOARD / "cortex_m.c"),
]


def call(*command: str | Path, cwd: Path | None = None) -> str:
    """What the command prints. If it fails, so does this, with that text."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(command, cwd=cwd, text=True, timeout=600, **pipes)
    if done.returncode:
        raise RuntimeError(f"{command[0]} exited with {done.returncode}:\n{done.stdout}")
    return done.stdout


class Target(NamedTuple):
    compiler: tuple[str, ...]
    emulator: tuple[str, ...] = ()

    def compile(self, sources: Iterable[Path], folder: Path, *flags: str) -> list[Path]:
        """Returns the objects, which get `folder` to themselves."""
        folder.mkdir(parents=True)
        objects = []
        for source in sources:
            objects.append(folder / f"{'_'.join(source.parts[-3:-1])}_{source.stem}.o")
            call(*self.compiler, *WARNINGS, f"-I{INCLUDE}", *flags, "-c", source, "-o", objects[-1])
        return objects

    def link(self, program: Path, *inputs: str | Path) -> Path:
        call(*self.compiler, *WARNINGS, f"-I{INCLUDE}", *inputs, "-lm", "-o", program)
        return program

    def run(self, program: Path) -> str:
        return call(*self.emulator, program, cwd=program.parent)


def _cortex_m(cpu: str, machine: str) -> Target:
    # With -icount, virtual time advances by 2^0 ns an instruction, whatever the host does.
    emulator = f"qemu-system-arm -M {machine} -nographic -semihosting -icount shift=0 -kernel"
    return Target(tuple(f"arm-none-eabi-gcc -mthumb {cpu}".split()), tuple(emulator.split()))


HOST = Target(("gcc",))
CORTEX_M0 = _cortex_m("-mcpu=cortex-m0 -mfloat-abi=soft", "mps2-an385")  # its code, on an M3
CORTEX_M3 = _cortex_m("-mcpu=cortex-m3 -mfloat-abi=soft", "mps2-an385")
CORTEX_M4F = _cortex_m("-mcpu=cortex-m4 -mfpu=fpv4-sp-d16 -mfloat-abi=hard", "mps2-an386")
CORTEX_M55 = _cortex_m("-mcpu=cortex-m55 -mfloat-abi=hard", "mps3-an547")
AARCH64 = Target(("aarch64-linux-gnu-gcc", "-static"), ("qemu-aarch64",))
