"""Works out how long each buffer lives, which can share memory, and how long the slices are."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from .operations import map_code
from .place import Block, padded, place
from .shapes import elements, most
from .stages import Member, Stage
from .steps import Buffer, Step

_CACHE = 64 << 10  # floats that a slice should touch at most, to stay in a core's own cache
_REUSE = 128  # rows of a product over which it pays to have packed a weight


class Slicing(NamedTuple):
    """A stage's local memory. Offsets and `size` are for one unit of its extent."""

    offsets: dict[Buffer, int]
    size: int
    slice: int
    capacity: int


@dataclass(frozen=True)
class LocalMemory:
    """Stands for all the local buffers of the stage with this number."""

    stage: int


@dataclass
class Layout:
    """A routine, ready to be written out. Sizes are in floats, and moments count stages."""

    stages: Sequence[Stage]
    slicings: list[Slicing] = field(default_factory=list)
    blocks: dict[Buffer | LocalMemory, Block] = field(default_factory=dict)
    #: A buffer that takes over the memory of another has no block of its own.
    heirs: dict[Buffer, Buffer] = field(default_factory=dict)
    offsets: dict[Buffer | LocalMemory, int] = field(default_factory=dict)
    size: int = 0

    def place(self) -> None:
        self.offsets, self.size = place(self.blocks)
        self.offsets.update({heir: self.offsets[first] for heir, first in self.heirs.items()})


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
    for buffer, (first, *_, last) in ((b, [u[0], *u]) for b, u in uses.items()):
        share = stages[first.stage].shares.get(buffer) if first.stage == last.stage else None
        if share and share * most(stages[first.stage].extent) == buffer.size:
            local[buffer] = Block(share, first.member, last.member)
        else:
            shared[buffer] = Block(buffer.size, first.stage, last.stage)

    layout = Layout(stages)
    for s, stage in enumerate(stages):
        own = {
            buffer: local[buffer]
            for buffer in stage.shares
            if buffer in local and uses[buffer][0].stage == s
        }
        heirs: dict[Buffer, Buffer] = {}
        for old, new in _successions(s, stage, uses, local):
            _inherit(*((own, heirs) if new in local else (shared, layout.heirs)), old, new)
        offsets, size = place(own)
        offsets.update({heir: offsets[first] for heir, first in heirs.items()})
        slicing = _slicing(stage, offsets, padded(size), threads)
        layout.slicings.append(slicing)
        if size:
            layout.blocks[LocalMemory(s)] = Block(slicing.size * slicing.capacity, s, s)
    layout.blocks.update(shared)
    return layout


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


def _slicing(stage: Stage, offsets: dict[Buffer, int], size: int, threads: int) -> Slicing:
    extent = most(stage.extent)
    touched = size + sum(share or 0 for b, share in stage.shares.items() if b not in offsets)
    length = max(
        _CACHE // max(touched, 1), 1, *(_units_for_reuse(m, extent) for m in stage.members)
    )
    length = extent if len(stage.members) == 1 else min(length, extent)
    return Slicing(offsets, size, length, min(length * threads, extent + extent % min(2, threads)))


def _units_for_reuse(member: Member, extent: int) -> int:
    """How many units of a stage a product wants at once, if they all meet the same weights."""
    step = member.step
    if step.kernel != "product" or member.split is None:
        return 1
    result, weights = step.outputs[0], step.inputs[1]
    if member.ordered:
        rows = [n for n, stride in zip(step.shape, result.strides, strict=True) if not stride]
    elif weights.strides[member.split]:  # type: ignore[union-attr]
        return 1
    else:
        rows = [n for n, stride in zip(step.shape, weights.strides, strict=True) if not stride]  # type: ignore[union-attr]
    return -(-_REUSE * extent // elements(rows))
