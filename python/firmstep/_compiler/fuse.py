"""Joins maps over the same loops into one, so that data is read once and less is stored."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from ..lowlevel import lib
from .operations import map_code
from .steps import Access, Buffer, Step, covers, overlap

_LOOK_BACK = 12  # steps


def fuse(steps: Sequence[Step], results: Collection[Buffer]) -> list[Step]:
    """No result changes by a bit: every value is computed and summed as before."""
    fused: list[Step] = []
    for step in steps:
        if not (step.kernel == "map" and _join_an_earlier_step(fused, step)):
            fused.append(step)
    return _without_idle_stores(fused, results)


def _join_an_earlier_step(steps: list[Step], step: Step) -> bool:
    for index in reversed(range(max(0, len(steps) - _LOOK_BACK), len(steps))):
        earlier = steps[index]
        clashes = _clashes(earlier, step)
        if _can_join(earlier, step, clashes) and _fits(both := _joined(earlier, step)):
            steps[index] = both
            return True
        if clashes:
            break
    return False


def _clashes(first: Step, second: Step) -> list[tuple[Access, Access]]:
    """The pairs of accesses that fix the order of two steps."""
    pairs = [(a, b) for a in first.writes for b in second.operands if a.buffer is b.buffer]
    pairs += [(a, b) for a in first.reads for b in second.writes if a.buffer is b.buffer]
    return [(a, b) for a, b in pairs if a == b or overlap(a, first.shape, b, second.shape)]


def _can_join(first: Step, second: Step, clashes: list[tuple[Access, Access]]) -> bool:
    if first.kernel != "map" or first.shape != second.shape:
        return False
    if _sums_outer_loop(first) != _sums_outer_loop(second):  # threads could no longer share it
        return False
    stored = [x for x, mode in zip(first.outputs, first.modes, strict=True) if mode == "store"]
    if not all(a == b and a in stored and b not in second.writes for a, b in clashes):
        return False
    if not clashes and first.shape == (1,):  # that would save nothing, and make one wait
        return False
    return any(a in first.operands and covers(a, first.shape) for a in second.reads)


def _sums_outer_loop(step: Step) -> bool:
    return step.shape[0] != 1 and any(not output.strides[0] for output in step.outputs)


def _joined(first: Step, second: Step) -> Step:
    return replace(
        first,
        outputs=first.outputs + second.outputs,
        inputs=first.inputs + second.inputs,
        modes=first.modes + second.modes,
        repeats=first.repeats and second.repeats,
    )


def _fits(step: Step) -> bool:
    reductions = sum(mode != "store" for mode in step.modes)
    code = map_code(step)
    return bool(
        len(step.operands) + code.temporaries <= lib.FSTEP_MAX_SLOTS
        and reductions <= lib.FSTEP_MAX_REDUCTIONS
        and len(code.operations) < 256
    )


def _without_idle_stores(steps: list[Step], results: Collection[Buffer]) -> list[Step]:
    reads = Counter(access.buffer for step in steps for access in step.reads)
    for index, step in enumerate(steps):
        idle = {
            output.buffer: replace(output.buffer, region="passing")
            for output, mode in zip(step.outputs, step.modes, strict=False)
            if mode == "store" and output.buffer.region == "work"
            if not reads[output.buffer] and output.buffer not in results
        }
        if idle:
            steps[index] = step.with_buffers(idle)
    return [step for step in steps if step.writes]
