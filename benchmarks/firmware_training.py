"""What a whole training step costs on a Cortex-M4F: instructions, RAM and flash."""

import re
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import models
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

    def train(self, target: Target, batches: list[list[np.ndarray]], *flags: str) -> Run:
        on_board = ["-Wl,--defsym=ram_size=256K", *ON_BOARD]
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


def ds_cnn_last_block(rows: int) -> tuple[nn.Module, tuple[torch.Tensor, ...]]:
    """Its last block and its head are trained, and every batch norm is frozen."""
    model, batch = models.ds_cnn(rows)
    model.net[:-9].requires_grad_(False)
    for layer in model.net:
        if isinstance(layer, nn.BatchNorm2d):
            layer.eval().requires_grad_(False)
    return model, batch


CASES = {
    "mlp": (models.mlp, {}),
    "convnet": (models.convnet, {"budget": "126KiB"}),
    "convnet, int8 state": (models.convnet, {"budget": "94KiB", "state_dtype": "int8"}),
    "ds_cnn, last block": (ds_cnn_last_block, {"budget": "232KiB"}),
}


def measure(case: str, folder: Path) -> tuple[Run, Device]:
    torch.manual_seed(0)
    make, options = CASES[case]
    model, batch = make(ROWS)
    device = Device(firmstep.compile(model, batch, threads=1, **options), folder)
    return device.train(CORTEX_M4F, [[tensor.numpy() for tensor in batch]], *SMALL), device


def main() -> None:
    print(f"\nTraining on a Cortex-M4F with AdamW and {ROWS} rows, built with {' '.join(SMALL)}")
    with tempfile.TemporaryDirectory() as folder:
        results = {case: measure(case, Path(folder, str(n))) for n, case in enumerate(CASES)}
        runs = {case: run for case, (run, _) in results.items()}
        table("A step", ["instructions", "arena", "stack", "predictor"], runs)
        linker = results["convnet"][1].linker()
        flash = {name: linker.flash(functions) for name, functions in USES.items()}
        table(
            "Flash for the convnet",
            ["firmstep", "with -flto", "libgcc", "libc", "static RAM"],
            flash,
        )


if __name__ == "__main__":
    main()
