"""AdamW and SGD for training inside a fixed memory budget."""

from . import lowlevel
from ._algorithms import SGD, AdamW
from ._arena import file_arena
from ._checkpoint.model import Checkpoint, GroupRecord
from ._checkpoint.reading import load_checkpoint
from ._checkpoint.records import save_checkpoint
from ._errors import (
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
from ._group import Group
from ._optimizer import Memory, Optimizer, StepInfo
from ._plan import Plan, plan
from ._runtime import runtime_path
from ._schedules import ConstantSchedule, CosineSchedule, LinearSchedule, Schedule
from ._session.footprint import Footprint
from ._session.session import Session
from ._settings import backends

__version__ = "0.1.0"

__all__ = [
    "SGD",
    "AccessFailed",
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
