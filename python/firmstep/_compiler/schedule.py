"""Finds the fastest way to run a routine's steps within a limit on memory.

It tries ways of slicing, and for each, keeps fewer forward values until the routine fits. No choice
here changes a bit of any result.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from .fuse import fuse
from .memory import Layout, lay_out
from .recompute import Passes, recompute
from .segments import Segmenter
from .stages import Slicing, find_stages
from .steps import Buffer, Step
from .timing import WORTH_THREADS, cycles


class Scheduler:
    """`loss` is given for a training routine only."""

    def __init__(
        self, steps: Sequence[Step], results: Collection[Buffer], loss: Buffer | None, threads: int
    ) -> None:
        self._steps = _preparations_first(steps)
        self._results, self._threads = results, threads
        self._passes = Passes(self._steps, loss, results) if loss else None
        self._fused: dict[frozenset[Buffer], list[Step]] = {}
        self._layouts: dict[tuple[frozenset[Buffer], Slicing], Layout] = {}

    def schedule(self, limit: int | None) -> Layout:
        """If nothing fits `limit` floats, this gives the smallest layout that there is."""
        passes = self._passes
        everything = set(passes.saved) - passes.cheap if passes else set()
        slicings = (Slicing.INDEPENDENT, Slicing.IN_TURN) if passes else (Slicing.INDEPENDENT,)
        plain = [self._lay_out(everything, slicing) for slicing in slicings]
        fastest = min(plain, key=lambda layout: layout.cycles)
        if limit is None:
            return fastest.placed()
        if fastest.comfortable_peak <= limit and (found := fastest.within(limit)).size <= limit:
            return found

        layouts = list(self._tighter(plain[0], everything, limit))
        hopeful = [layout for layout in layouts if layout.least_peak <= limit]
        best: Layout | None = None
        for layout in sorted(hopeful, key=lambda layout: layout.squeezed(limit).cycles):
            if best and best.cycles <= 1.05 * layout.squeezed(limit).cycles:
                break  # none of the rest could be much faster
            found = layout.within(limit)  # which may need shorter slices than were hoped for
            if found.size <= limit and not (best and best.cycles <= found.cycles):
                best = found
        if best:
            return best
        if limit:  # What is tried depends on the limit, and a refusal's advice must not.
            return self.schedule(0)
        least = min(layout.least_peak for layout in layouts)
        close = (layout for layout in layouts if layout.least_peak <= 1.1 * least)
        # Placement sometimes does better with longer slices than with the shortest.
        placed = (layout.within(aim) for layout in close for aim in (0, layout.least_peak))
        return min(placed, key=lambda layout: layout.size)

    def _tighter(self, plain: Layout, everything: set[Buffer], limit: int) -> Iterator[Layout]:
        local = {buffer for memory in plain.local_memory for buffer in memory.offsets}
        choices = Segmenter(self._passes, local).choices() if self._passes else [(0, everything)]
        for slicing in Slicing:
            if slicing is Slicing.FINEST and not plain.has_rows:
                continue
            index = 0
            while index < len(choices):
                saved, kept = choices[index]
                yield (layout := self._lay_out(kept, slicing))
                # Placement wastes a little, so aim a little lower. Skip what cannot be enough.
                excess = layout.comfortable_peak - 0.97 * limit
                if excess <= 0:
                    break
                enough = (i for i, (less, _) in enumerate(choices) if less <= saved - excess / 2)
                index = max(index + 1, next(enough, len(choices) - 2))

    def _lay_out(self, kept: set[Buffer], slicing: Slicing) -> Layout:
        key = frozenset(kept)
        if key not in self._fused:
            steps = recompute(self._passes, kept) if self._passes else self._steps
            self._fused[key] = fuse(steps, self._results)
        if (key, slicing) not in self._layouts:
            stages = find_stages(self._fused[key], slicing)
            self._layouts[key, slicing] = lay_out(stages, self._results, self._threads)
        return self._layouts[key, slicing]


def _preparations_first(steps: Sequence[Step]) -> list[Step]:
    """Light work on the batch alone, such as counting its labels, would otherwise end a stage."""
    writers = Counter(access.buffer for step in steps for access in step.writes)
    early: dict[Step, None] = {}
    ready: set[Buffer] = set()
    for step in steps:
        needs = [a.buffer for a in step.reads if a.buffer.region not in ("input", "constant")]
        is_small = max(cycles(step), *(a.buffer.size for a in step.writes)) < WORTH_THREADS
        if is_small and step.kernel in ("map", "take") and ready.issuperset(needs):
            early[step] = None
            writers.subtract(access.buffer for access in step.writes)
            ready.update(access.buffer for access in step.writes if not writers[access.buffer])
    # Only a sum gets in a stage's way. What none needs can stay put.
    wanted = {a.buffer for step in early if step.modes != ("store",) for a in step.operands}
    for step in reversed(list(early)):
        if wanted.isdisjoint(access.buffer for access in step.writes):
            del early[step]
        else:
            wanted.update(access.buffer for access in step.reads)
    return [
        *(replace(step, prepares=True) for step in early),
        *(step for step in steps if step not in early),
    ]
