"""Times the optimizers alone, with every check on, against their peers on two threads.

The drop-in is firmstep.torch. Fused torch is torch.optim with fused=True, which checks nothing;
"checked" adds what torch needs in order to refuse a bad gradient, as we always do.
"""

import argparse
import importlib.util
import math
import subprocess
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import contenders
import matplotlib.pyplot as plt
import torch
from contenders import Call, numpy_step, torch_step
from harness import BACKEND, WORKLOADS, Shapes, duration, on_each_backend, print_table, race, ratio

import firmstep
import firmstep.torch

HERE = Path(__file__).resolve().parent
ORT_PYTHON = HERE.parent / ".venv-ort/bin/python"  # which `make bench` sets up
USUAL_MODELS = ["mlp", "lora", "resnet-18", "distilgpt2"]

Race = Callable[[str], tuple[float, float]]
"""Gives the peer's seconds and ours for a model."""


class Row(NamedTuple):
    ours: str
    peer: str
    race: Race
    targets: Mapping[str, float] = {}  # by model
    needs: str = "torch"  # the row is left out where this package is missing


def pair(theirs: Callable[[Shapes], Call], ours: Callable[[Shapes], Call]) -> Race:
    def run(model: str) -> tuple[float, float]:
        times = race({"theirs": theirs(WORKLOADS[model]), "ours": ours(WORKLOADS[model])})
        return times["theirs"], times["ours"]

    return run


def race_onnx_runtime(model: str) -> tuple[float, float]:
    """It logs each pass over a graph, whatever severity is set, so only a failure shows its log."""
    done = subprocess.run([ORT_PYTHON, HERE / "ort_step.py", model], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(done.stderr)
    theirs, ours = map(float, done.stdout.split())
    return theirs, ours


def small(target: float) -> dict[str, float]:
    return {model: target for model in WORKLOADS if weights(model) <= 500_000}


def large(target: float, with_avx2: float | None = None) -> dict[str, float]:
    target = with_avx2 if with_avx2 and BACKEND == "avx2" else target
    return {model: target for model in WORKLOADS if weights(model) >= 10_000_000}


def weights(model: str) -> int:
    return sum(map(math.prod, WORKLOADS[model]))


fused = partial(torch_step, torch.optim.AdamW, fused=True)
checked = partial(fused, before=contenders.check)
clipping = partial(fused, before=contenders.clip)
fused_sgd = partial(torch_step, torch.optim.SGD, fused=True)
adamw = partial(numpy_step, firmstep.AdamW)
drop_in = partial(torch_step, firmstep.torch.AdamW, backend=BACKEND)
drop_in_sgd = partial(torch_step, firmstep.torch.SGD, backend=BACKEND)
int8 = partial(adamw, state_dtype="int8")
CLIP = {"max_grad_norm": 1.0}
DROP_IN_TARGETS = {"mlp": 2, "ds-cnn": 3, "lora": 3}
FRAMEWORK_TARGETS = {"mlp-100k": 2, "lora": 2}

# fmt: off
ROWS = [
    Row("NumPy AdamW", "fused torch", pair(fused, adamw), small(6)),
    Row("NumPy AdamW", "fused torch, checked", pair(checked, adamw)),
    Row("NumPy AdamW, clipping", "fused torch, clipping",
        pair(clipping, partial(adamw, **CLIP)), small(10)),
    Row("NumPy AdamW, int8 state", "fused torch", pair(fused, int8), large(1.6, with_avx2=1)),
    Row("drop-in AdamW", "fused torch", pair(fused, drop_in), DROP_IN_TARGETS),
    Row("drop-in AdamW", "fused torch, checked", pair(checked, drop_in)),
    Row("drop-in AdamW, clipping", "fused torch, clipping",
        pair(clipping, partial(drop_in, **CLIP))),
    Row("drop-in AdamW, int8 state", "fused torch",
        pair(fused, partial(drop_in, state_dtype="int8")), large(1.6, with_avx2=1)),
    Row("AdamW", "ExecuTorch's SGD with momentum",
        pair(contenders.executorch_step, partial(adamw, bound=True)), FRAMEWORK_TARGETS),
    Row("AdamW", "ONNX Runtime's AdamW", race_onnx_runtime, FRAMEWORK_TARGETS),
    Row("save", "torch.save and fsync", pair(contenders.torch_save, contenders.save), large(2)),
    Row("load", "torch.load", pair(contenders.torch_load, contenders.load), large(2)),
]
MORE_ROWS = [
    Row("NumPy AdamW, gradients bound", "fused torch",
        pair(fused, partial(adamw, bound=True)), small(12)),
    Row("NumPy AdamW, bfloat16 state", "fused torch",
        pair(fused, partial(adamw, state_dtype="bfloat16"))),
    Row("NumPy AdamW, int8 state, clipping", "fused torch, clipping",
        pair(clipping, partial(int8, **CLIP)), large(2.5, with_avx2=2)),
    Row("drop-in AdamW, int8 state, clipping", "fused torch, clipping",
        pair(clipping, partial(drop_in, state_dtype="int8", **CLIP)), large(2.5, with_avx2=2)),
    Row("NumPy SGD with momentum", "fused torch",
        pair(partial(fused_sgd, momentum=0.9), partial(numpy_step, firmstep.SGD, momentum=0.9)),
        small(3)),
    Row("drop-in SGD with momentum", "fused torch",
        pair(partial(fused_sgd, momentum=0.9), partial(drop_in_sgd, momentum=0.9)), small(1)),
    Row("drop-in SGD", "fused torch", pair(fused_sgd, drop_in_sgd), small(1)),
    Row("AdamW, state on disk and cached", "our own, in RAM", pair(adamw, contenders.on_disk)),
    Row("AdamW, state on disk and evicted", "our own, in RAM",
        pair(adamw, partial(contenders.on_disk, evict=True))),
    Row("drop-in AdamW", "DeepSpeed's CPUAdam",
        pair(contenders.deepspeed_step, drop_in), needs="deepspeed"),
    Row("NumPy AdamW, int8 state", "bitsandbytes' AdamW8bit",
        pair(partial(contenders.eight_bit_step, "bitsandbytes"), int8), large(20), "bitsandbytes"),
    Row("NumPy AdamW, int8 state", "torchao's AdamW8bit",
        pair(partial(contenders.eight_bit_step, "torchao"), int8), large(20), "torchao"),
]
# fmt: on

Times = list[dict[str, tuple[float, float]]]
"""For each row, the peer's seconds and ours by model."""


def label(model: str) -> str:
    count = weights(model)
    return f"{model}, {count / 1e6:.3g} M" if count >= 1e6 else f"{model}, {count / 1e3:.3g} k"


def report(rows: list[Row], models: list[str], times: Times) -> None:
    gains, details = [], []
    for row, by_model in zip(rows, times, strict=True):
        gains.append([row.ours, row.peer, *(f"{a / b:.2f}" for a, b in by_model.values())])
        cells = (
            f"{duration(a)} / {duration(b)} = {ratio(a, b, row.targets.get(model))}"
            for model, (a, b) in by_model.items()
        )
        details.append([row.ours, row.peer, *cells])
    header = ["firmstep", "The peer", *map(label, models)]
    print_table("The peer's time / ours (target)", header, details)
    print_table("Times faster than the peer", header, gains)


def draw(rows: list[Row], models: list[str], times: Times, path: str) -> None:
    figure, axes = plt.subplots(figsize=(10, 1 + 0.32 * len(rows)), layout="constrained")
    for model, marker in zip(models, "osD^v<>PXh", strict=False):
        gains = [by_model[model][0] / by_model[model][1] for by_model in times]
        axes.scatter(gains, range(len(rows)), marker=marker, label=label(model), zorder=2)
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    ticks = [0.2, 0.5, 1, 2, 5, 10, 20, 50, 100]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_yticks(range(len(rows)), [f"{row.ours} / {row.peer}" for row in rows])
    axes.axvspan(min(low, 0.5), 1, color="mistyrose")
    axes.set(xlim=(min(low, 0.5), high), xlabel="times faster; in the red band the peer wins")
    axes.invert_yaxis()
    axes.grid(alpha=0.3)
    figure.legend(title="model, weights", loc="outside upper right", ncols=len(models))
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(WORKLOADS), default=USUAL_MODELS)
    parser.add_argument("--more", action="store_true", help="time the less usual jobs instead")
    parser.add_argument("--chart", help="where to draw the fastest backend, such as docs/speed.png")
    args = parser.parse_args()
    torch.set_num_threads(2)
    rows = [
        row for row in (MORE_ROWS if args.more else ROWS) if importlib.util.find_spec(row.needs)
    ]
    times = [{model: row.race(model) for model in args.models} for row in rows]
    report(rows, args.models, times)
    if args.chart and firmstep.backends()[0] == BACKEND:
        draw(rows, args.models, times, args.chart)


if __name__ == "__main__":
    on_each_backend(main)
