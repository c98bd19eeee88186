"""Times what the step benchmark leaves out: start-up, set-up, each option, and odd gradients."""

import functools
import subprocess
import sys
from typing import Any

import numpy as np
import torch
from harness import (
    BACKEND,
    UNTUNED,
    WORKLOADS,
    Shapes,
    duration,
    on_each_backend,
    print_table,
    race,
    ratio,
)
from numpy_step import Step, our_step, random_arrays, torch_step

import firmstep

SIZES = {"small": UNTUNED["odd-gru"], "large": WORKLOADS["resnet-18"]}
OPTIONS: list[tuple[str, dict[str, Any]]] = [
    ("AdamW", {"amsgrad": True}),
    ("AdamW", {"maximize": True}),
    ("SGD", {}),
    ("SGD", {"weight_decay": 0.1}),
    ("SGD", {"momentum": 0.9, "nesterov": True}),
]
IMPORT = (
    "import time, numpy; t = time.perf_counter(); import firmstep; print(time.perf_counter() - t)"
)


def set_up(tensors: int) -> list[str]:
    """torch makes its state in the first step, so both sides take one."""
    shapes: Shapes = [(17, 9)] * tensors
    params, gradients = random_arrays(shapes), random_arrays(shapes)
    theirs = [torch.tensor(array) for array in params.values()]
    for param in theirs:
        param.grad = param.clone()
    contenders = {
        "plan": lambda: firmstep.plan(params),
        "construct": lambda: firmstep.AdamW(params, backend=BACKEND),
        "ours": lambda: firmstep.AdamW(params, backend=BACKEND).step(gradients),
        "torch": lambda: torch.optim.AdamW(theirs, fused=True).step(),
    }
    times = race(contenders, rounds=1)
    ours = [duration(times[name]) for name in ("plan", "construct", "ours")]
    return [f"{tensors:,}", *ours, ratio(times["torch"], times["ours"])]


def with_option(algorithm: str, settings: dict[str, Any], shapes: Shapes) -> tuple[Step, Step]:
    arrays = random_arrays(shapes), random_arrays(shapes)
    theirs, *_ = torch_step(getattr(torch.optim, algorithm), shapes, fused=True, **settings)
    return theirs, our_step(getattr(firmstep, algorithm), arrays, **settings)


def with_gradients(kind: str, shapes: Shapes) -> tuple[Step, Step]:
    params, gradients = random_arrays(shapes), dict[str, Any](random_arrays(shapes))
    for index, (name, gradient) in enumerate(gradients.items()):
        if kind == "partial":
            gradients[name] = gradient if index % 2 else None
        else:
            gradients[name] = np.ascontiguousarray(gradient.swapaxes(0, -1)).swapaxes(0, -1)
    theirs = [torch.tensor(array) for array in params.values()]
    for param, gradient in zip(theirs, gradients.values(), strict=True):
        param.grad = None if gradient is None else torch.from_numpy(gradient)
    # The fused kernel does not pair elements by index when the strides differ.
    peer = torch.optim.AdamW(theirs, fused=kind == "partial")
    return peer.step, our_step(firmstep.AdamW, (params, gradients))


def main() -> None:
    seconds = min(float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(5))
    print(f"\nimport firmstep adds {duration(seconds)} to NumPy's import (target: 30 ms)")

    header = ["tensors", "plan", "construct", "construct and step", "against fused torch"]
    print_table("Set-up", header, [set_up(tensors) for tensors in (10, 1000, 10_000)])

    cases = {
        f"{name} {settings or ''}": functools.partial(with_option, name, settings)
        for name, settings in OPTIONS
    }
    cases["AdamW, half the gradients"] = functools.partial(with_gradients, "partial")
    cases["AdamW, transposed gradients"] = functools.partial(with_gradients, "transposed")
    rows = [
        [name]
        + [
            ratio(*race(dict(zip("ab", case(shapes), strict=True)), rounds=3).values())
            for shapes in SIZES.values()
        ]
        for name, case in cases.items()
    ]
    print_table("Times faster than torch", ["job", "122 k weights", "11.7 M weights"], rows)


if __name__ == "__main__":
    on_each_backend(main)
