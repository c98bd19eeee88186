"""Times the NumPy API's step, with every check on, against torch's fused optimizers."""

import argparse
import ctypes
import functools
import math
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import UNTUNED, WORKLOADS, Shapes, duration, print_table, race, ratio

import firmstep

Step = Callable[[], object]
MODELS = WORKLOADS | UNTUNED


def random_arrays(shapes: Shapes) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    return {f"layers.{i}.weight": rng.random(s, np.float32) - 0.5 for i, s in enumerate(shapes)}


def torch_step(kind: Any, shapes: Shapes, **settings: Any) -> tuple[Step, Step]:
    """The step, without and with clipping."""
    params = [torch.tensor(array) for array in random_arrays(shapes).values()]
    for param in params:
        param.grad = param.clone()
    optimizer = kind(params, **settings)
    return optimizer.step, lambda: (torch.nn.utils.clip_grad_norm_(params, 1.0), optimizer.step())


def our_step(kind: Any, arrays: tuple[Any, Any], bound: bool = False, **settings: Any) -> Step:
    params, gradients = arrays
    optimizer = kind(params, **settings)
    optimizer.bind(gradients)
    return optimizer.step if bound else functools.partial(optimizer.step, gradients)


@functools.cache
def limit_library() -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as scratch:
        source, built = Path(__file__).with_name("no_arithmetic.c"), f"{scratch}/limit.so"
        flags = ["-O2", "-march=native", "-fopenmp", "-shared", "-fPIC"]
        subprocess.run(["cc", *flags, source, "-o", built], check=True)
        return ctypes.CDLL(built)


def limit_step(weights: int, threads: int) -> Step:
    lines = weights // 16
    streams = [np.ones(lines * 16 + 16, np.float32) for _ in range(4)]
    aligned = [stream[-stream.ctypes.data % 64 // 4 :] for stream in streams]
    pointers = [array.ctypes.data_as(ctypes.c_void_p) for array in aligned]
    run = limit_library().no_arithmetic
    return functools.partial(run, *pointers, ctypes.c_size_t(lines), threads)


def targets(weights: int, threads: int) -> dict[str, float]:
    if threads != 2:
        return {}
    if weights <= 500_000:
        return {"dict": 6, "bound": 12, "clip": 10, "sgd": 3}
    if weights < 10_000_000:
        return {"dict": 2, "bound": 2, "clip": 3, "sgd": 1}
    return {"dict": 1.2, "bound": 1.2, "clip": 2, "sgd": 1, "int8": 1.6, "int8 clip": 2.5}


def measure(shapes: Shapes, weights: int, threads: int) -> dict[str, float]:
    torch.set_num_threads(threads)
    arrays = random_arrays(shapes), random_arrays(shapes)
    adamw = functools.partial(our_step, firmstep.AdamW, arrays, threads=threads)
    fused, fused_clip = torch_step(torch.optim.AdamW, shapes, fused=True)
    contenders = {
        "fused": fused,
        "dict": adamw(),
        "bound": adamw(bound=True),
        "limit": limit_step(weights, threads),
        "fused clip": fused_clip,
        "clip": adamw(max_grad_norm=1.0),
        "bfloat16": adamw(state_dtype="bfloat16"),
        "int8": adamw(state_dtype="int8"),
        "int8 clip": adamw(state_dtype="int8", max_grad_norm=1.0),
        "fused sgd": torch_step(torch.optim.SGD, shapes, momentum=0.9, fused=True)[0],
        "sgd": our_step(firmstep.SGD, arrays, momentum=0.9, threads=threads),
    }
    return race(contenders, rounds=4, burst=0.01)


def report(models: list[str], threads: int) -> None:
    peers = {"clip": "fused clip", "int8 clip": "fused clip", "sgd": "fused sgd"}
    tables: dict[tuple[str, ...], list[list[str]]] = {
        ("dict", "bound", "clip", "limit", "sgd"): [],
        ("bfloat16", "int8", "int8 clip"): [],
    }
    for model in models:
        weights = sum(map(math.prod, MODELS[model]))
        times, goal = measure(MODELS[model], weights, threads), targets(weights, threads)
        full, small = (
            [ratio(times[peers.get(c, "fused")], times[c], goal.get(c)) for c in columns]
            for columns in tables
        )
        first, second = tables.values()
        first.append([model, f"{weights:,}", duration(times["fused"]), *full])
        second.append([model, *small, f"{times['int8'] / times['dict']:.2f}"])
    header = [
        "model",
        "weights",
        "fused AdamW",
        "dict",
        "bound",
        "clipping",
        "no arithmetic",
        "SGD",
    ]
    print_table(f"Times faster than fused torch (target), threads: {threads}", header, first)
    header = ["model", "bfloat16", "int8", "int8, clipping", "int8 time / our float32 time"]
    print_table(f"Small state against fused float32 torch, threads: {threads}", header, second)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--threads", nargs="+", type=int, default=[2, 1])
    args = parser.parse_args()
    print(f"firmstep on {firmstep.backends()[0]}, torch {torch.__version__}")
    for threads in args.threads:
        report(args.models, threads)


if __name__ == "__main__":
    main()
