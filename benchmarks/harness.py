"""What the benchmarks share: model shapes, backends, interleaved timing and tables."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from turns import best_times, take_turn

import firmstep

Shapes = list[list[int]]

#: The trainable shapes of well-known models, from 2.4 k to 82 M weights. Nothing was tuned to the
#: last three: odd sizes, and few or many tensors.
WORKLOADS: dict[str, Shapes] = {
    **json.loads(Path(__file__).with_name("workloads.json").read_text()),
    "mlp-100k": [[128, 784], [128], [10, 128], [10]],
    "odd-gru": [[291, 37], [291, 97], [291], [291], [11, 97], [11]] * 3,
    "many-small": [[13, 7], [13], [29, 13], [29]] * 150,
    "odd-embedding": [[50_021, 311], [311, 311], [311]],
}

#: The backend that this process times, which `on_each_backend` chooses.
BACKEND = os.environ.get("BENCHMARK_BACKEND")

# Holds torch, its matrix libraries and JAX to AVX2 too; ONNX Runtime has no such setting. They read
# these once, hence a process a backend.
_ONLY_AVX2 = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
}


def on_each_backend(main: Callable[[], object]) -> None:
    """Runs the script on the fastest backend and on AVX2, or on those after `--backends`."""
    if BACKEND:
        print(f"\n## backend={BACKEND!r}", flush=True)
        main()
        return
    usable = firmstep.backends()
    usual = [name for name in usable if name in (usable[0], "avx2")]
    parser = argparse.ArgumentParser(add_help=False)
    parser.add_argument("--backends", nargs="+", choices=usable, default=usual)
    args, others = parser.parse_known_args()
    for backend in args.backends:
        held = _ONLY_AVX2 if backend == "avx2" else {}
        environment = os.environ | held | {"BENCHMARK_BACKEND": backend}
        if status := subprocess.call([sys.executable, sys.argv[0], *others], env=environment):
            sys.exit(status)


def race(
    contenders: Mapping[str, Callable[[], object]], rounds: int = 5, burst: float = 0.02
) -> dict[str, float]:
    """Median seconds a call. Contenders take turns, for `burst` seconds or two calls each."""
    turns = {(name, 1): partial(take_turn, call) for name, call in contenders.items()}
    return best_times(turns, rounds, burst)


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:,.2f} ms"


def ratio(peer: float, ours: float, target: float | None = None) -> str:
    """How many times faster we are, beside the target if there is one."""
    verdict = (
        "" if target is None else f" ({target:g}x{'' if peer / ours >= target else ' MISSED'})"
    )
    return f"{peer / ours:.2f}x{verdict}"


def at_most(value: float, target: float | None, spec: str, unit: str = "") -> str:
    """A figure beside the most that it should be, if there is such a target."""
    if target is None:
        return f"{value:{spec}}{unit}"
    return f"{value:{spec}}{unit} ({target:{spec}}{unit}{'' if value <= target else ' MISSED'})"


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """In Markdown, ready for docs/performance.md."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    print(f"\n{title}\n")
    for row in (header, ["-" * width for width in widths], *rows):
        cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        print(f"| {' | '.join(cells)} |", flush=True)
