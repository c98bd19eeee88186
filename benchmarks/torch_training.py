"""Times whole training iterations, to show that our step leaves torch's own passes as fast."""

import copy
import itertools
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from harness import BACKEND, duration, on_each_backend, print_table, race, ratio
from torch import nn

from firmstep.torch import AdamW

OPTIMIZERS: dict[str, Any] = {
    "fused": partial(torch.optim.AdamW, fused=True),
    "firmstep": partial(AdamW, backend=BACKEND),
    "own threads": partial(AdamW, threads=2, backend=BACKEND),
}


def mlp(*widths: int) -> nn.Module:
    layers = [nn.Sequential(nn.Linear(a, b), nn.GELU()) for a, b in itertools.pairwise(widths)]
    return nn.Sequential(*layers)


def transformer(width: int, layers: int) -> nn.Module:
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0, batch_first=True)
    return nn.TransformerEncoder(layer, layers)


MODELS: dict[str, Callable[[], tuple[nn.Module, torch.Tensor]]] = {
    "small MLP": lambda: (mlp(64, 32, 10), torch.randn(32, 64)),
    "MLP": lambda: (mlp(784, 512, 256, 10), torch.randn(64, 784)),
    "small transformer": lambda: (transformer(128, 4), torch.randn(4, 32, 128)),
    "transformer": lambda: (transformer(384, 6), torch.randn(1, 32, 384)),
}


def iterate(model: nn.Module, optimizer: Any, batch: torch.Tensor, passes: list[float]) -> None:
    optimizer.zero_grad()
    start = time.perf_counter()
    (model(batch) - 0.5).square().mean().backward()
    passes.append(time.perf_counter() - start)
    optimizer.step()


def main() -> None:
    torch.set_num_threads(2)
    rows = []
    for title, make in MODELS.items():
        torch.manual_seed(0)
        model, batch = make()
        contenders, passes = {}, {name: [] for name in OPTIMIZERS}
        for name, kind in OPTIMIZERS.items():
            own = copy.deepcopy(model)
            optimizer = kind(own.parameters(), lr=1e-6)
            contenders[name] = partial(iterate, own, optimizer, batch, passes[name])
        times = race(contenders, rounds=8, burst=0.1)
        middle = {name: statistics.median(seconds) for name, seconds in passes.items()}
        row = [title, f"{sum(p.numel() for p in model.parameters()):,}", duration(times["fused"])]
        for name in ("firmstep", "own threads"):
            row += [ratio(times["fused"], times[name]), ratio(middle["fused"], middle[name])]
        rows.append(row)
    header = ["model", "weights", "with fused AdamW", "iteration", "forward and backward"]
    header += ["iteration, threads=2", "forward and backward, threads=2"]
    print_table("Training with firmstep.torch: times faster than with fused AdamW", header, rows)


if __name__ == "__main__":
    on_each_backend(main)
