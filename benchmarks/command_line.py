"""Whole processes: `firmstep train` and `Session.fit` against eager PyTorch; `firmstep plan`."""

import compileall
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from harness import WORKLOADS, duration, print_table, ratio
from safetensors.numpy import save_file

import firmstep
from firmstep.executorch import export

BATCH, ROWS, ROUNDS = 32, (4_000, 40_000), 3
FIRMSTEP = "-m", "firmstep"

MODELS = """
from torch import nn

class Net(nn.Sequential):
    def forward(self, x, labels):
        return nn.functional.cross_entropy(super().forward(x), labels)

def perceptron():
    return Net(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))

def conv_net():
    return Net(
        *(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(8, 16, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(400, 10)),
    )
"""

EAGER = f"""
import sys, numpy, torch, models
model = getattr(models, sys.argv[1])()
model.load_state_dict(torch.load("model.pt"))
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
x, labels = map(torch.from_numpy, numpy.load("data.npz").values())
for rows in torch.randperm(len(x)).split({BATCH})[: len(x) // {BATCH}]:
    optimizer.zero_grad()
    model(x[rows], labels[rows]).backward()
    optimizer.step()
torch.save(model.state_dict(), "trained.pt")
"""

FIT = """
import numpy, firmstep, firmstep.executorch
module = firmstep.executorch.Module("model.pte")
firmstep.Session(module, firmstep.AdamW(module.parameters)).fit(*numpy.load("data.npz").values())
module.save("trained.pte")
"""

LIST_SHAPES = """
import safetensors
with safetensors.safe_open("model.safetensors", "numpy") as file:
    print({name: file.get_slice(name).get_shape() for name in file.keys()})
"""


def race_processes(rounds: int, *commands: tuple[str, ...]) -> list[float]:
    """Median seconds for Python to run with each of these arguments. They take turns."""

    def seconds(arguments: tuple[str, ...]) -> float:
        start = time.perf_counter()
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        return time.perf_counter() - start

    turns = [list(map(seconds, commands)) for _ in range(rounds)]
    return list(map(statistics.median, zip(*turns, strict=True)))


def training_rows(name: str) -> list[list[str]]:
    exec(MODELS, models := {})
    model, rows = models[name](), []
    x, labels = torch.rand(max(ROWS), 1, 28, 28), torch.randint(10, (max(ROWS),))
    torch.save(model.state_dict(), "model.pt")
    export(model, (x[:BATCH], labels[:BATCH]), "model.pte")
    for count in ROWS:
        np.savez("data.npz", x=x[:count], labels=labels[:count])
        train = *FIRMSTEP, "train", "model.pte", "data.npz", "--force"
        eager, *ours = race_processes(ROUNDS, ("-c", EAGER, name), train, ("-c", FIT))
        cells = (f"{seconds:.2f} s, {ratio(eager, seconds)}" for seconds in ours)
        rows.append([name, f"{count // BATCH:,}", f"{eager:.2f} s", *cells])
    return rows


def planning_rows() -> list[list[str]]:
    shapes = enumerate(WORKLOADS["resnet-18"])
    weights = {f"layers.{index}.weight": np.ones(shape, np.float32) for index, shape in shapes}
    save_file(weights, "model.safetensors")
    commands = {
        "Python imports NumPy": ("-c", "import numpy"),
        "safetensors lists resnet-18's shapes": ("-c", LIST_SHAPES),
        "`firmstep --help`": (*FIRMSTEP, "--help"),
        "`firmstep plan` on resnet-18": (*FIRMSTEP, "plan", "model.safetensors"),
    }
    times = race_processes(15, *commands.values())
    return [[name, duration(seconds)] for name, seconds in zip(commands, times, strict=True)]


if __name__ == "__main__":
    compileall.compile_dir(firmstep.__path__[0], quiet=1)  # as pip does, unless it is editable
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        Path("models.py").write_text(MODELS)
        print_table("Starting up", ["Process", "Time"], planning_rows())
        print_table(
            "One epoch, from the process's start to the saved model",
            ["Model", "Steps", "Eager, fused AdamW", "`firmstep train`", "`Session.fit`"],
            [row for name in ("perceptron", "conv_net") for row in training_rows(name)],
        )
