"""What the benchmarks share: model shapes, interleaved timing and tables."""

import json
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

Shapes = list[tuple[int, ...]]

#: The trainable shapes of well-known models, from 2.4 k to 82 M weights.
WORKLOADS: dict[str, Shapes] = {
    name: [tuple(shape) for shape in shapes]
    for name, shapes in json.loads(Path(__file__).with_name("workloads.json").read_text()).items()
}

#: Shapes that nothing was tuned to: odd sizes, and few or many tensors.
UNTUNED: dict[str, Shapes] = {
    "odd-gru": [(291, 37), (291, 97), (291,), (291,), (11, 97), (11,)] * 3,
    "many-small": [(13, 7), (13,), (29, 13), (29,)] * 150,
    "odd-embedding": [(50_021, 311), (311, 311), (311,)],
}

_SETTLE = 0.02  # seconds for the last contender's spinning threads to go to sleep


def race(
    contenders: Mapping[str, Callable[[], object]], rounds: int = 5, burst: float = 0.02
) -> dict[str, float]:
    """Median seconds a call. Contenders take turns, for `burst` seconds or two calls each."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, call in contenders.items():
            time.sleep(_SETTLE)
            call()  # back into the cache
            calls, deadline = 0, time.perf_counter() + burst
            while calls < 2 or time.perf_counter() < deadline:
                start = time.perf_counter()
                call()
                times[name].append(time.perf_counter() - start)
                calls += 1
    return {name: statistics.median(seconds) for name, seconds in times.items()}


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:,.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:,.2f} ms"


def ratio(peer: float, ours: float, target: float | None = None) -> str:
    """How many times faster we are, beside the target if there is one."""
    verdict = (
        "" if target is None else f" ({target:g}x{'' if peer / ours >= target else ' MISSED'})"
    )
    return f"{peer / ours:.2f}x{verdict}"


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """In Markdown, ready for docs/performance.md."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    print(f"\n{title}\n")
    for row in (header, ["-" * width for width in widths], *rows):
        cells = (cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        print(f"| {' | '.join(cells)} |", flush=True)
