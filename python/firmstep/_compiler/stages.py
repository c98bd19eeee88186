"""Groups steps into stages, which run on one slice of the batch, or of another axis, at a time.

Threads take different slices and meet only at a stage's end. A value that is made and used up
within a stage is local: it needs memory for a slice alone, and stays in the cache.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from .shapes import Rows, Size, most
from .steps import Access, Buffer, Step, once_per_step
from .timing import LIGHT, WORTH_MEETING, WORTH_THREADS, cycles, cycles_per_slice

_VECTOR = 16  # a slice of a step's last loop is made of whole vectors


class Slicing(Enum):
    """From the fastest to the most frugal."""

    INDEPENDENT = auto()  # a sum over the slices waits for the end of the stage
    IN_TURN = auto()  # such sums stay inside, so a whole pass can run on a few rows at a time
    FINEST = auto()  # and rows are cut further, such as into their tokens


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
    def cycles_per_slice(self) -> float:
        return sum(cycles_per_slice(member.step, member.split or 0) for member in self.members)

    @property
    def is_worth_threads(self) -> bool:
        return self.extent != 1 and self.cycles >= WORTH_THREADS

    @property
    def is_heavy(self) -> bool:
        """Threads gain on a single row too, though they must then meet after every step."""
        return self.cycles / most(self.extent) / len(self.members) >= WORTH_MEETING


def find_stages(steps: Sequence[Step], slicing: Slicing) -> list[Stage]:
    stages: list[Stage] = []
    pending = deque(steps)
    while pending:
        drafts = [_Draft(*way, slicing) for way in _ways_to_slice(pending[0], slicing)]
        for draft in drafts:
            draft.grow(pending)
        best = max(drafts, key=_Draft.merit, default=None)
        if best is None or not (best.stage.is_worth_threads or slicing is not Slicing.INDEPENDENT):
            stages.append(Stage([Member(pending.popleft())]))
            continue
        for _ in best.seen:
            pending.popleft()
        stages += [*(Stage([Member(step)]) for step in best.before), best.stage]
        taken = {*best.before, *best.taken.values()}
        pending.extendleft(step for step in reversed(best.seen) if step not in taken)
    return stages


@once_per_step
def _finer(step: Step, loop: int) -> Step | None:
    """With the rows and the loop after them as one."""
    last_is_plain = step.kernel in ("map", "take") and not step.sums_lanes
    end = len(step.shape) - (0 if last_is_plain else 1)
    return step.joined(loop) if loop + 1 < end and step.joins(loop) else None


@once_per_step
def _ways_to_slice(step: Step, slicing: Slicing) -> list[tuple[Size, Member]]:
    """Each is an extent and a first member. Where there is a batch, it is what gets sliced."""
    if step.prepares:
        return []
    loops = [loop for loop in range(len(step.shape)) if _is_parallel(step, loop)]
    for loop in loops:
        if isinstance(size := step.shape[loop], Rows):
            finer = _finer(step, loop) if slicing is Slicing.FINEST else None
            if finer and _is_parallel(finer, loop):
                return [(finer.shape[loop], Member(finer, loop))]
            return [(Rows(size.limit), Member(step, loop))]
    if cycles(step) < LIGHT:
        return []
    last = len(step.shape) - 1
    ways = [(step.shape[loop], Member(step, loop)) for loop in loops if loop != last][:3]
    if last in loops and (not ways or step.kernel == "product"):
        size = most(step.shape[last])
        unit = next((n for n in (4 * _VECTOR, _VECTOR) if size % n == 0 and size > n), 1)
        if unit > 1 or size >= 8 * _VECTOR:
            ways.append((size // unit, Member(step, last)))
    return ways


@once_per_step
def _is_parallel(step: Step, loop: int) -> bool:
    """Different points of this loop write to different places."""
    if step.shape[loop] == 1 or loop < step.first_loop:
        return False
    if step.kernel == "unpick" and not step.operand(2).strides[loop]:
        return False  # it runs within a window, whose places count from the window's start
    if step.kernel in ("scatter", "unpick"):
        return _share(step, step.writes[0], loop, step.shape[loop]) is not None
    return all(output.strides[loop] for output in step.outputs)


def _can_take_turns(step: Step, loop: int) -> bool:
    """It sums over this loop before any other, so slices in their order continue its chains."""
    if step.kernel in ("pick", "unpick", "take") or (
        step.sums_lanes and loop == len(step.shape) - 1
    ):
        return False
    earlier = range(step.first_loop, loop)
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


@once_per_step
def _shares(step: Step, loop: int, extent: Size) -> list[tuple[Buffer, int | None]]:
    writable = (a for a in step.operands if a.buffer.region in ("work", "output"))
    return [(access.buffer, _share(step, access, loop, extent)) for access in writable]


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

    def __init__(self, extent: Size, first: Member, slicing: Slicing) -> None:
        self.stage = Stage([], extent)
        self.before: list[Step] = []  # these need nothing from the stage, and run ahead of it
        self.seen: list[Step] = []
        self.taken: dict[Member, Step] = {}
        self._first, self._slicing = first, slicing
        self._summed: set[Buffer] = set()
        self._inside, self._put_off = _Uses(), _Uses()

    def merit(self) -> float:
        """The work that it covers, less what two threads lose to an uneven split."""
        extent = most(self.stage.extent)
        return self.stage.cycles * extent / (extent + extent % 2)

    def grow(self, pending: Iterable[Step]) -> None:
        heavy_put_off = False
        for step in pending:
            if self.seen and self._wants_finer_slices(step):
                break
            blocked = self._put_off.must_precede(step)
            member = next(self._ways_in(step), None)
            if member and not blocked:
                self._add(member)
                self.taken[member] = step
            elif not blocked and cycles(step) < LIGHT and not self._inside.must_precede(step):
                self.before.append(step)
            else:
                # What is put off keeps its inputs in memory, so there is a limit to that.
                heavy = cycles(step) > WORTH_THREADS
                if self._has_extent(step) or (heavy and heavy_put_off):
                    break
                heavy_put_off |= heavy
                self._put_off.add(step)
            self.seen.append(step)
        self._drop_strays()

    def _has_extent(self, step: Step) -> bool:
        if isinstance(self.stage.extent, Rows) and cycles(step) >= LIGHT:
            return any(isinstance(size, Rows) for size, _ in _ways_to_slice(step, Slicing.IN_TURN))
        return any(_is_parallel(*way) for way in self._loops_of_extent(step))

    def _wants_finer_slices(self, step: Step) -> bool:
        if self._slicing is not Slicing.FINEST or step.kernel != "product":
            return False
        ways = _ways_to_slice(step, Slicing.FINEST)
        return any(
            isinstance(size, Rows) and most(size) > most(self.stage.extent) for size, _ in ways
        )

    def _loops_of_extent(self, step: Step) -> Iterator[tuple[Step, int]]:
        extent = self.stage.extent
        for loop, size in enumerate(step.shape):
            if isinstance(extent, Rows) and isinstance(size, Rows):
                way = step if size.each % extent.each == 0 else _finer(step, loop)
                if way and most(way.shape[loop]) % most(extent) == 0:
                    yield way, loop
            elif isinstance(extent, int) and isinstance(size, int):
                by_vectors = 0 < loop == len(step.shape) - 1 and cycles(step) >= LIGHT
                if size % (extent * _VECTOR if by_vectors else extent) == 0:
                    yield step, loop

    def _ways_in(self, given: Step) -> Iterator[Member]:
        if not self.seen:
            yield self._first
        for step, loop in self._loops_of_extent(given):
            if _is_parallel(step, loop):
                member = Member(step, loop)
            elif self._slicing is not Slicing.INDEPENDENT and _can_take_turns(step, loop):
                member = Member(step, loop, ordered=True)
            else:
                continue
            if self._keeps_slices_apart(member):
                yield member

    def _keeps_slices_apart(self, member: Member) -> bool:
        """Whatever the stage writes, each slice must meet only its own part of it."""
        written = {access.buffer for access in member.step.writes}
        # The sums for different parts of one gradient never meet, unless one reads another.
        parts = (written & self._summed) - {access.buffer for access in member.step.reads}
        if not member.ordered or member.step.kernel == "scatter":
            parts.clear()
        return all(
            share is not None and self.stage.shares[buffer] == share
            for buffer, share in _shares(member.step, member.split or 0, self.stage.extent)
            if buffer in self.stage.shares and buffer not in parts
            if buffer in written or buffer in self._inside.written
        )

    def _add(self, member: Member) -> None:
        shares = self.stage.shares
        for buffer, share in _shares(member.step, member.split or 0, self.stage.extent):
            shares[buffer] = share if shares.get(buffer, share) == share else None
        if member.ordered:
            self._summed.update(access.buffer for access in member.step.writes)
        self.stage.members.append(member)
        self._inside.add(member.step)

    def _drop_strays(self) -> None:
        """A step that only prepares for a later stage belongs there, where its result is local."""
        members, related = self.stage.members, _Uses()
        keep: set[Member] = set()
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
        self.taken = {member: self.taken[member] for member in self.stage.members}
