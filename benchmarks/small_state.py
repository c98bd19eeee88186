"""Times int8 state against the other 8-bit optimizers, and state on disk against state in RAM."""

import functools
import mmap
import os
import tempfile
from pathlib import Path

import bitsandbytes
import torchao.optim
from harness import WORKLOADS, duration, on_each_backend, print_table, race, ratio
from numpy_step import our_step, random_arrays, torch_step

import firmstep

SHAPES = WORKLOADS["resnet-18"]
MADV_PAGEOUT = 21  # Linux; the mmap module has no name for it


def against_peers() -> None:
    arrays = random_arrays(SHAPES), random_arrays(SHAPES)
    peers = {"bitsandbytes": bitsandbytes.optim.AdamW8bit, "torchao": torchao.optim.AdamW8bit}
    contenders = {name: torch_step(kind, SHAPES)[0] for name, kind in peers.items()}
    times = race(contenders | {"ours": our_step(firmstep.AdamW, arrays, state_dtype="int8")}, 3)
    rows = [[name, duration(times[name]), ratio(times[name], times["ours"], 20)] for name in peers]
    print_table("int8 AdamW at 11.7 M weights", ["peer", "its step", "times faster (target)"], rows)


def evicted_step(arena: mmap.mmap, step: functools.partial[object]) -> None:
    """What a step costs when the state does not fit in RAM: all of it is read and written."""
    step()
    arena.flush()
    arena.madvise(MADV_PAGEOUT)


def on_disk(folder: str | os.PathLike[str]) -> None:
    rows = []
    for dtype in ("float32", "int8"):
        arrays = random_arrays(SHAPES), random_arrays(SHAPES)
        size = firmstep.plan(arrays[0], state_dtype=dtype).nbytes
        cached, evicted = (firmstep.file_arena(folder, size) for _ in range(2))
        step = functools.partial(our_step, firmstep.AdamW, arrays, state_dtype=dtype)
        contenders = {
            "ram": step(),
            "cached": step(arena=cached),
            "evicted": functools.partial(evicted_step, evicted, step(arena=evicted)),
        }
        rows.append([dtype, *map(duration, race(contenders, rounds=3).values())])
    header = ["state", "in RAM", "on disk, cached", "on disk, evicted after every step"]
    print_table("An AdamW step at 11.7 M weights", header, rows)


def main() -> None:
    with tempfile.TemporaryDirectory(dir=Path(__file__).parent) as scratch:
        on_disk(scratch)
    against_peers()


if __name__ == "__main__":
    on_each_backend(main)
