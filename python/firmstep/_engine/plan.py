"""Where every byte of a program's arena goes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from .._base.sizes import format_size
from .._optimizer.plan import Plan, plan, sum_bytes
from ..lowlevel import lib
from .image import Image


def optimizer_plan(weights: Mapping[str, Any], settings: Mapping[str, Any]) -> Plan:
    """`settings` are those of `firmstep.plan`, with the algorithm as "optimizer"."""
    others = {key: value for key, value in settings.items() if key != "optimizer"}
    return plan(weights, settings["optimizer"], **others)


def optimizer_plan_of(image: Image, settings: Mapping[str, Any]) -> Plan:
    """Behind a sum of gradients lies a copy of the buffers, to undo a step that is refused."""
    need = optimizer_plan({t.name: t.sizes for t in image.with_role("weight")}, settings)
    if not need.accumulation_bytes:
        return need
    sums = sum_bytes(floats_to_accumulate(image))
    nbytes = need.nbytes - need.accumulation_bytes + sums
    return replace(need, nbytes=nbytes, accumulation_bytes=sums)


def floats_to_accumulate(image: Image) -> int:
    state = image.with_role("weight", "buffer", "counter")
    return sum(math.prod(tensor.sizes) * tensor.dtype.itemsize for tensor in state) // 4


@dataclass(frozen=True)
class ProgramPlan:
    """The size of a program's arena, to the byte. `str(plan)` shows where the bytes go."""

    nbytes: int
    parts: dict[str, int]
    """Bytes by kind. They add up to `nbytes`."""
    program_bytes: int
    """The read-only program, with its frozen weights, which lies outside the arena."""
    _image: Image = field(repr=False, compare=False)
    _optimizer: Plan = field(repr=False, compare=False)

    def __str__(self) -> str:
        return "\n".join(_table({**self.parts, "total": self.nbytes}))


def _table(rows: Mapping[str, int]) -> list[str]:
    width = max(map(len, rows))
    return [f"  {name:{width}}  {n:>15,} B  {format_size(n):>10}" for name, n in rows.items()]


def plan_of(image: Image) -> ProgramPlan:
    optimizer = optimizer_plan_of(image, image.notes["settings"])
    engine = lib.fstep_engine_bytes(image.header)
    work = 4 * max(routine.work_size for routine in image.header.routines)
    parts = {
        "weights": 4 * optimizer.weights,
        "buffers": image.header.state.size - 4 * optimizer.weights,
        "gradients": 4 * optimizer.weights,
        "moments": optimizer.state_bytes,
        "sum of gradients": optimizer.accumulation_bytes,
        "activations and scratch": work - 4 * optimizer.weights,
    }
    total = engine + optimizer.nbytes
    parts["names, shapes and handles"] = total - sum(parts.values())
    parts = {name: nbytes for name, nbytes in parts.items() if nbytes}
    return ProgramPlan(total, parts, image.header.size, image, optimizer)
