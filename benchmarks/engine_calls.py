"""Every call of the engine, at one row, the usual batch and ten times that, with default settings.

The peer is eager torch, and for predictions ONNX Runtime too. "C" is the C function by itself.
"""

import argparse
import os
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
from harness import BACKEND, duration, on_each_backend, print_table, race
from models import MODELS, UNTUNED, workload
from peers import LEARNING_RATE, ort_prediction, torch_step

import firmstep
from firmstep.lowlevel import ffi, lib

BATCHES = 4  # in the data that `fit` is given


def from_c(session: firmstep.Session, arrays: list) -> dict:
    engine, optimizer = session.module.cdata, session.optimizer.handle.cdata
    pointers, rows = session.module.inputs.pointers(arrays)
    batch, loss = (ffi.new("void *[]", pointers), rows), ffi.new("float *")
    output = ffi.from_buffer("float[]", session.predict(arrays[0]))
    return {
        "step": partial(lib.fstep_train, engine, optimizer, *batch, loss, ffi.NULL, ffi.NULL),
        "evaluate": partial(lib.fstep_evaluate, engine, *batch, loss, ffi.NULL),
        "predict": partial(lib.fstep_predict, engine, *batch, output, ffi.NULL),
    }


def from_torch(name: str, rows: int, data: list[torch.Tensor], path: Path) -> dict:
    (model, batch), frozen = workload(name, rows), workload(name, rows).model.eval()
    step = torch_step(model, batch)

    def fit():
        for chosen in torch.randperm(len(data[0])).split(rows):
            for tensor, source in zip(batch, data, strict=True):
                torch.index_select(source, 0, chosen, out=tensor)
            step()

    def save():
        with path.open("wb") as file:
            torch.save(model.state_dict(), file)
            os.fsync(file.fileno())

    def load():
        frozen.load_state_dict(torch.load(path))
        torch.optim.AdamW(frozen.parameters(), fused=True)

    return {
        "step": step,
        "fit": fit,
        "evaluate": torch.no_grad()(partial(frozen, *batch)),
        "predict": torch.no_grad()(partial(frozen.net, batch[0])),
        "save": save,
        "load": load,
    }


def measure(name: str, rows: int, folder: Path) -> list[str]:
    model, batch = workload(name, rows)
    start = time.perf_counter()
    program = firmstep.compile(model, batch)
    cells = [name, str(rows), f"{time.perf_counter() - start:.1f} s"]

    session, path = program.session(lr=LEARNING_RATE, backend=BACKEND), folder / "net.fprog"
    arrays, data = [x.numpy() for x in batch], [torch.cat([x] * BATCHES) for x in batch]
    ours = {
        "step": partial(session.train_step, *arrays),
        "fit": partial(session.fit, *(x.numpy() for x in data)),
        "evaluate": partial(session.module.evaluate, *arrays),
        "predict": partial(session.predict, arrays[0]),
        "save": partial(session.module.save, path),
        "load": lambda: firmstep.load_program(path).session(),
    }
    in_c, theirs = from_c(session, arrays), from_torch(name, rows, data, folder / "net.pt")
    for call in ours:
        contenders = {"ours": ours[call], "torch": theirs[call]}
        if call in in_c:
            contenders["C"] = in_c[call]
        if call == "predict":
            contenders["ort"] = ort_prediction(*workload(name, rows))
        times = race(contenders, rounds=3)
        gain = min(times["torch"], times.get("ort", times["torch"])) / times["ours"]
        share = f", C {times['C'] / times['ours']:.0%}" if call in in_c else ""
        cells.append(f"{duration(times['ours'])}: {gain:.2f}x{share}")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=[*MODELS, *UNTUNED], default=list(UNTUNED))
    args = parser.parse_args()
    firmstep.compile(*workload("mlp"))  # does the imports, which are not to be timed
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        usual = {name: len(workload(name).batch[0]) for name in args.models}
        sizes = [(name, rows) for name, n in usual.items() for rows in sorted({1, n, 10 * n})]
        table = [measure(name, rows, Path(folder)) for name, rows in sizes]
    header = ["Model", "Rows", "compile", "Step", "fit", "evaluate", "predict", "Save", "Load"]
    print_table("Our time, and how many times faster that is", header, table)


if __name__ == "__main__":
    on_each_backend(main)
