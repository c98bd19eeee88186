"""Times all that reads or writes a checkpoint, beside torch's way with the same AdamW state."""

import argparse
import contextlib
import copy
import ctypes
import io
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from harness import UNTUNED, WORKLOADS, Shapes, duration, print_table, race, ratio

import firmstep
from firmstep import cli


def resident(field: str) -> int:
    line = next(x for x in Path("/proc/self/status").read_text().splitlines() if field in x)
    return int(line.split()[1]) * 1024


def extra_memory(call: Callable[[], object]) -> str:
    ctypes.CDLL(None).malloc_trim(0)  # or memory that was freed before would be reused unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    call()
    return f"{max(resident('VmHWM') - before, 0) / 2**20:.1f} MiB"


def command(*words: object) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        assert cli.main(list(map(str, words))) == 0


def compare(name: str, shapes: Shapes, folder: Path) -> list[list[str]]:
    rng = np.random.default_rng(0)
    params = {f"layer.{i}": rng.standard_normal(s, np.float32) for i, s in enumerate(shapes)}
    opt = firmstep.AdamW(params)
    opt.step({key: value + 1 for key, value in params.items()})
    weights = {key: torch.tensor(value) for key, value in params.items()}
    peer = torch.optim.AdamW(weights.values())
    for weight in weights.values():
        weight.grad = weight + 1
    peer.step()

    ours, theirs, plain = folder / "ours", folder / "peer.pt", folder / "plain.safetensors"
    state, snapshot = {"model": weights, "optimizer": peer.state_dict()}, opt.checkpoint()

    def torch_save() -> None:
        with open(theirs, "wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())

    def torch_resume(saved: dict) -> None:
        for key, weight in weights.items():
            weight.copy_(saved["model"][key])
        peer.load_state_dict(saved["optimizer"])

    def torch_restore() -> None:  # load_state_dict alone would share the snapshot's moments
        torch_resume({**torch_snapshot, "optimizer": copy.deepcopy(torch_snapshot["optimizer"])})

    def torch_convert() -> None:
        safetensors.torch.save_file(torch.load(theirs)["model"], plain)
        with open(plain) as file:
            os.fsync(file.fileno())

    torch_snapshot = copy.deepcopy(state)
    jobs = {
        "save": (lambda: opt.save(ours), {"torch.save + fsync": torch_save}),
        "load": (
            lambda: opt.load(ours),
            {
                "torch.load": lambda: torch.load(theirs),
                "torch.load + load_state_dict": lambda: torch_resume(torch.load(theirs)),
            },
        ),
        "checkpoint": (opt.checkpoint, {"deepcopy": lambda: copy.deepcopy(state)}),
        "restore": (lambda: opt.restore(snapshot), {"deepcopy + load_state_dict": torch_restore}),
        "inspect": (lambda: command("inspect", ours), {"torch.load": lambda: torch.load(theirs)}),
        "convert": (
            lambda: command("convert", ours, plain, "--force"),
            {"torch.load + save_file + fsync": torch_convert},
        ),
    }
    label = f"{name}, {sum(value.size for value in params.values()):,} weights"
    rows = []
    for job, (call, rivals) in jobs.items():
        memory, times = extra_memory(call), race({job: call, **rivals}, rounds=3)
        for rival in rivals:
            gain = ratio(times[rival], times[job], 2)
            rows.append(
                [label, job, duration(times[job]), rival, duration(times[rival]), gain, memory]
            )
    return rows


def many_tensors(folder: Path) -> list[list[str]]:
    """Without torch, which would take minutes."""
    opt = firmstep.AdamW({f"layer.{i}": np.ones((4, 4), np.float32) for i in range(100_000)})
    opt.step({name: value + 1 for name, value in opt.params.items()})
    path, snapshot = folder / "many", opt.checkpoint()
    jobs = {
        "save": lambda: opt.save(path),
        "load": lambda: opt.load(path),
        "checkpoint": opt.checkpoint,
        "restore": lambda: opt.restore(snapshot),
    }
    return [[job, duration(seconds)] for job, seconds in race(jobs, rounds=1).items()]


def main() -> None:
    shapes = WORKLOADS | UNTUNED
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet-18", "mlp", *UNTUNED])
    parser.add_argument("--folder", default=".", help="where to write; /tmp may be in memory")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        rows = [row for name in args.models for row in compare(name, shapes[name], Path(folder))]
        many = many_tensors(Path(folder))
    header = ["Model", "Job", "firmstep", "Peer", "Its time", "Speed-up", "Extra memory"]
    print_table("Checkpoints, with the file in the page cache", header, rows)
    print_table("100,000 tensors of 4 x 4", ["Job", "firmstep"], many)


if __name__ == "__main__":
    main()
