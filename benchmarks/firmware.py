"""What the core costs on a Cortex-M4F: flash, RAM, stack and instructions a weight."""

import re
import tempfile
from pathlib import Path
from typing import NamedTuple

from cross import CORE, CORTEX_M4F, INCLUDE, ON_BOARD, SMALL, call
from stack_depth import deepest_stacks


def functions_in(header: str) -> list[str]:
    return re.findall(r"^\w[\w *]*\b(fstep_\w+)\(", (INCLUDE / header).read_text(), re.MULTILINE)


API = functions_in("firmstep.h")

_STEP = ["fstep_default_hyper", "fstep_create", "fstep_step"]
USES = {
    "float32 AdamW": [*_STEP, "fstep_adamw"],
    "float32 SGD": [*_STEP, "fstep_sgd"],
    "int8 AdamW": [*_STEP, "fstep_adamw", "fstep_int8_state"],
    "float32 AdamW, flash store": [*_STEP, "fstep_adamw", "fstep_store_save", "fstep_store_load"],
    "everything": API,
}
"""The functions that a program calls. The linker keeps what they reach."""


class Flash(NamedTuple):
    ours: int
    """Code and constants."""
    with_lto: int
    libgcc: int
    libc: int
    static_data: int


class Step(NamedTuple):
    instructions_per_weight: float
    stack: int


def _bytes_in(sections: str, program: Path) -> int:
    table = call("arm-none-eabi-size", "-A", program)
    return sum(map(int, re.findall(rf"^\.(?:{sections})\s+(\d+)", table, re.MULTILINE)))


class Linker:
    """Measures what is left of some sources when a program calls only some functions."""

    def __init__(self, folder: Path, sources: list[Path], *flags: str) -> None:
        self._folder, flags = folder, (*SMALL, *flags)
        self._objects = CORTEX_M4F.compile(sources, folder / "core", *flags, "-fcallgraph-info=su")
        self._lto_objects = CORTEX_M4F.compile(sources, folder / "lto", *flags, "-flto")

    def _link(self, functions: list[str], *inputs: str | Path) -> Path:
        program = self._folder / "kept.elf"
        roots = [f"-Wl,--require-defined={name}" for name in functions]
        options = f"-Wl,--gc-sections,--entry={functions[0]},--unresolved-symbols=ignore-all"
        call(*CORTEX_M4F.compiler, "-nostdlib", options, *roots, *inputs, "-o", program)
        return program

    def symbols(self, functions: list[str]) -> list[str]:
        program = self._link(functions, *self._objects)
        return call("arm-none-eabi-nm", "--just-symbols", program).split()

    def flash(self, functions: list[str]) -> Flash:
        def size(sections: str, *libraries: str) -> int:
            return _bytes_in(sections, self._link(functions, *self._objects, *libraries))

        every = "-lm", "-lc_nano", "-lgcc"
        ours, with_libgcc, total = (size("text|rodata", *libs) for libs in ((), ["-lgcc"], every))
        lto = _bytes_in("text|rodata", self._link(functions, *SMALL, "-flto", *self._lto_objects))
        return Flash(ours, lto, with_libgcc - ours, total - with_libgcc, size("data|bss", *every))


class Footprint(Linker):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder, CORE)

    def stacks(self) -> dict[str, int]:
        """The worst case of each public function."""
        depths = deepest_stacks(path.with_suffix(".ci") for path in self._objects)
        return {name: depths[name] for name in API}

    def steps(self) -> dict[str, Step]:
        source = Path(__file__).with_name("firmware_steps.c")
        program = CORTEX_M4F.link(self._folder / "steps", *SMALL, *ON_BOARD, source, *self._objects)
        rows = [line.split("\t") for line in CORTEX_M4F.run(program).splitlines()]
        return {row[0]: Step(int(row[1]) / int(row[2]), int(row[3])) for row in rows}

    def records(self) -> dict[str, int]:
        """Arena bytes besides names and moments."""
        sizes = {
            "handle and one group": "FSTEP_FIXED_BYTES(1)",
            **{
                f"tensor of rank {rank}": f"FSTEP_SLOT_BYTES + {rank} * (sizeof(size_t) + 1)"
                for rank in (1, 2, 4, 8)
            },
        }
        source = self._folder / "records.c"
        source.write_text(f'#include "firmstep.h"\nint sizes[] = {{{", ".join(sizes.values())}}};')
        assembly = call(*CORTEX_M4F.compiler, f"-I{INCLUDE}", "-S", source, "-o", "-")
        return dict(zip(sizes, map(int, re.findall(r"\.word\s+(\d+)", assembly)), strict=True))


def table(title: str, columns: list[str], rows: dict[str, tuple[float, ...]]) -> None:
    print(f"\n{title:32}", *(f"{column:>12}" for column in columns))
    for name, values in rows.items():
        print(f"  {name:30}", *(f"{round(value, 1):12,}" for value in values))


def main() -> None:
    print(f"firmstep on a Cortex-M4F, built with {' '.join(SMALL)}")
    with tempfile.TemporaryDirectory() as folder:
        core = Footprint(Path(folder))
        flash = {name: core.flash(functions) for name, functions in USES.items()}
        table("Flash", ["firmstep", "with -flto", "libgcc", "libc", "static RAM"], flash)
        table("Arena", ["bytes"], {name: (size,) for name, size in core.records().items()})
        stacks = core.stacks()
        stacks["any function"] = max(stacks.values())
        shown = ["fstep_create", "fstep_step", "fstep_store_save", "fstep_store_load"]
        rows = {name: (stacks[name],) for name in [*shown, "any function"]}
        table("Worst-case stack", ["bytes"], rows)
        table("A checked step", ["instr/weight", "stack seen"], core.steps())
    print("\nQEMU counts instructions, not cycles.")


if __name__ == "__main__":
    main()
