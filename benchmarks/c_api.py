"""Times AdamW from a C program, taking turns with torch's fused AdamW, on two threads."""

import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

import torch
from cross import CORE, HOST, ROOT, call
from harness import BACKEND, Shapes, duration, on_each_backend, print_table, race, ratio
from numpy_step import MODELS, torch_step

CALLS = ["fstep_plan", "fstep_create", "fstep_step"]


def measure(program: Path, shapes: Shapes) -> list[str]:
    fused, *_ = torch_step(torch.optim.AdamW, shapes, fused=True)
    arguments = ["x".join(map(str, shape)) for shape in shapes]
    times = defaultdict(list)
    for _ in range(3):
        times["fused"] += race({"fused": fused}, rounds=1).values()
        for name, seconds in map(str.split, call(program, *arguments).splitlines()):
            times[name].append(float(seconds))
    middle = {name: statistics.median(seconds) for name, seconds in times.items()}
    return [*(duration(middle[name]) for name in CALLS), ratio(middle["fused"], middle[CALLS[-1]])]


def main() -> None:
    torch.set_num_threads(2)
    host = ROOT / "runtime/host"
    sources = Path(__file__).with_suffix(".c"), host / "pool.c", *CORE
    with tempfile.TemporaryDirectory() as folder:
        flags = (
            "-O2",
            "-fno-math-errno",
            "-pthread",
            f"-I{host}",
            f"-DBACKEND=FSTEP_{BACKEND.upper()}",
        )
        program = HOST.link(Path(folder, "c_api"), *flags, *sources)
        rows = [[model, *measure(program, shapes)] for model, shapes in MODELS.items()]
    print_table("The C API", ["Model", *CALLS, "Step, against fused torch"], rows)


if __name__ == "__main__":
    on_each_backend(main)
