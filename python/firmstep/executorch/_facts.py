"""Facts about a .pte or a .ptd that ExecuTorch's Python runtime does not report.

The schemas are its program.fbs and flat_tensor.fbs. Its own parser would copy every weight, and
takes seconds to import. The runtime must have verified the file first.
"""

import mmap
from typing import Any, NamedTuple

import numpy as np
from flatbuffers.table import Table

from ._names import TRAIN

# Where each field lies in its table's vtable.
_PROGRAM_PLANS, _PROGRAM_SEGMENTS, _PROGRAM_MUTABLE_DATA = 6, 12, 16
_PLAN_NAME, _PLAN_VALUES, _PLAN_OUTPUTS, _PLAN_BUFFER_SIZES = 4, 8, 12, 20
_VALUE_CONTENT, _TENSOR_EXTRA_INFO, _INFO_LOCATION = 6, 22, 8
_MUTABLE_SEGMENT, _MUTABLE_OFFSETS, _SEGMENT_OFFSET = 4, 6, 4
_PTD_SEGMENTS, _PTD_ENTRIES, _ENTRY_NAME, _ENTRY_SEGMENT = 6, 8, 4, 6
# Where each file's header says that its segments begin.
_PTE_BASE, _PTD_BASE = 24, 32


class Facts(NamedTuple):
    planned_bytes: dict[str, int]  # by method
    external_weights: bool


def read_facts(pte: mmap.mmap) -> Facts:
    plans = {_text(plan, _PLAN_NAME): plan for plan in _children(_root(pte), _PROGRAM_PLANS)}
    last_weight = _numbers(plans[TRAIN], _PLAN_OUTPUTS, "<i4")[-1]
    tensor = _child(_child(plans[TRAIN], _PLAN_VALUES, last_weight), _VALUE_CONTENT)
    info = _child(tensor, _TENSOR_EXTRA_INFO)
    return Facts(
        {name: sum(_numbers(plan, _PLAN_BUFFER_SIZES, "<i8")[1:]) for name, plan in plans.items()},
        bool(info and _number(info, _INFO_LOCATION, 1)),
    )


def places_in_pte(pte: mmap.mmap) -> list[int]:
    """Where the initial value of each mutable tensor begins."""
    root = _root(pte)
    if not root.Offset(_PROGRAM_MUTABLE_DATA):
        return []
    data = _child(root, _PROGRAM_MUTABLE_DATA, 0)
    start = _segment(root, _PTE_BASE, _PROGRAM_SEGMENTS, _number(data, _MUTABLE_SEGMENT, 4))
    return [start + offset for offset in _numbers(data, _MUTABLE_OFFSETS, "<u8")[1:]]


def places_in_ptd(ptd: mmap.mmap) -> dict[str, int]:
    """Where each tensor begins; or nothing, if any two share their bytes."""
    root = _root(ptd)
    places = {
        _text(entry, _ENTRY_NAME): _segment(
            root, _PTD_BASE, _PTD_SEGMENTS, _number(entry, _ENTRY_SEGMENT, 4)
        )
        for entry in _children(root, _PTD_ENTRIES)
    }
    return places if len(set(places.values())) == len(places) else {}


def _segment(root: Any, base: int, field: int, index: int) -> int:
    return _unsigned(root.Bytes, base, 8) + _number(_child(root, field, index), _SEGMENT_OFFSET, 8)


def _unsigned(file: mmap.mmap, at: int, width: int) -> int:
    return int.from_bytes(file[at : at + width], "little")


def _root(file: mmap.mmap) -> Any:
    return Table(file, _unsigned(file, 0, 4))


def _number(table: Any, field: int, width: int) -> int:
    at = table.Offset(field)
    return _unsigned(table.Bytes, table.Pos + at, width) if at else 0


def _numbers(table: Any, field: int, dtype: str) -> list[int]:
    at = table.Offset(field)
    numbers = np.frombuffer(table.Bytes, dtype, table.VectorLen(at), table.Vector(at))
    return list(map(int, numbers))


def _text(table: Any, field: int) -> str:
    return str(table.String(table.Pos + table.Offset(field)).decode())


def _child(table: Any, field: int, index: int | None = None) -> Any:
    at = table.Offset(field)
    position = table.Pos + at if index is None else table.Vector(at) + 4 * index
    return Table(table.Bytes, table.Indirect(position)) if at else None


def _children(table: Any, field: int) -> list[Any]:
    return [_child(table, field, index) for index in range(table.VectorLen(table.Offset(field)))]
