"""Groups steps into stages, which run on one slice of the batch, or of another axis, at a time.

Threads take different slices and meet only at a stage's end. A value that is made and used up
within a stage is local: it needs memory for a slice alone, and stays in the cache.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .shapes import Rows, Size, elements, most
from .steps import Access, Buffer, Step

# In rough cycles.
_WORTH_THREADS = 25_000  # less work than this is done before a second thread has its data
_LIGHT = 4_000

_VECTOR = 16  # a slice of a step's last loop is made of whole vectors


class Member(NamedTuple):
    step: Step
    split: int | None = None  # the loop that is sliced
    ordered: bool = False  # it sums over that loop, so slices take turns


@dataclass
class Stage:
    members: list[Member]
    extent: Size = 1
    #: How many elements of a buffer belong to one unit of the extent, if they can be told apart.
    shares: dict[Buffer, int | None] = field(default_factory=dict)

    @property
    def cycles(self) -> float:
        return sum(cycles(member.step) for member in self.members)

    @property
    def is_worth_threads(self) -> bool:
        return self.extent != 1 and self.cycles >= _WORTH_THREADS


def cycles(step: Step) -> float:
    """A guess at a step's time, which is only ever used to choose between plans."""
    if step.kernel == "product":
        return elements(step.shape) / (8 if step.inputs[0].strides[-1] else 24)  # type: ignore[union-attr]
    if step.kernel == "map":
        return elements(step.shape) * (len(step.operands) + len(step.outputs)) / 10
    return elements(step.shape[1:] if step.kernel in ("take", "scatter") else step.shape) / 2


def find_stages(steps: Sequence[Step], take_turns: bool = False) -> list[Stage]:
    """With `take_turns`, sums over the batch stay inside stages. That is slower, but it lets a
    whole pass run on a few rows at a time."""
    stages: list[Stage] = []
    pending = deque(steps)
    while pending:
        drafts = [_Draft(extent, split, take_turns) for extent, split in _ways_to_slice(pending[0])]
        for draft in drafts:
            draft.grow(pending)
        best = max(drafts, key=_Draft.merit, default=None)
        if best is None or not (best.stage.is_worth_threads or take_turns):
            stages.append(Stage([Member(pending.popleft())]))
            continue
        for _ in best.seen:
            pending.popleft()
        stages += [*(Stage([Member(step)]) for step in best.before), best.stage]
        taken = {*best.before, *(member.step for member in best.stage.members)}
        pending.extendleft(step for step in reversed(best.seen) if step not in taken)
    return stages


def _ways_to_slice(step: Step) -> list[tuple[Size, int]]:
    """Each is an extent and a loop. The batch is the only one where there is a batch."""
    loops = [loop for loop in range(len(step.shape)) if _is_parallel(step, loop)]
    for loop in loops:
        if isinstance(size := step.shape[loop], Rows):
            return [(Rows(size.limit), loop)]
    if cycles(step) < _LIGHT:
        return []
    last = len(step.shape) - 1
    ways: list[tuple[Size, int]] = [(step.shape[loop], loop) for loop in loops if loop != last][:3]
    if last in loops and (not ways or step.kernel == "product"):
        size = most(step.shape[last])
        unit = next((n for n in (4 * _VECTOR, _VECTOR) if size % n == 0 and size > n), 1)
        if unit > 1 or size >= 8 * _VECTOR:
            ways.append((size // unit, last))
    return ways


def _is_parallel(step: Step, loop: int) -> bool:
    """Different points of this loop write to different places."""
    if step.shape[loop] == 1 or (step.kernel in ("take", "scatter") and loop == 0):
        return False
    if step.kernel in ("scatter", "unpick"):
        return _share(step, step.writes[0], loop, step.shape[loop]) is not None
    return all(output.strides[loop] for output in step.outputs)


def _can_take_turns(step: Step, loop: int) -> bool:
    """It sums over this loop before any other, so slices in their order continue its chains."""
    if step.kernel in ("pick", "unpick", "take") or (
        step.sums_lanes and loop == len(step.shape) - 1
    ):
        return False
    earlier = range(1 if step.kernel == "scatter" else 0, loop)
    return all(
        not output.strides[loop] and all(output.strides[a] or step.shape[a] == 1 for a in earlier)
        for output in step.outputs
    )


def _share(step: Step, access: Access, loop: int, extent: Size) -> int | None:
    """The s for which unit i of the extent touches only elements e with e // s % extent == i."""
    unit = most(step.shape[loop]) // most(extent)
    share = unit * access.strides[loop]
    if share <= 0:
        return None
    low = high = access.offset % (share * most(extent))
    for other, (size, stride) in enumerate(zip(step.shape, access.strides, strict=True)):
        if other == loop or stride % (share * most(extent)):
            reach = ((unit if other == loop else most(size)) - 1) * stride
            low, high = low + min(reach, 0), high + max(reach, 0)
    return share if low >= 0 and high < share else None


class _Uses:
    """The buffers that some steps touch."""

    def __init__(self) -> None:
        self.written: set[Buffer] = set()
        self.touched: set[Buffer] = set()

    def add(self, step: Step) -> None:
        self.written.update(access.buffer for access in step.writes)
        self.touched.update(
            a.buffer for a in step.operands if a.buffer.region in ("work", "output")
        )

    def must_precede(self, step: Step) -> bool:
        return any(access.buffer in self.written for access in step.reads) or any(
            access.buffer in self.touched for access in step.writes
        )


class _Draft:
    """A stage that starts with the first pending step, and takes in all that it can."""

    def __init__(self, extent: Size, split: int, take_turns: bool) -> None:
        self.stage = Stage([], extent)
        self.before: list[Step] = []  # these need nothing from the stage, and run ahead of it
        self.seen: list[Step] = []
        self._first_split, self._take_turns = split, take_turns
        self._inside, self._put_off = _Uses(), _Uses()

    def merit(self) -> float:
        """The work that it covers, less what two threads lose to an uneven split."""
        extent = most(self.stage.extent)
        return self.stage.cycles * extent / (extent + extent % 2)

    def grow(self, pending: Iterable[Step]) -> None:
        heavy_put_off = False
        for step in pending:
            blocked = self._put_off.must_precede(step)
            member = next(self._ways_in(step), None)
            if member and not blocked:
                self._add(member)
            elif not blocked and cycles(step) < _LIGHT and not self._inside.must_precede(step):
                self.before.append(step)
            else:
                # What is put off keeps its inputs in memory, so there is a limit to that.
                heavy = cycles(step) > _WORTH_THREADS
                if self._has_extent(step) or (heavy and heavy_put_off):
                    break
                heavy_put_off |= heavy
                self._put_off.add(step)
            self.seen.append(step)
        self._drop_strays()

    def _has_extent(self, step: Step) -> bool:
        return any(_is_parallel(step, loop) for loop in self._loops_of_extent(step))

    def _loops_of_extent(self, step: Step) -> Iterator[int]:
        extent = self.stage.extent
        for loop, size in enumerate(step.shape):
            if isinstance(extent, Rows) or isinstance(size, Rows):
                fits = isinstance(extent, Rows) and isinstance(size, Rows)
            elif loop == len(step.shape) - 1 and loop:
                fits = size % (extent * _VECTOR) == 0
            else:
                fits = size % extent == 0
            if fits:
                yield loop

    def _ways_in(self, step: Step) -> Iterator[Member]:
        if not self.seen:
            yield Member(step, self._first_split)
        for loop in self._loops_of_extent(step):
            if _is_parallel(step, loop):
                member = Member(step, loop)
            elif self._take_turns and _can_take_turns(step, loop):
                member = Member(step, loop, ordered=True)
            else:
                continue
            if self._keeps_slices_apart(member):
                yield member

    def _shares_of(self, member: Member) -> Iterator[tuple[Buffer, int | None]]:
        assert member.split is not None
        for access in member.step.operands:
            if access.buffer.region in ("work", "output"):
                yield access.buffer, _share(member.step, access, member.split, self.stage.extent)

    def _keeps_slices_apart(self, member: Member) -> bool:
        """Whatever the stage writes, each slice must meet only its own part of it."""
        written = {access.buffer for access in member.step.writes}
        return all(
            share is not None and self.stage.shares[buffer] == share
            for buffer, share in self._shares_of(member)
            if buffer in self.stage.shares and (buffer in written or buffer in self._inside.written)
        )

    def _add(self, member: Member) -> None:
        shares = self.stage.shares
        for buffer, share in self._shares_of(member):
            shares[buffer] = share if shares.get(buffer, share) == share else None
        self.stage.members.append(member)
        self._inside.add(member.step)

    def _drop_strays(self) -> None:
        """A step that only prepares for a later stage belongs there, where its result is local."""
        members, related = self.stage.members, _Uses()
        keep = set()
        for member in members:
            if not keep or any(a.buffer in related.touched for a in member.step.reads):
                keep.add(member)
                related.add(member.step)
        needed = _Uses()
        for member in reversed(members):
            if member in keep or needed.must_precede(member.step):
                keep.add(member)
                needed.add(member.step)
        self.stage.members = [member for member in members if member in keep]
