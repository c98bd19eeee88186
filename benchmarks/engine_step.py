"""A compiled program's whole checked step against the best other way to train the same model, and
its predictions against ONNX Runtime's. The first run fills torch.compile's cache, and is slow."""

import argparse
import sys
import time
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from costs import flops, multiply_add_limit, torch_peak
from harness import BACKEND, at_most, duration, on_each_backend, print_table, ratio
from models import MODELS, UNTUNED, workload
from peers import LEARNING_RATE, Peer, PeerFailed, first_results
from turns import best_times, take_turn

import firmstep

ROOT = Path(__file__).resolve().parents[1]
THREADS = 1, 2
PEERS = {
    "eager": "Eager",
    "channels-last": "Channels last",
    "compile": "torch.compile",
    "jax": "JAX",
    "ort": "ONNX Runtime",
}
TARGETS = dict(zip(MODELS, (2, 4, 2.5, 1.5, 4, 1.7, 4, 2, 1.4), strict=True))
TARGET_MEAN, UNTUNED_TARGET, UNTUNED_TARGET_MEAN, COMPILE_SECONDS = 2.5, 1.5, 3, 5


@cache
def compiled(name: str) -> tuple[firmstep.Program, float]:
    """With the seconds that it took."""
    model, batch = workload(name)
    start = time.perf_counter()
    return firmstep.compile(model, batch), time.perf_counter() - start


def our_call(name: str, threads: int, predicted_rows: int | None):
    session = compiled(name)[0].session(lr=LEARNING_RATE, threads=threads, backend=BACKEND)
    arrays = [tensor.numpy() for tensor in workload(name).batch]
    if predicted_rows:
        return partial(session.predict, arrays[0][:predicted_rows])
    return partial(session.train_step, *arrays)


class Field:
    """Some peers, each on every number of threads."""

    def __init__(self, names: list[str], args: argparse.Namespace, stack: ExitStack) -> None:
        folder, self._rounds = ROOT / "build/peers" / BACKEND, args.rounds
        pythons = dict.fromkeys(names, sys.executable) | {"ort": args.ort_python}
        self._peers = {
            (name, threads): stack.enter_context(Peer(name, threads, folder, pythons[name]))
            for name in names
            for threads in THREADS
        }

    def race(self, model: str, predicted_rows: int | None = None) -> dict[str, float]:
        """Seconds a call, for us and for each peer that can take the model."""
        ours = {threads: our_call(model, threads, predicted_rows) for threads in THREADS}
        turns = {("ours", threads): partial(take_turn, call) for threads, call in ours.items()}
        expected = first_results(ours[1])
        has_images = workload(model).batch[0].ndim == 4
        peers = {k: p for k, p in self._peers.items() if has_images or k[0] != "channels-last"}
        for peer in peers.values():
            peer.load(model, predicted_rows)
        for key, peer in peers.items():
            try:
                results = peer.answer()
            except PeerFailed as failure:
                print(f"{model}: {key[0]} {failure}", file=sys.stderr)
                continue
            # It still takes part, since leaving it out could only flatter us.
            if not np.allclose(results, expected, rtol=1e-3, atol=1e-5):
                print(f"{model}: {key[0]} DIFFERS: {results}, not {expected}", file=sys.stderr)
            turns[key] = peer.turn
        return best_times(turns, self._rounds)


def print_steps(title, field, peers, targets: dict[str, float], target_mean: float) -> dict:
    rows, gains, ours = [], [], {}
    for name, target in targets.items():
        times = field.race(name)
        ours[name] = times.pop("ours")
        best = min(times.values(), default=np.nan)
        gains.append(best / ours[name])
        theirs = [duration(times[peer]) if peer in times else "-" for peer in peers]
        rows.append([name, *theirs, duration(ours[name]), ratio(best, ours[name], target)])
    mean = ratio(geometric_mean(gains), 1, target_mean)
    rows.append(["Geometric mean", *[""] * (len(peers) + 1), mean])
    print_table(title, ["Model", *map(PEERS.get, peers), "firmstep", "Gain (target)"], rows)
    return ours


def print_costs(seconds: dict[str, float]) -> None:
    limit, rows = multiply_add_limit(BACKEND, max(THREADS)), []
    for name in seconds:
        program, compiling = compiled(name)
        speed, peak = flops(name) / seconds[name] / 1e9, torch_peak(name)
        arena = at_most(program.plan.nbytes / 1024, peak / 1024, ",.0f")
        compiling = at_most(compiling, COMPILE_SECONDS, ".1f")
        rows.append([name, f"{speed:.0f}", f"{speed / limit:.0%}", compiling, arena])
    title = f"Costs. {max(THREADS)} cores can multiply and add at {limit:.0f} GFLOP/s"
    header = ["Model", "GFLOP/s", "Of that", "Compiling, s (target)", "Arena, KiB (torch's peak)"]
    print_table(title, header, rows)


def print_predictions(field: Field, names: list[str]) -> None:
    rows = []
    for name in names:
        for count in sorted({1, len(workload(name).batch[0])}):
            times = field.race(name, count)
            both = times.get("predict", np.nan), times["ours"]
            rows.append([name, str(count), *map(duration, both), ratio(*both)])
    print_table("Predicting", ["Model", "Rows", "ONNX Runtime", "firmstep", "Gain"], rows)


def main() -> None:
    tables = ["steps", "untuned", "predict"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=[*MODELS, *UNTUNED])
    parser.add_argument("--tables", nargs="+", choices=tables, default=tables)
    parser.add_argument("--peers", nargs="+", choices=list(PEERS), default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=4, help="turns that each contender takes")
    parser.add_argument("--ort-python", default=ROOT / ".venv-ort/bin/python")
    args = parser.parse_args()
    reference, untuned = (
        [name for name in group if name in (args.models or group)] for group in (MODELS, UNTUNED)
    )
    firmstep.compile(*workload("mlp"))  # does the imports, which are not to be timed

    if reference and "steps" in args.tables:
        with ExitStack() as stack:
            field, targets = Field(args.peers, args, stack), {n: TARGETS[n] for n in reference}
            seconds = print_steps("A whole step", field, args.peers, targets, TARGET_MEAN)
        print_costs(seconds)
    if untuned and "untuned" in args.tables:
        with ExitStack() as stack:
            field, targets = Field(["eager"], args, stack), dict.fromkeys(untuned, UNTUNED_TARGET)
            print_steps("Untuned models", field, ["eager"], targets, UNTUNED_TARGET_MEAN)
    if reference and "predict" in args.tables:
        with ExitStack() as stack:
            print_predictions(Field(["predict"], args, stack), reference)


if __name__ == "__main__":
    on_each_backend(main)
