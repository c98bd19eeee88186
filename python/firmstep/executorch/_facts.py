"""Facts about a .pte or a .ptd that ExecuTorch's Python runtime does not report.

The schemas are its program.fbs and flat_tensor.fbs. Its own parser would copy every weight, and
takes seconds to import. The runtime must have verified the file first.
"""

import mmap
from typing import NamedTuple

from .._formats.flatbuffer import Table, root
from .._formats.source import MappedSource, naming
from ._names import TRAIN

# Each field's slot in its table.
_PROGRAM_PLANS, _PROGRAM_SEGMENTS, _PROGRAM_MUTABLE_DATA = 1, 4, 6
_PLAN_NAME, _PLAN_VALUES, _PLAN_OUTPUTS, _PLAN_BUFFER_SIZES = 0, 2, 4, 8
_VALUE_CONTENT, _TENSOR_EXTRA_INFO, _INFO_LOCATION = 1, 9, 2
_MUTABLE_SEGMENT, _MUTABLE_OFFSETS, _SEGMENT_OFFSET = 0, 1, 0
_PTD_SEGMENTS, _PTD_ENTRIES, _ENTRY_NAME, _ENTRY_SEGMENT = 1, 2, 0, 1
# Where each file's header says that its segments begin.
_PTE_BASE, _PTD_BASE = 24, 32


class Facts(NamedTuple):
    planned_bytes: dict[str, int]  # by method
    external_weights: bool


@naming("the .pte")
def read_facts(pte: mmap.mmap) -> Facts:
    plans = {plan.text(_PLAN_NAME): plan for plan in _root(pte).tables(_PROGRAM_PLANS)}
    last_weight = plans[TRAIN].numbers(_PLAN_OUTPUTS, "i")[-1]
    value = plans[TRAIN].table_at(_PLAN_VALUES, last_weight)
    info = value.table(_VALUE_CONTENT, _TENSOR_EXTRA_INFO)
    return Facts(
        {name: sum(plan.numbers(_PLAN_BUFFER_SIZES, "q")[1:]) for name, plan in plans.items()},
        bool(info and info.scalar(_INFO_LOCATION, "b")),
    )


@naming("the .pte")
def places_in_pte(pte: mmap.mmap) -> list[int]:
    """Where the initial value of each mutable tensor begins."""
    program = _root(pte)
    data = next(program.tables(_PROGRAM_MUTABLE_DATA), None)
    if data is None:
        return []
    segment = program.table_at(_PROGRAM_SEGMENTS, data.scalar(_MUTABLE_SEGMENT, "I"))
    start = _start_of(segment, _PTE_BASE)
    return [start + offset for offset in data.numbers(_MUTABLE_OFFSETS, "Q")[1:]]


@naming("the .ptd")
def places_in_ptd(ptd: mmap.mmap) -> dict[str, int]:
    """Where each tensor begins; or nothing, if any two share their bytes."""
    top, places = _root(ptd), {}
    for entry in top.tables(_PTD_ENTRIES):
        segment = top.table_at(_PTD_SEGMENTS, entry.scalar(_ENTRY_SEGMENT, "I"))
        places[entry.text(_ENTRY_NAME)] = _start_of(segment, _PTD_BASE)
    return places if len(set(places.values())) == len(places) else {}


def _root(file: mmap.mmap) -> Table:
    return root(MappedSource(file), more_follows=True)


def _start_of(segment: Table, base_at: int) -> int:
    base = int.from_bytes(segment.source.peek(base_at, 8), "little")
    return base + int(segment.scalar(_SEGMENT_OFFSET, "Q"))
