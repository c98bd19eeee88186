"""Training inside a fixed memory budget, from microcontroller to desktop CPU."""

import importlib
from typing import TYPE_CHECKING, Any

from . import lowlevel
from ._base.arena import file_arena
from ._base.cpu import backends
from ._base.errors import (
    AccessFailed,
    Error,
    InvalidArgument,
    InvalidExternalData,
    InvalidState,
    MemoryAllocationFailed,
    NonFiniteGradient,
    NotFound,
    Status,
)
from ._base.runtime import runtime_path
from ._formats.checkpoint.model import Checkpoint, GroupRecord
from ._formats.checkpoint.reading import load_checkpoint
from ._formats.checkpoint.records import save_checkpoint
from ._optimizer.algorithms import SGD, Adam, AdamW
from ._optimizer.group import Group
from ._optimizer.optimizer import Memory, Optimizer, StepInfo
from ._optimizer.plan import Plan, plan
from ._schedules import ConstantSchedule, CosineSchedule, LinearSchedule, Schedule
from ._session.footprint import Footprint
from ._session.position import Epoch
from ._session.session import Session

if TYPE_CHECKING:
    from ._compiler.compile import compile
    from ._engine.plan import ProgramPlan
    from ._engine.program import Program, load_program

__version__ = "0.1.0"

__all__ = [
    "SGD",
    "AccessFailed",
    "Adam",
    "AdamW",
    "Checkpoint",
    "ConstantSchedule",
    "CosineSchedule",
    "Epoch",
    "Error",
    "Footprint",
    "Group",
    "GroupRecord",
    "InvalidArgument",
    "InvalidExternalData",
    "InvalidState",
    "LinearSchedule",
    "Memory",
    "MemoryAllocationFailed",
    "NonFiniteGradient",
    "NotFound",
    "Optimizer",
    "Plan",
    "Program",
    "ProgramPlan",
    "Schedule",
    "Session",
    "Status",
    "StepInfo",
    "backends",
    "compile",
    "file_arena",
    "load_checkpoint",
    "load_program",
    "lowlevel",
    "plan",
    "runtime_path",
    "save_checkpoint",
]

_ENGINE = {
    "compile": "_compiler.compile",
    "ProgramPlan": "_engine.plan",
    "Program": "_engine.program",
    "load_program": "_engine.program",
}


def __getattr__(name: str) -> Any:
    """The engine is imported on first use, so that the optimizer alone starts quickly."""
    if name not in _ENGINE:
        raise AttributeError(f"module 'firmstep' has no attribute {name!r}")
    return getattr(importlib.import_module(f"firmstep.{_ENGINE[name]}"), name)
