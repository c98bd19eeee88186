"""Guesses how many cycles work takes. The guesses only ever choose between plans."""

from collections.abc import Iterable

from .shapes import elements
from .steps import Step, once_per_step

LIGHT = 4_000
"""Work of this size does not matter, wherever it runs."""
WORTH_THREADS = 25_000
"""Less work than this is done before a second thread has its data."""
WORTH_MEETING = 6_000
"""A step of this size gains more from threads than it costs them to wait for each other, if their
cores share a cache. Between the chiplets of a server it would take twice as much."""
PER_CALL = 250
PER_STAGE = 6_000
"""For threads to start on it, and to meet at its end."""
PER_MOVED_FLOAT = 0.25
"""For data that one thread wrote to reach the others."""
_PER_SHARED_WEIGHT = 7
"""Each step changes every weight, which must then reach every thread, as must its gradient."""
_CACHED_WEIGHTS = 1 << 20
"""More than this come from far away in any case."""


@once_per_step
def cycles(step: Step) -> float:
    if step.kernel == "product":
        is_depthwise = step.operand(1).strides[-1]
        return elements(step.shape) / (8 if is_depthwise else 24)
    if step.kernel == "map":
        return elements(step.shape) * (len(step.operands) + len(step.outputs)) / 10
    return elements(step.shape[step.first_loop :]) / 2


@once_per_step
def cycles_per_slice(step: Step, split: int) -> float:
    """What each further slice adds: the call, and another pass over a product's weights."""
    if step.kernel != "product":
        return PER_CALL
    shared = (access for access in (step.operand(0), step.operand(2)) if not access.strides[split])
    sizes = (elements(n for n, s in zip(step.shape, a.strides, strict=True) if s) for a in shared)
    return PER_CALL + sum(sizes) / 4


def is_faster_alone(training: Iterable[Step], weights: int) -> bool:
    """A small perceptron, on a few dozen rows, uses each weight too little to repay threads."""
    return weights <= _CACHED_WEIGHTS and sum(map(cycles, training)) < _PER_SHARED_WEIGHT * weights
