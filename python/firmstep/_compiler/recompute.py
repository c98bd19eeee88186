"""Computes forward values again during the backward pass, instead of keeping them."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from .steps import Buffer, Step

_TINY = 4096  # floats that are not worth a step of their own


class Passes:
    """A training routine, cut where its loss is known."""

    def __init__(self, steps: Sequence[Step], loss: Buffer, results: Collection[Buffer]) -> None:
        end = 1 + max(i for i, s in enumerate(steps) if any(a.buffer is loss for a in s.writes))
        self.forward, self.backward = steps[:end], steps[end:]
        self.writers: dict[Buffer, list[int]] = defaultdict(list)
        for index, step in enumerate(self.forward):
            for buffer in dict.fromkeys(access.buffer for access in step.writes):
                self.writers[buffer].append(index)
        #: What always stays: results, what the backward pass adds to, sums such as a mean, and
        #: prepared labels, whose remaking would cut the stage of the loss in two.
        self.fixed = {a.buffer for step in self.backward for a in step.writes} | set(results)
        for buffer, indices in self.writers.items():
            if self._is_summary(buffer) or self.forward[indices[0]].prepares:
                self.fixed.add(buffer)
        #: The other forward values that the backward pass reads, in the order of their making.
        read = {access.buffer for step in self.backward for access in step.reads}
        self.saved = [b for b in self.writers if b in read and b not in self.fixed]
        self.cheap = self._cheap_values()

    def sources(self, buffer: Buffer) -> Iterator[Buffer]:
        """The forward values that a buffer is made from."""
        for index in self.writers[buffer]:
            for access in self.forward[index].reads:
                if access.buffer is not buffer and access.buffer in self.writers:
                    yield access.buffer

    def _is_summary(self, buffer: Buffer) -> bool:
        steps = [self.forward[index] for index in self.writers[buffer]]
        if any(step.kernel != "map" for step in steps):
            return False
        if steps[0].modes != ("store",):
            return any(access.buffer.size >= 8 * buffer.size for access in steps[0].reads)
        sources = list(self.sources(buffer))
        return buffer.size < _TINY and bool(sources) and self.fixed.issuperset(sources)

    def _cheap_values(self) -> set[Buffer]:
        """Elementwise functions of saved values, such as a normalised and rectified one.
        They are quicker to compute again than to fetch from a far cache, so no plan keeps them.
        One that is made by way of others may need only one saved value, lest chains grow long."""
        saved, cheap = set(self.saved), set[Buffer]()
        for buffer in (buffer for buffer in self.saved if buffer.size >= _TINY // 8):
            roots, waiting, seen, direct = 0, [buffer], {buffer}, True
            while waiting and len(seen) < 16 and self._is_elementwise(waiting[-1]):
                for source in dict.fromkeys(self.sources(waiting.pop())):
                    stays = source in self.fixed or (source in saved and source not in cheap)
                    if source not in seen and not stays:
                        waiting.append(source)
                        direct = False
                    roots += source not in seen and stays and 4 * source.size > buffer.size
                    seen.add(source)
            if not waiting and (direct or roots <= 1):
                cheap.add(buffer)
        return cheap

    def _is_elementwise(self, buffer: Buffer) -> bool:
        return all(self.forward[index].modes == ("store",) for index in self.writers[buffer])


def recompute(passes: Passes, kept: Collection[Buffer]) -> list[Step]:
    """Of the forward values only `kept` ones reach the backward pass, which makes the rest again
    when it first needs them. The steps are the same, and so are the bits."""
    steps = list(passes.forward)
    copies: dict[Buffer, Buffer] = {}
    needed = set(passes.saved) - passes.cheap

    def is_missing(buffer: Buffer) -> bool:
        there = buffer in kept or buffer in passes.fixed or buffer in copies
        return buffer in passes.writers and not there

    for step in passes.backward:
        wanted = [access.buffer for access in step.reads]
        waiting, made = list(wanted), []
        while waiting:
            if is_missing(buffer := waiting.pop()):
                copies[buffer] = replace(buffer)
                made.append(buffer)
                waiting += passes.sources(buffer)
        for index in sorted({index for buffer in made for index in passes.writers[buffer]}):
            earlier = passes.forward[index]
            # Its other results must not land on values that are in use, which it may read itself.
            spare = {a.buffer: replace(a.buffer) for a in earlier.writes if a.buffer not in made}
            outputs = earlier.with_buffers(copies, spare).outputs
            steps.append(replace(earlier.with_buffers(copies), outputs=outputs, repeats=True))
        steps.append(step.with_buffers(copies))
        # A cheap value that was only made on the way to a dear one is not worth holding on to.
        if not needed.isdisjoint(made):
            for buffer in passes.cheap.intersection(made).difference(wanted):
                del copies[buffer]
    return steps
