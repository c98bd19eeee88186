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
from harness import (
    BACKEND,
    UNTUNED,
    WORKLOADS,
    Shapes,
    duration,
    int8_targets,
    on_each_backend,
    print_table,
    race,
    ratio,
)
from torch.nn.utils import clip_grad_norm_, get_total_norm

import firmstep

Step = Callable[[], object]
MODELS = WORKLOADS | UNTUNED

# Each column's two contenders: theirs, then ours.
FLOAT32 = {
    "Dict": ("fused", "dict"),
    "Bound": ("fused", "bound"),
    "Limit": ("fused", "limit"),
    "Checked": ("fused check", "dict"),
    "Clipping": ("fused clip", "clip"),
    "SGD": ("fused sgd", "sgd"),
    "SGD, checked": ("fused sgd check", "sgd"),
}
SMALL_STATE = {
    "bfloat16": ("fused", "bfloat16"),
    "int8": ("fused", "int8"),
    "int8, clipping": ("fused clip", "int8 clip"),
}


def random_arrays(shapes: Shapes) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    return {f"layers.{i}.weight": rng.random(s, np.float32) - 0.5 for i, s in enumerate(shapes)}


def torch_step(kind: Any, shapes: Shapes, **settings: Any) -> tuple[Step, Step, Step]:
    """The step alone, after clipping, and after the check that ours always makes."""
    params = [torch.tensor(array) for array in random_arrays(shapes).values()]
    for param in params:
        param.grad = param.clone()
    optimizer = kind(params, **settings)
    gradients, step = [param.grad for param in params], optimizer.step
    return (
        step,
        lambda: (clip_grad_norm_(params, 1.0), step()),
        lambda: (get_total_norm(gradients, error_if_nonfinite=True), step()),
    )


def our_step(kind: Any, arrays: tuple[Any, Any], bound: bool = False, **settings: Any) -> Step:
    params, gradients = arrays
    optimizer = kind(params, **settings, backend=BACKEND)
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
        return {"Dict": 6, "Bound": 12, "Clipping": 10, "SGD": 3}
    return int8_targets(weights)


def measure(shapes: Shapes, weights: int, threads: int) -> dict[str, float]:
    torch.set_num_threads(threads)
    arrays = random_arrays(shapes), random_arrays(shapes)
    adamw = functools.partial(our_step, firmstep.AdamW, arrays, threads=threads)
    fused, fused_clip, fused_check = torch_step(torch.optim.AdamW, shapes, fused=True)
    fused_sgd, _, fused_sgd_check = torch_step(torch.optim.SGD, shapes, momentum=0.9, fused=True)
    contenders = {
        "fused": fused,
        "dict": adamw(),
        "bound": adamw(bound=True),
        "limit": limit_step(weights, threads),
        "fused check": fused_check,
        "fused clip": fused_clip,
        "clip": adamw(max_grad_norm=1.0),
        "bfloat16": adamw(state_dtype="bfloat16"),
        "int8": adamw(state_dtype="int8"),
        "int8 clip": adamw(state_dtype="int8", max_grad_norm=1.0),
        "fused sgd": fused_sgd,
        "fused sgd check": fused_sgd_check,
        "sgd": our_step(firmstep.SGD, arrays, momentum=0.9, threads=threads),
    }
    return race(contenders, rounds=4, burst=0.01)


def report(models: dict[str, Shapes], threads: int) -> None:
    full, small = [], []
    for model, shapes in models.items():
        weights = sum(map(math.prod, shapes))
        times, goals = measure(shapes, weights, threads), targets(weights, threads)
        first, second = (
            [ratio(times[a], times[b], goals.get(title)) for title, (a, b) in columns.items()]
            for columns in (FLOAT32, SMALL_STATE)
        )
        full.append([model, f"{weights:,}", duration(times["fused"]), *first])
        small.append([model, *second, f"{times['int8'] / times['dict']:.2f}"])
    title = f"Times faster than fused torch (target), threads: {threads}"
    print_table(title, ["Model", "Weights", "Fused AdamW", *FLOAT32], full)
    title = f"Small state against fused float32 torch, threads: {threads}"
    print_table(title, ["Model", *SMALL_STATE, "int8 time / our float32 time"], small)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--threads", nargs="+", type=int, default=[2, 1])
    parser.add_argument("--times", type=int, default=1, help="repeats each model's tensors")
    args = parser.parse_args()
    print(f"torch {torch.__version__} on {torch.backends.cpu.get_cpu_capability()}")
    for threads in args.threads:
        report({model: MODELS[model] * args.times for model in args.models}, threads)


if __name__ == "__main__":
    on_each_backend(main)
