"""What optimizers.py times. Each function sets one contender up, and returns the call to time."""

import importlib
import os
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from harness import BACKEND, Shapes
from torch.nn.utils import clip_grad_norm_, get_total_norm

import firmstep

Call = Callable[[], object]

MADV_PAGEOUT = 21  # Linux; the mmap module has no name for it


def arrays(shapes: Shapes) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    return {f"layers.{i}.weight": rng.random(s, np.float32) - 0.5 for i, s in enumerate(shapes)}


def tensors(shapes: Shapes) -> dict[str, torch.Tensor]:
    return {name: torch.tensor(array) for name, array in arrays(shapes).items()}


def parameters(shapes: Shapes) -> list[torch.Tensor]:
    params = [torch.nn.Parameter(tensor) for tensor in tensors(shapes).values()]
    for param in params:
        param.grad = param.detach().clone()
    return params


@cache
def scratch() -> tempfile.TemporaryDirectory[str]:
    """Beside this file, since /tmp may be in memory."""
    return tempfile.TemporaryDirectory(dir=Path(__file__).parent)


# ---- Steps


def numpy_step(kind: Any, shapes: Shapes, bound: bool = False, **settings: Any) -> Call:
    """The gradients are passed at every step, or else bound once, as a Session does."""
    optimizer, gradients = (
        kind(arrays(shapes), **settings, threads=2, backend=BACKEND),
        arrays(shapes),
    )
    optimizer.bind(gradients)
    return optimizer.step if bound else partial(optimizer.step, gradients)


def torch_step(kind: Any, shapes: Shapes, before: Any = None, **settings: Any) -> Call:
    params = parameters(shapes)
    step = kind(params, **settings).step
    if before is None:
        return step
    first = before(params)
    return lambda: (first(), step())


def check(params: list[torch.Tensor]) -> Call:
    """What torch needs to refuse a bad gradient, as our step always does."""
    return partial(get_total_norm, [param.grad for param in params], error_if_nonfinite=True)


def clip(params: list[torch.Tensor]) -> Call:
    return partial(clip_grad_norm_, params, 1.0)


def executorch_step(shapes: Shapes) -> Call:
    """ExecuTorch has no AdamW. Its SGD uses one thread, and only borrows the weights."""
    from executorch.extension.training import get_sgd_optimizer

    weights, gradients = tensors(shapes), tensors(shapes)
    optimizer = get_sgd_optimizer(weights, 1e-3, 0.9)
    return lambda: (weights, optimizer.step(gradients))


def deepspeed_step(shapes: Shapes) -> Call:
    from deepspeed.ops.adam import DeepSpeedCPUAdam

    return torch_step(DeepSpeedCPUAdam, shapes, weight_decay=0.01)


def eight_bit_step(package: str, shapes: Shapes) -> Call:
    return torch_step(importlib.import_module(f"{package}.optim").AdamW8bit, shapes)


def on_disk(shapes: Shapes, evict: bool = False) -> Call:
    """Evicting the state after each step stands for state that does not fit in RAM."""
    arena = firmstep.file_arena(scratch().name, firmstep.plan(arrays(shapes)).nbytes)
    step = numpy_step(firmstep.AdamW, shapes, arena=arena)
    return (lambda: (step(), arena.flush(), arena.madvise(MADV_PAGEOUT))) if evict else step


# ---- Checkpoints of the weights and AdamW's state, with the file in the page cache


def _saved_optimizer(shapes: Shapes) -> tuple[firmstep.AdamW, Path]:
    optimizer, path = firmstep.AdamW(arrays(shapes)), Path(scratch().name, "ours.fstep")
    optimizer.step(arrays(shapes))
    optimizer.save(path)
    return optimizer, path


def save(shapes: Shapes) -> Call:
    optimizer, path = _saved_optimizer(shapes)
    return partial(optimizer.save, path)


def load(shapes: Shapes) -> Call:
    optimizer, path = _saved_optimizer(shapes)
    return partial(optimizer.load, path)


def torch_save(shapes: Shapes) -> Call:
    params = parameters(shapes)
    optimizer = torch.optim.AdamW(params)
    optimizer.step()
    weights = {f"layers.{i}.weight": param.detach() for i, param in enumerate(params)}
    state = {"model": weights, "optimizer": optimizer.state_dict()}

    def write() -> None:
        with open(Path(scratch().name, "theirs.pt"), "wb") as file:
            torch.save(state, file)
            file.flush()
            os.fsync(file.fileno())

    return write


def torch_load(shapes: Shapes) -> Call:
    """It only reads the file, whereas our load also verifies it and fills the optimizer."""
    torch_save(shapes)()
    return partial(torch.load, Path(scratch().name, "theirs.pt"))
