"""LoRA on SmolLM2-135M, as in examples/smollm: memory and time against torch, with and without
activation checkpoints. Each run is a process of its own. Downloads the model."""

import argparse
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from harness import at_most, duration, print_table, ratio

import firmstep

sys.path.append(str(Path(__file__).resolve().parents[1] / "examples/smollm"))
from train import LEARNING_RATE, peak_mib

#: By tokens, in MiB: the budget, and the most that the whole process is to take.
TARGETS = {256: (48, 384), 1024: (160, 512)}
SPEED_TARGET, THREADS = 1.4, 2


class Run(NamedTuple):
    seconds: float
    peak_mib: float
    losses: list[float]


class Compiled(NamedTuple):
    path: Path
    seconds: float
    arena_mib: float


def apart(function, *arguments):
    """In a new process. This one never imports torch, since a child inherits its parent's peak."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def compile_all(name: str, tokens: int, steps: int, variants: dict[str, dict], folder: Path):
    """The batches, and a program for each variant. A budget that is too small is raised."""
    from lora import base_model, passages, with_adapter

    batches, model = passages(name, steps, tokens), with_adapter(base_model(name))
    example, programs = {"input_ids": batches[0], "labels": batches[0]}, {}
    for number, (variant, options) in enumerate(variants.items()):
        path, start = folder / f"{number}.fprog", time.perf_counter()
        try:
            program = firmstep.compile(model, example, **options)
        except firmstep.MemoryAllocationFailed as error:
            print(f"{tokens} tokens, {variant}: {error}", file=sys.stderr)
            start = time.perf_counter()
            program = firmstep.compile(model, example, **options | {"budget": error.required})
        programs[variant] = Compiled(path, time.perf_counter() - start, program.plan.nbytes / 2**20)
        program.save(path)
    return batches, programs


def timed(step: Callable[[np.ndarray], float], batches: np.ndarray) -> Run:
    seconds, losses = [], []
    for ids in batches:
        start = time.perf_counter()
        losses.append(step(ids))
        seconds.append(time.perf_counter() - start)
    return Run(statistics.median(seconds[1:]), peak_mib(), losses)


def train_program(path: Path, batches: np.ndarray) -> Run:
    session = firmstep.load_program(path).session(lr=LEARNING_RATE, threads=THREADS)
    run = timed(lambda ids: session.train_step(ids, ids), batches)
    assert "torch" not in sys.modules
    return run


def train_in_torch(name: str, checkpoints: bool, batches: np.ndarray) -> Run:
    import torch
    from lora import base_model, with_adapter

    torch.set_num_threads(THREADS)
    model = base_model(name)
    if checkpoints:
        model.activation_checkpointing_enable()
    model = with_adapter(model)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trained, LEARNING_RATE, fused=True)

    def step(ids):
        loss = model(input_ids=torch.from_numpy(ids), labels=torch.from_numpy(ids)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return timed(step, batches)


def measure(name: str, tokens: int, steps: int, with_int8: bool, folder: Path) -> None:
    budget, most = next((t for n, t in TARGETS.items() if n >= tokens), TARGETS[max(TARGETS)])
    variants = {"no budget": {}, "budget": {"budget": budget << 20}}
    if with_int8:
        variants["budget, int8 frozen weights"] = variants["budget"] | {"frozen_dtype": "int8"}
    batches, programs = apart(compile_all, name, tokens, steps, variants, folder)

    rows, peers = [], {}
    for variant, program in programs.items():
        budgeted, exact = "budget" in variants[variant], "frozen_dtype" not in variants[variant]
        if budgeted not in peers:  # with a budget, the peer is torch with checkpoints
            peer = peers[budgeted] = apart(train_in_torch, name, budgeted, batches)
            figures = f"{peer.peak_mib:,.0f}", duration(peer.seconds), ""
            title = "torch, with checkpoints" if budgeted else "torch"
            rows.append([title, "", *figures, f"{np.mean(peer.losses):.4f}", "", ""])
        peer, run = peers[budgeted], apart(train_program, program.path, batches)
        rows.append(
            [
                f"firmstep, {variant}",
                at_most(program.arena_mib, budget if budgeted else None, ".1f"),
                at_most(run.peak_mib, most if budgeted else None, ",.0f"),
                duration(run.seconds),
                ratio(peer.seconds, run.seconds, SPEED_TARGET if exact else None),
                f"{np.mean(run.losses):.4f}",
                f"{np.abs(np.subtract(run.losses, peer.losses)).max():.1e}",
                f"{program.seconds:.0f} s",
            ]
        )
    header = ["", "Arena, MiB (target)", "Process, MiB (target)", "Step", "Gain (target)"]
    header += ["Mean loss", "Furthest from torch's", "Compiling"]
    print_table(f"{name}, {steps} steps of {tokens:,} tokens", header, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, nargs="+", default=list(TARGETS))
    parser.add_argument("--steps", type=int, default=3, help="the first is not timed")
    args = parser.parse_args()
    for tokens in args.tokens:
        with tempfile.TemporaryDirectory() as folder:
            measure(args.model, tokens, args.steps, tokens == min(args.tokens), Path(folder))


if __name__ == "__main__":
    main()
