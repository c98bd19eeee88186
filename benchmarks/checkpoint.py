"""Times save and load beside torch.save (plus fsync) and torch.load of the same AdamW state."""

import argparse
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from harness import UNTUNED, WORKLOADS, Shapes, duration, print_table, race, ratio

import firmstep


def resident(field: str) -> int:
    line = next(x for x in Path("/proc/self/status").read_text().splitlines() if field in x)
    return int(line.split()[1]) * 1024


def extra_memory(call: Callable[[], object]) -> str:
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = resident("VmRSS")
    call()
    return f"{max(resident('VmHWM') - before, 0) / 2**20:.1f} MiB"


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

    def torch_save() -> None:
        with open(folder / "peer.pt", "wb") as file:
            torch.save({"model": weights, "optimizer": peer.state_dict()}, file)
            file.flush()
            os.fsync(file.fileno())

    def torch_resume() -> None:
        saved = torch.load(folder / "peer.pt")
        for key, weight in weights.items():
            weight.copy_(saved["model"][key])
        peer.load_state_dict(saved["optimizer"])

    ours = {"save": lambda: opt.save(folder / "ours"), "load": lambda: opt.load(folder / "ours")}
    memory = {job: extra_memory(call) for job, call in ours.items()}
    times = race({"save": ours["save"], "torch.save + fsync": torch_save}, rounds=3)
    times |= race(
        {
            "load": ours["load"],
            "torch.load": lambda: torch.load(folder / "peer.pt"),
            "torch.load + load_state_dict": torch_resume,
        },
        rounds=3,
    )
    label = f"{name}, {sum(value.size for value in params.values()):,} weights"
    rows = []
    for rival in (key for key in times if key not in ours):
        job = "save" if "save" in rival else "load"
        mine, theirs = times[job], times[rival]
        figures = duration(mine), rival, duration(theirs), ratio(theirs, mine, 2), memory[job]
        rows.append([label, job, *figures])
    return rows


def main() -> None:
    shapes = WORKLOADS | UNTUNED
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet-18", "mlp", *UNTUNED])
    parser.add_argument("--folder", default=".", help="where to write; /tmp may be in memory")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        rows = [row for name in args.models for row in compare(name, shapes[name], Path(folder))]
    header = ["Model", "Job", "firmstep", "Peer", "Its time", "Speed-up", "Extra memory"]
    print_table("Checkpoints, with the file in the page cache", header, rows)


if __name__ == "__main__":
    main()
