"""Facts about a .pte that ExecuTorch's Python runtime does not report, read from the file.

The schema is its program.fbs. Its own parser would copy every weight, and takes seconds to import.
"""

import mmap
from typing import Any, NamedTuple

import numpy as np
from flatbuffers.table import Table

from ._names import TRAIN

# Where each field lies in its table's vtable.
_PROGRAM_PLANS = 6
_PLAN_NAME, _PLAN_VALUES, _PLAN_OUTPUTS, _PLAN_BUFFER_SIZES = 4, 8, 12, 20
_VALUE_CONTENT, _TENSOR_EXTRA_INFO, _INFO_LOCATION = 6, 22, 8


class Facts(NamedTuple):
    planned_bytes: dict[str, int]  # by method
    external_weights: bool


def _numbers(table: Any, field: int, dtype: str) -> list[int]:
    at = table.Offset(field)
    numbers = np.frombuffer(table.Bytes, dtype, table.VectorLen(at), table.Vector(at))
    return list(map(int, numbers))


def _child(table: Any, field: int, index: int | None = None) -> Any:
    at = table.Offset(field)
    position = table.Pos + at if index is None else table.Vector(at) + 4 * index
    return Table(table.Bytes, table.Indirect(position)) if at else None


def read_facts(pte: mmap.mmap) -> Facts:
    """Of a training program that the runtime has already verified."""
    root = Table(pte, int.from_bytes(pte[:4], "little"))
    count = root.VectorLen(root.Offset(_PROGRAM_PLANS))
    tables = (_child(root, _PROGRAM_PLANS, index) for index in range(count))
    plans = {plan.String(plan.Pos + plan.Offset(_PLAN_NAME)).decode(): plan for plan in tables}
    last_weight = _numbers(plans[TRAIN], _PLAN_OUTPUTS, "<i4")[-1]
    tensor = _child(_child(plans[TRAIN], _PLAN_VALUES, last_weight), _VALUE_CONTENT)
    info = _child(tensor, _TENSOR_EXTRA_INFO)
    location = info and info.Offset(_INFO_LOCATION)
    return Facts(
        {name: sum(_numbers(plan, _PLAN_BUFFER_SIZES, "<i8")[1:]) for name, plan in plans.items()},
        bool(location and pte[info.Pos + location]),
    )
