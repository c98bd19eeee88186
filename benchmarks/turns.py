"""Times contenders that take turns, each in a process of its own. It does not import firmstep."""

import statistics
import time
from collections.abc import Callable, Hashable, Mapping

Turn = Callable[[float], list[float]]
"""Runs a contender for so many seconds, and gives the time of each call."""


def take_turn(call: Callable[[], object], seconds: float) -> list[float]:
    call()  # back into the cache
    times, deadline = [], time.perf_counter() + seconds
    while len(times) < 2 or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    _wait_until_idle()
    return times


def _wait_until_idle(pause: float = 0.005) -> None:
    """Pools of threads spin for a while, which would take a core from the next contender."""
    for _ in range(100):
        used = time.process_time()
        time.sleep(pause)
        if time.process_time() - used < pause / 10:
            return


def best_times(
    turns: Mapping[tuple[Hashable, int], Turn], rounds: int, seconds: float = 0.04
) -> dict[Hashable, float]:
    """The keys are (contender, threads). Gives each one's median at its best number of threads."""
    times: dict[tuple[Hashable, int], list[float]] = {key: [] for key in turns}
    for _ in range(rounds):
        for key, turn in turns.items():
            times[key] += turn(seconds)
    best: dict[Hashable, float] = {}
    for (name, _), calls in times.items():
        best[name] = min(statistics.median(calls), best.get(name, float("inf")))
    return best
