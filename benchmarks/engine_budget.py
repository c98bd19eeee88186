"""What a smaller budget costs in time, how small one can be, and that the bits stay the same."""

import argparse
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
from costs import torch_peak
from harness import at_most, duration, print_table
from matplotlib.figure import Figure
from models import MODELS, UNTUNED, workload
from peers import LEARNING_RATE
from turns import best_times, take_turn

import firmstep
from firmstep._compiler import build
from firmstep._compiler.place import live_sizes

#: In KiB: a budget that is to cost at most SLOWDOWN times the time, and one that is to fit at all.
TARGETS = {
    "convnet": (256, 144),
    "motion": (640, 512),
    "ds_cnn": (5120, 3072),
    "resnet_8": (8192, 6144),
    "mobilenet": (8704, 7168),
    "gru": (768, 512),
    "transformer": (20480, 16384),
}
SLOWDOWN, WASTE = 1.3, 0.05


class Result(NamedTuple):
    seconds: dict[int | None, float]
    """By budget, for those that fit."""
    free: int
    """The arena without a budget."""
    least: int
    waste: float
    same_bits: bool


def compile_within(name: str, budget: int | None) -> tuple[firmstep.Program, float]:
    """Also gives the share by which placement exceeds the largest sum of live bytes."""
    with mock.patch.object(build, "report", wraps=build.report) as report:
        program = firmstep.compile(*workload(name), budget=budget)
    layout = report.call_args.args[-1]
    return program, layout.size / live_sizes(list(layout.blocks.values())).max() - 1


def least_budget(name: str) -> int:
    try:
        firmstep.compile(*workload(name), budget=1)
    except firmstep.MemoryAllocationFailed as error:
        return error.required
    raise AssertionError("nothing trains in one byte")


def bits_after_steps(session: firmstep.Session, arrays: list[np.ndarray]) -> bytes:
    losses = np.array([session.train_step(*arrays) for _ in range(3)])
    tensors = losses, *session.module.parameters.values(), *session.module.buffers.values()
    return b"".join(tensor.tobytes() for tensor in tensors)


def measure(name: str, between: int, rounds: int) -> Result:
    programs = {None: compile_within(name, None)}
    free, least = programs[None][0].plan.nbytes, least_budget(name)
    budgets = {least, *(1024 * kib for kib in TARGETS.get(name, ()))}
    budgets |= set(map(int, np.geomspace(least, free, between + 2)[1:-1]))
    programs |= {budget: compile_within(name, budget) for budget in budgets if budget >= least}

    arrays = [tensor.numpy() for tensor in workload(name).batch]
    sessions = {
        (budget, threads): program.session(lr=LEARNING_RATE, threads=threads)
        for budget, (program, _) in programs.items()
        for threads in (1, 2)
    }
    same_bits = len({bits_after_steps(session, arrays) for session in sessions.values()}) == 1
    turns = {k: partial(take_turn, partial(s.train_step, *arrays)) for k, s in sessions.items()}
    waste = max(waste for _, waste in programs.values())
    return Result(best_times(turns, rounds), free, least, waste, same_bits)


def row(name: str, result: Result) -> list[str]:
    def cost(kib: int | None, target: float | None = None) -> str:
        if kib is None:
            return "-"
        if 1024 * kib < result.least:
            return f"{kib:,}: MISSED"
        return f"{kib:,}: {at_most(result.seconds[1024 * kib] / usual, target, '.2f', 'x')}"

    usual, (roomy, tight) = result.seconds[None], TARGETS.get(name, (None, None))
    return [
        name,
        f"{torch_peak(name) / 1024:,.0f}",
        f"{result.free / 1024:,.0f}: {duration(usual)}",
        cost(roomy, SLOWDOWN),
        cost(tight),
        f"{result.least / 1024:,.0f}: {result.seconds[result.least] / usual:.2f}x",
        at_most(result.waste, WASTE, ".1%"),
        "yes" if result.same_bits else "NO",
    ]


def draw(results: dict[str, Result], path: Path) -> None:
    figure = Figure(figsize=(9, 4.6), layout="constrained")
    axes = figure.subplots()
    for name, (seconds, free, *_) in results.items():
        times = {budget: t for budget, t in seconds.items() if budget and budget < free}
        points = sorted((times | {free: seconds[None]}).items())
        kib, slowdown = np.transpose(points) / [[1024], [seconds[None]]]
        axes.plot(kib, slowdown, marker="o", label=name)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set(xlabel="budget, KiB", ylabel="time of a step, over that without a budget")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=[*MODELS, *UNTUNED], default=list(TARGETS))
    parser.add_argument("--rounds", type=int, default=4, help="turns that each budget takes")
    parser.add_argument("--chart", type=Path, help="tries more budgets, and draws this picture")
    args = parser.parse_args()
    results = {name: measure(name, 3 if args.chart else 0, args.rounds) for name in args.models}
    header = ["Model", "torch's peak", "No budget", "Roomy (target)", "Tight", "Least"]
    header += ["Placement's waste (target)", "Same bits"]
    rows = [row(name, result) for name, result in results.items()]
    print_table("Budgets in KiB, each with its time over that without one", header, rows)
    if args.chart:
        draw(results, args.chart)


if __name__ == "__main__":
    main()
