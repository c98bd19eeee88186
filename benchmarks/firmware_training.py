"""What a whole training step costs on a Cortex-M4F: instructions, RAM and flash."""

import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from cross import BOARD, CORTEX_M4F, ON_BOARD, SMALL, WARNINGS, Target, call
from firmware import Linker, table
from torch import nn

import firmstep

ROWS = 8
TRAINING = ["firmstep_model_config", "firmstep_model_hyper", "fstep_create_trainer", "fstep_train"]
USES = {
    "training": TRAINING,
    "training, verified": [*TRAINING, "fstep_open_program"],
    "training, verified, flash store": [
        *(*TRAINING, "fstep_open_program", "fstep_save_engine", "fstep_load_engine")
    ],
    "predicting": ["fstep_create_predictor", "fstep_predict"],
}


class Run(NamedTuple):
    instructions: int
    """A step."""
    arena: int
    stack: int
    predictor_arena: int


class Device:
    """Runs firmware_training.c with a program's C folder, and leaves its files in `folder`."""

    def __init__(self, program: firmstep.Program, folder: Path, **settings: Any) -> None:
        self.folder, self.model = folder, folder / "model"
        program.save_c_folder(self.model, **settings)
        self.sources = sorted((self.model / "src").rglob("*.c"))
        self.include = f"-I{self.model}/include"

    def train(self, target: Target, batches: list[tuple[np.ndarray, np.ndarray]], *flags: str) -> Run:
        on_board = ["-Wl,--defsym=ram_size=1M", *ON_BOARD]
        board = on_board if "-mthumb" in target.compiler else [f"-I{BOARD}", BOARD / "host.c"]
        inputs = self.include, *board, Path(__file__).with_suffix(".c"), *self.sources, "-lm"
        call(*target.compiler, *WARNINGS, *flags, *inputs, "-o", self.folder / "train")
        data = b"".join(array.tobytes() for batch in batches for array in batch)
        header = (self.model / "include/firmstep_model.h").read_text()
        (checkpoint_bytes,) = re.findall(r"CHECKPOINT_BYTES (\d+)", header)
        (self.folder / "batches.bin").write_bytes(data)
        (self.folder / "store.bin").write_bytes(bytes(2 * (int(checkpoint_bytes) + 16)))
        (self.folder / "predictions.bin").write_bytes(b"")
        return Run(*map(int, target.run(self.folder / "train").split()))

    def linker(self) -> Linker:
        return Linker(self.folder, self.sources, self.include)


class Workload(NamedTuple):
    model: nn.Module
    shape: tuple[int, ...]
    options: dict[str, Any]

    def batches(self, count: int) -> list[tuple[np.ndarray, np.ndarray]]:
        rng = np.random.default_rng(0)
        shape = ROWS, *self.shape
        return [(rng.standard_normal(shape, np.float32), rng.integers(10, size=ROWS)) for _ in range(count)]

    def compile(self, **options: Any) -> firmstep.Program:
        options = {"loss": "cross_entropy", "threads": 1} | self.options | options
        return firmstep.compile(self.model, self.batches(1)[0], **options)


def mlp() -> Workload:
    return Workload(nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)), (64,), {})


def convnet() -> Workload:
    model = nn.Sequential(
        *(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(400, 10)),
    )
    return Workload(model, (1, 28, 28), {})


def ds_cnn() -> Workload:
    """The shapes of MLPerf Tiny's keyword spotter. Its last block and its head are trained."""

    def conv(*arguments: Any, **keywords: Any) -> list[nn.Module]:
        return [nn.Conv2d(*arguments, bias=False, **keywords), nn.BatchNorm2d(64).eval().requires_grad_(False), nn.ReLU()]

    blocks = [nn.Sequential(*conv(64, 64, 3, 1, 1, groups=64), *conv(64, 64, 1)) for _ in range(4)]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 12)
    model = nn.Sequential(*conv(1, 64, (10, 4), 2, (5, 1)), *blocks, *head)
    model[:6].requires_grad_(False)
    return Workload(model, (1, 49, 10), {})


CASES = {
    "mlp": (mlp, {}),
    "convnet": (convnet, {"budget": "126KiB"}),
    "convnet, int8 state": (convnet, {"budget": "94KiB", "state_dtype": "int8"}),
    "ds_cnn, last block": (ds_cnn, {"budget": "224KiB"}),
}


def measure(case: str, folder: Path) -> tuple[Run, Device]:
    torch.manual_seed(0)
    make, options = CASES[case]
    workload = make()
    device = Device(workload.compile(**options), folder)
    return device.train(CORTEX_M4F, workload.batches(2), *SMALL), device


def main() -> None:
    print(f"\nTraining on a Cortex-M4F with AdamW and {ROWS} rows, built with {' '.join(SMALL)}")
    with tempfile.TemporaryDirectory() as folder:
        results = {case: measure(case, Path(folder, str(n))) for n, case in enumerate(CASES)}
        runs = {case: run for case, (run, _) in results.items()}
        table("A step", ["instructions", "arena", "stack", "predictor"], runs)
        linker = results["convnet"][1].linker()
        flash = {name: linker.flash(functions) for name, functions in USES.items()}
        table("Flash for the convnet", ["firmstep", "with -flto", "libgcc", "libc", "static RAM"], flash)


if __name__ == "__main__":
    main()
