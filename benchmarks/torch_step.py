"""Times firmstep.torch's step(), with every check on, against torch's fused optimizers.

DeepSpeed's CPUAdam joins in if it is installed.
"""

import argparse
import importlib.util
import math
from collections.abc import Callable
from typing import Any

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

from firmstep.torch import SGD, AdamW

MODELS = WORKLOADS | UNTUNED
SMALL_TARGETS = {"mlp": 2, "ds-cnn": 3, "lora": 3}

# Each column's two contenders: theirs, then ours.
COLUMNS = {
    "AdamW": ("fused", "AdamW"),
    "Checked": ("fused, checked", "AdamW"),
    "Clipping": ("fused, clipping", "clipping"),
    "int8": ("fused", "int8"),
    "int8, clipping": ("fused, clipping", "int8, clipping"),
    "SGD": ("fused SGD", "SGD"),
    "Plain SGD": ("fused plain SGD", "plain SGD"),
    "Plain SGD, checked": ("fused plain SGD, checked", "plain SGD"),
    "DeepSpeed": ("DeepSpeed", "AdamW"),
}


def targets(model: str, weights: int) -> dict[str, float | None]:
    if weights <= 500_000:
        return {"AdamW": SMALL_TARGETS.get(model), "SGD": 1, "Plain SGD": 1}
    return {**int8_targets(weights)}


def measure(shapes: Shapes) -> dict[str, float]:
    torch.manual_seed(0)
    params = [torch.nn.Parameter(torch.randn(shape)) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)

    def step(kind: Any, **settings: Any) -> Callable[[], object]:
        return kind(
            params, **settings, **({"backend": BACKEND} if kind in (AdamW, SGD) else {})
        ).step

    def checked(theirs: Callable[[], object]) -> Callable[[], object]:
        return lambda: (get_total_norm(gradients, error_if_nonfinite=True), theirs())

    gradients = [param.grad for param in params]
    fused, plain_sgd = step(torch.optim.AdamW, fused=True), step(torch.optim.SGD, fused=True)
    contenders = {
        "fused": fused,
        "AdamW": step(AdamW),
        "fused, checked": checked(fused),
        "fused, clipping": lambda: (clip_grad_norm_(params, 1.0), fused()),
        "clipping": step(AdamW, max_grad_norm=1.0),
        "int8": step(AdamW, state_dtype="int8"),
        "int8, clipping": step(AdamW, state_dtype="int8", max_grad_norm=1.0),
        "fused SGD": step(torch.optim.SGD, momentum=0.9, fused=True),
        "SGD": step(SGD, momentum=0.9),
        "fused plain SGD": plain_sgd,
        "fused plain SGD, checked": checked(plain_sgd),
        "plain SGD": step(SGD),
    }
    if importlib.util.find_spec("deepspeed"):
        from deepspeed.ops.adam import DeepSpeedCPUAdam

        contenders["DeepSpeed"] = step(DeepSpeedCPUAdam, weight_decay=0.01)
    return race(contenders, rounds=4, burst=0.01)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    models = parser.parse_args().models
    torch.set_num_threads(2)
    rows = []
    for model in models:
        weights = sum(map(math.prod, MODELS[model]))
        times, goal = measure(MODELS[model]), targets(model, weights)
        cells = (
            ratio(times[theirs], times[ours], goal.get(title)) if theirs in times else "-"
            for title, (theirs, ours) in COLUMNS.items()
        )
        rows.append([model, f"{weights:,}", duration(times["fused"]), *cells])
    header = ["Model", "Weights", "Fused AdamW", *COLUMNS]
    print_table("firmstep.torch: times faster than fused torch (target), two threads", header, rows)


if __name__ == "__main__":
    on_each_backend(main)
