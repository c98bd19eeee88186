"""Computes forward values again during the backward pass, instead of keeping them."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from .steps import Buffer, Step


class Passes:
    """A training routine, cut where its loss is known."""

    def __init__(self, steps: Sequence[Step], loss: Buffer, results: Collection[Buffer]) -> None:
        end = 1 + max(i for i, s in enumerate(steps) if any(a.buffer is loss for a in s.writes))
        self.forward, self.backward = steps[:end], steps[end:]
        self.writers: dict[Buffer, list[int]] = defaultdict(list)
        for index, step in enumerate(self.forward):
            for buffer in dict.fromkeys(access.buffer for access in step.writes):
                self.writers[buffer].append(index)
        #: Forward values that stay whatever happens: results, and what the backward pass adds to.
        self.fixed = {a.buffer for step in self.backward for a in step.writes} | set(results)
        #: The other forward values that the backward pass reads, in the order of their making.
        read = {access.buffer for step in self.backward for access in step.reads}
        self.saved = [b for b in self.writers if b in read and b not in self.fixed]

    def sources(self, buffer: Buffer) -> Iterator[Buffer]:
        """The forward values that a buffer is made from."""
        for index in self.writers[buffer]:
            for access in self.forward[index].reads:
                if access.buffer is not buffer and access.buffer in self.writers:
                    yield access.buffer

    def is_elementwise(self, buffer: Buffer) -> bool:
        return all(self.forward[index].modes == ("store",) for index in self.writers[buffer])


def not_worth_keeping(passes: Passes) -> tuple[set[Buffer], set[Buffer]]:
    """(dropped, kept): an elementwise function of one saved value, such as a normalised and
    rectified one, is quicker to compute again than to fetch from a far cache. That needs the
    small values in `kept`, such as its mean.
    """
    saved, dropped, kept = set(passes.saved), set[Buffer](), set[Buffer]()
    for buffer in passes.saved:
        roots, small, waiting, seen = set(), set(), [buffer], {buffer}
        while waiting and len(seen) < 16 and passes.is_elementwise(waiting[-1]):
            for source in set(passes.sources(waiting.pop())) - seen:
                seen.add(source)
                if source.size * 4 <= buffer.size:
                    small.add(source)
                elif source in passes.fixed or (source in saved and source not in dropped):
                    roots.add(source)
                else:
                    waiting.append(source)
        if not waiting and len(roots) <= 1 and buffer.size >= 4096 and buffer not in kept:
            dropped.add(buffer)
            kept |= small - dropped
    return dropped, kept


def recompute(passes: Passes, kept: Collection[Buffer]) -> list[Step]:
    """Of the forward values only `kept` ones reach the backward pass, which makes the rest again
    when it first needs them. The steps are the same, and so are the bits."""
    steps = list(passes.forward)
    copies: dict[Buffer, Buffer] = {}

    def is_missing(buffer: Buffer) -> bool:
        there = buffer in kept or buffer in passes.fixed or buffer in copies
        return buffer in passes.writers and not there

    for step in passes.backward:
        waiting, again = [access.buffer for access in step.reads], set()
        while waiting:
            if is_missing(buffer := waiting.pop()):
                copies[buffer] = replace(buffer)
                again.update(passes.writers[buffer])
                waiting += passes.sources(buffer)
        for index in sorted(again):
            earlier = passes.forward[index]
            spare = {a.buffer: replace(a.buffer) for a in earlier.writes if a.buffer not in copies}
            steps.append(
                replace(earlier.with_buffers(copies | spare if spare else copies), repeats=True)
            )
        steps.append(step.with_buffers(copies))
    return steps
