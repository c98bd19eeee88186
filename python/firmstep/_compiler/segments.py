"""Chooses which forward values to keep, so that the backward pass needs less memory.

The forward pass is cut into segments, at places where little is alive. Only what crosses a cut is
kept. The backward pass recomputes one segment at a time, by when the later ones are gone.
"""

from collections.abc import Collection

import numpy as np

from .place import Block, live_sizes
from .recompute import Passes
from .steps import Buffer

#: Of the way from the least memory to the most.
_LEVELS = (0.85, 0.7, 0.55, 0.4, 0.25, 0.12, 0.04, 0)


class Segmenter:
    """The values in `local` never leave their stage, so only a slice of each is ever stored."""

    def __init__(self, passes: Passes, local: Collection[Buffer]) -> None:
        self._dear = [buffer for buffer in passes.saved if buffer not in passes.cheap]
        self._made = {buffer: indices[0] for buffer, indices in passes.writers.items()}
        last_use = {a.buffer: i for i, step in enumerate(passes.forward) for a in step.operands}
        # A cut at i lies just after step i.
        self._spans = {
            buffer: Block(buffer.size, made, last_use[buffer] - 1)
            for buffer, made in self._made.items()
            if last_use[buffer] > made and buffer not in passes.fixed
        }
        end = Block(0, 0, len(passes.forward) - 1)
        self._crossing = live_sizes([end, *self._spans.values()])
        saved = (Block(b.size, self._made[b], end.last) for b in self._dear if b not in local)
        self._saved = live_sizes([end, *saved])
        #: What a cut frees: all that is saved up to there, less what it has to keep anyway.
        self._freed = self._saved - self._crossing

    def choices(self) -> list[tuple[int, set[Buffer]]]:
        """(floats that are saved at most, values to keep), from the fastest to the smallest."""
        most = int(self._saved[-1])
        low, least = 0, most
        while least - low > most // 1000 + 1:
            middle = (low + least) // 2
            low, least = (middle, least) if self._cuts(middle) is None else (low, middle)
        found: dict[tuple[int, ...], int] = {(): most}
        for limit in (int(least + level * (most - least)) for level in _LEVELS):
            if (cuts := self._cuts(limit)) is not None:
                found[cuts] = limit
        # Recomputing the last segment too leaves room for thick slices of a language model's loss.
        tightest = list(found)[-1]
        start = tightest[-1] + 1 if tightest else 0
        if self._freed[start:].size:
            found[(*tightest, start + int(self._freed[start:].argmax()))] = least
        return [(limit, self._kept(cuts)) for cuts, limit in found.items()]

    def _cuts(self, limit: int) -> tuple[int, ...] | None:
        """The first segments are recomputed, and only as many of them as `limit` demands."""
        cuts: list[int] = []
        start = kept = before = 0  # `before` is what was saved ahead of this segment
        while kept + self._saved[-1] - before > limit:
            end = int(np.searchsorted(self._saved, limit - kept + before, "right"))
            freed = self._freed[start:end] - before
            if not freed.size or freed.max() <= 0:
                return None
            enough = freed >= kept + self._saved[-1] - before - limit
            per_float_kept = freed / (self._crossing[start:end] + 1)
            cut = start + int(np.argmax(enough if enough.any() else per_float_kept))
            cuts.append(cut)
            start, kept, before = cut + 1, kept + self._crossing[cut], self._saved[cut]
        return tuple(cuts)

    def _kept(self, cuts: tuple[int, ...]) -> set[Buffer]:
        crossing = (
            buffer
            for buffer, span in self._spans.items()
            if any(span.first <= cut <= span.last for cut in cuts)
        )
        return {*crossing, *(b for b in self._dear if not cuts or self._made[b] > cuts[-1])}
