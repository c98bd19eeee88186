"""Adam, AdamW and SGD for training inside a fixed memory budget."""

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
from ._session.session import Session

__version__ = "0.1.0"

__all__ = [
    "SGD",
    "AccessFailed",
    "Adam",
    "AdamW",
    "Checkpoint",
    "ConstantSchedule",
    "CosineSchedule",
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
    "Schedule",
    "Session",
    "Status",
    "StepInfo",
    "backends",
    "file_arena",
    "load_checkpoint",
    "lowlevel",
    "plan",
    "runtime_path",
    "save_checkpoint",
]
