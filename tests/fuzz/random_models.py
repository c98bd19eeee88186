"""Compiles random models until the time is up, and compares each with float64 torch.

Usage: random_models.py torch|onnx SECONDS [FIRST_SEED]

Each failure is printed with its seed, cut down to the fewest steps that still fail.
"""

import itertools
import sys
import time
import traceback
from collections import Counter
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from engine.random_models.cases import Case


def outcome(case):
    if not case.is_a_fair_test():
        return "left out"
    try:
        case.check()
    except Exception:
        return traceback.format_exc(-4)
    return "passed"


def main(front_end, seconds, first_seed=None):
    torch.set_num_threads(1)
    counts, end = Counter(), time.monotonic() + float(seconds)
    seeds = itertools.count(int(first_seed or time.time() % 1e6 * 1000))
    while time.monotonic() < end:
        seed = next(seeds)
        options = dict(front_end=front_end, seed=seed, wide=seed % 3 == 0)
        result = outcome(case := Case(**options))
        if result in ("passed", "left out"):
            counts[result] += 1
            continue
        counts["failed"] += 1
        for length in range(1, len(case.model.steps)):
            shorter = Case(**options, length=length)
            if (failure := outcome(shorter)) not in ("passed", "left out"):
                case, result, options = shorter, failure, options | {"length": length}
                break
        print(f"FAILED: Case(**{options})\n{case}\n{result}", flush=True)
    print(f"{front_end}, up to seed {seed}: {dict(counts)}")
    return bool(counts["failed"])


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
