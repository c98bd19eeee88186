"""Works out how long each buffer lives, which can share memory, and how long the slices are."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .._base.tensors import Array
from .operations import map_code
from .place import Block, live_sizes, padded, place
from .shapes import Rows, elements, most
from .stages import Member, Stage
from .steps import Access, Buffer, Step, describe_step
from .timing import PER_MOVED_FLOAT, PER_STAGE, cycles

_CACHE = 64 << 10  # floats that a slice should touch at most, to stay in a core's own cache
_OVERHEAD = 0.05
_FEW = 2  # threads, which is what every choice must be good for


class LocalMemory(NamedTuple):
    """That of one stage. Offsets and `size` are for one unit of its extent."""

    offsets: dict[Buffer, int]
    size: int
    slice: int  # the most units that a thread takes at once...
    capacity: int  # ...and that all threads take together

    def comfortable(self, threads: int) -> int:
        """A capacity at which a few threads can take slices of a good length."""
        return min(self.capacity, self.slice * min(_FEW, threads))


@dataclass(frozen=True)
class Layout:
    """A routine with its memory. Sizes are in floats, and a block's moments count stages."""

    stages: Sequence[Stage]
    local_memory: Sequence[LocalMemory]
    shared: dict[Buffer, Block]
    #: A buffer that takes over the memory of another has no block of its own.
    heirs: dict[Buffer, Buffer]
    threads: int
    #: Once it is placed. A number stands for the local memory of that stage.
    offsets: dict[Buffer | int, int] = field(default_factory=dict)
    size: int = 0

    @property
    def blocks(self) -> dict[Buffer | int, Block]:
        local = {s: Block(m.size * m.capacity, s, s) for s, m in enumerate(self.local_memory)}
        return dict([*((s, b) for s, b in local.items() if b.size), *self.shared.items()])

    def placed(self) -> "Layout":
        offsets, size = place(self.blocks)
        offsets.update({heir: offsets[first] for heir, first in self.heirs.items()})
        return replace(self, offsets=offsets, size=size + size % 2)

    def squeezed(self, limit: float) -> "Layout":
        """With shorter slices wherever longer ones would pass `limit`."""
        memory = []
        for local, live in zip(self.local_memory, self._live_shared.tolist(), strict=False):
            room = int(limit - live) // local.size if local.size else local.capacity
            if room < local.capacity:
                local = local._replace(capacity=max(1, room - room % min(_FEW, self.threads)))
            memory.append(local)
        return replace(self, local_memory=memory)

    def within(self, limit: int) -> "Layout":
        """Placed, in at most `limit` floats if shorter slices can achieve that."""
        aim = limit
        # Each try gives up more. The last resort, the shortest slices in every stage, is slow.
        for share in (256, 64, 16, 8, 4, 2) if self.least_peak <= limit else ():
            if (found := self.squeezed(aim).placed()).size <= limit:
                return found
            aim -= max(2 * (found.size - limit), limit // share)
        return self.squeezed(0).placed()

    @cached_property
    def _live_shared(self) -> Array:
        blocks = [block._replace(size=padded(block.size)) for block in self.shared.values()]
        return live_sizes([Block(0, 0, len(self.stages)), *blocks])

    def _peak(self, capacities: Sequence[int]) -> int:
        local = [m.size * n for m, n in zip(self.local_memory, capacities, strict=True)]
        return int(np.add(self._live_shared, [*local, 0]).max())

    @cached_property
    def least_peak(self) -> int:
        return self._peak([1] * len(self.stages))

    @cached_property
    def comfortable_peak(self) -> int:
        return self._peak([memory.comfortable(self.threads) for memory in self.local_memory])

    def describe(self) -> str:
        """Its stages and steps, for a person. Each step starts with its sliced loop."""
        names = {b: f"local{i}" for m in self.local_memory for i, b in enumerate(m.offsets)}
        lines = []
        for stage, local in zip(self.stages, self.local_memory, strict=True):
            if stage.extent != 1:
                lines.append(
                    f"over {stage.extent}, {local.slice} at a time, {local.size} floats each:"
                )
            for step, split, ordered in stage.members:
                how = "" if split is None else f"  {'in turn ' * ordered}[{split}] "
                lines.append(f"{how}{describe_step(step, names)}  # {step.layer}")
        return "\n".join(lines)

    @property
    def has_rows(self) -> bool:
        return any(isinstance(stage.extent, Rows) for stage in self.stages)

    @property
    def cycles(self) -> float:
        """A guess at its time, on a few threads."""
        total, split_by = 0.0, dict[Buffer, object]()
        for stage, local in zip(self.stages, self.local_memory, strict=True):
            workers = min(_FEW, self.threads, local.capacity) if stage.is_worth_threads else 1
            slices = most(stage.extent) / min(local.slice, local.capacity // workers)
            work = stage.cycles + slices * stage.cycles_per_slice
            # Threads that take turns start one after another, and then keep that distance.
            turn = max((cycles(m.step) for m in stage.members if m.ordered), default=0)
            total += max(work / workers + (workers - 1) * turn / slices, turn)
            # Turns are handed out afresh in each stage, so no row stays with one thread.
            split = object() if turn else stage.extent
            if workers > 1:
                moved = (b for b in stage.shares if split_by.get(b, split) != split)
                total += PER_STAGE + PER_MOVED_FLOAT * sum(buffer.size for buffer in moved)
            split_by.update(dict.fromkeys(stage.shares, split))
        return total


class _Use(NamedTuple):
    stage: int
    member: int


def lay_out(stages: Sequence[Stage], results: Collection[Buffer], threads: int) -> Layout:
    """All but the offsets. `threads` is how many may want local memory at once."""
    uses: dict[Buffer, list[_Use]] = defaultdict(list)
    for s, stage in enumerate(stages):
        for m, member in enumerate(stage.members):
            for buffer in dict.fromkeys(access.buffer for access in member.step.operands):
                if buffer.region == "work":
                    uses[buffer].append(_Use(s, m))
    for buffer in results:
        uses[buffer].append(_Use(len(stages), 0))

    local: dict[Buffer, Block] = {}
    shared: dict[Buffer, Block] = {}
    for buffer, own in uses.items():
        first, last = own[0], own[-1]
        if first.stage == last.stage < len(stages) and _can_be_local(
            buffer, stages[first.stage], own
        ):
            size = buffer.size // most(stages[first.stage].extent)
            local[buffer] = Block(size, first.member, last.member)
        else:
            shared[buffer] = Block(buffer.size, first.stage, last.stage)

    shared_heirs: dict[Buffer, Buffer] = {}
    memory = []
    for s, stage in enumerate(stages):
        blocks = {b: local[b] for b in stage.shares if b in local and uses[b][0].stage == s}
        heirs: dict[Buffer, Buffer] = {}
        for old, new in _successions(s, stage, uses, local):
            _inherit(*((blocks, heirs) if new in local else (shared, shared_heirs)), old, new)
        offsets, size = place(blocks)
        offsets.update({heir: offsets[first] for heir, first in heirs.items()})
        memory.append(_local_memory(stage, offsets, padded(size), threads))
    return Layout(stages, memory, shared, shared_heirs, threads)


def _can_be_local(buffer: Buffer, stage: Stage, uses: Sequence[_Use]) -> bool:
    """If the sliced axis is not its slowest, `localised` must be able to make it so."""
    share = stage.shares.get(buffer)
    if not share or buffer.size % (share * most(stage.extent)):
        return False
    # A last loop must keep its stride of 1, for the kernels' vectors.
    members = (stage.members[use.member] for use in uses)
    return buffer.size == share * most(stage.extent) or all(
        most(step.shape[split or 0]) == most(stage.extent) and split != len(step.shape) - 1
        for step, split, _ in members
    )


def localised(member: Member, stage: Stage, local: Collection[Buffer]) -> Member:
    """With all of a local buffer that belongs to one unit of the extent lying together."""
    extent = most(stage.extent)

    def move(access: Access) -> Access:
        share = stage.shares.get(access.buffer)
        if access.buffer not in local or not share or access.buffer.size == share * extent:
            return access
        whole = share * extent
        strides = [stride if stride % whole else stride // extent for stride in access.strides]
        strides[member.split or 0] = access.buffer.size // extent
        offset = access.offset // whole * share + access.offset % whole
        return Access(access.buffer, offset, tuple(strides))

    return member._replace(step=member.step.redirected(move)) if local else member


def _inherit(
    blocks: dict[Buffer, Block], heirs: dict[Buffer, Buffer], old: Buffer, new: Buffer
) -> None:
    first = heirs[new] = heirs.get(old, old)
    blocks[first] = blocks[first]._replace(last=blocks.pop(new).last)


def _successions(
    number: int, stage: Stage, uses: dict[Buffer, list[_Use]], local: Collection[Buffer]
) -> Iterator[tuple[Buffer, Buffer]]:
    """Pairs (old, new) of which the second can have the first's memory, though they meet in a
    stage. Each slice must be done with its part of the old before it writes that of the new."""
    dead: list[Buffer] = []
    for index, member in enumerate(stage.members):
        now, step = _Use(number, index), member.step
        buffers = [b for b in dict.fromkeys(a.buffer for a in step.operands) if b.region == "work"]
        dying = [buffer for buffer in buffers if uses[buffer][-1] == now]
        for new in (buffer for buffer in buffers if uses[buffer][0] == now):
            at_once = [old for old in dying if old is not new and _can_overwrite(step, old, new)]
            for old in (*at_once, *dead):
                apart = stage.shares.get(old) == stage.shares.get(new) is not None
                alike = old.size == new.size and (old in local) == (new in local)
                if alike and (apart or member.split is None):
                    (dying if old in dying else dead).remove(old)
                    yield old, new
                    break
        dead += [buffer for buffer in dying if buffer not in local]


def _can_overwrite(step: Step, old: Buffer, new: Buffer) -> bool:
    """A map reads each element of `old` for the last time as it writes the same one of `new`."""
    if step.kernel != "map" or old.size != new.size:
        return False
    slots = [slot for slot, access in enumerate(step.operands) if access.buffer in (old, new)]
    if len(slots) != 2 or slots[1] < len(step.writes) or elements(step.shape) != new.size:
        return False
    written, read = (step.operands[slot] for slot in slots)
    operations = map_code(step).operations
    writer = next(i for i, operation in enumerate(operations) if operation.result == slots[0])
    later = [slot for operation in operations[writer + 1 :] for slot in operation.arguments]
    return read._replace(buffer=new) == written and slots[1] not in later


def _local_memory(stage: Stage, offsets: dict[Buffer, int], size: int, threads: int) -> LocalMemory:
    """A slice is short enough to stay in the cache, unless its fixed costs would then show."""
    extent = most(stage.extent)
    touched = size + sum(share or 0 for b, share in stage.shares.items() if b not in offsets)
    worthwhile = math.ceil(extent * stage.cycles_per_slice / (_OVERHEAD * stage.cycles))
    length = max(_CACHE // max(touched, 1), worthwhile)
    length = extent if len(stage.members) == 1 else min(length, extent)
    capacity = min(length * threads, extent + extent % min(_FEW, threads))
    return LocalMemory(offsets, size, length, capacity)
