"""One exception for each status of the C core."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, ClassVar

from ..lowlevel import ffi, lib
from .sizes import format_shortfall


class Status(IntEnum):
    """The core's status codes, whose values equal ExecuTorch's."""

    OK = lib.FSTEP_OK
    INVALID_STATE = lib.FSTEP_INVALID_STATE
    INVALID_ARGUMENT = lib.FSTEP_INVALID_ARGUMENT
    NOT_FOUND = lib.FSTEP_NOT_FOUND
    MEMORY_ALLOCATION_FAILED = lib.FSTEP_MEMORY_ALLOCATION_FAILED
    ACCESS_FAILED = lib.FSTEP_ACCESS_FAILED
    INVALID_EXTERNAL_DATA = lib.FSTEP_INVALID_EXTERNAL_DATA


class Error(Exception):
    """The base of firmstep's errors. The call that raised one has changed nothing."""

    code: ClassVar[Status]


class InvalidState(Error, RuntimeError):
    """The optimizer cannot take this call now."""

    code = Status.INVALID_STATE


class InvalidArgument(Error, ValueError):
    """A tensor or a setting is not acceptable."""

    code = Status.INVALID_ARGUMENT


class NonFiniteGradient(InvalidArgument):
    """A gradient holds NaN or infinity, or is so large that the update would overflow."""


class BadRow(InvalidArgument):
    """A label or an index in a batch is out of range. `fit` traces the row back to the data."""

    def __init__(self, message: str, row: int = 0) -> None:
        super().__init__(message)
        self.row = row


class NotFound(Error):
    """A file, or something that should be in one, does not exist."""

    code = Status.NOT_FOUND


class MemoryAllocationFailed(Error, MemoryError):
    """The call needs a budget of `required` bytes, and has `available`."""

    code = Status.MEMORY_ALLOCATION_FAILED

    def __init__(self, message: str, required: int = 0, available: int = 0) -> None:
        super().__init__(message)
        self.required = required
        self.available = available

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.required, self.available)


class AccessFailed(Error):
    """Reading or writing a file failed."""

    code = Status.ACCESS_FAILED


class InvalidExternalData(Error):
    """A file is damaged, or is not what it should be."""

    code = Status.INVALID_EXTERNAL_DATA


_BY_STATUS = {kind.code: kind for kind in Error.__subclasses__()}
BAD_NUMBERS = (lib.FSTEP_NONFINITE_GRADIENT, lib.FSTEP_GRADIENT_TOO_LARGE)

Describe = Callable[[str, int], str]
"""Turns the subject and reason of an error into the start of a sentence."""


def text(pointer: Any) -> str:
    return str(ffi.string(pointer).decode(errors="replace")) if pointer else ""


def exception_for(error: Any, describe: Describe | None = None) -> Error:
    """The exception for a filled-in fstep_error."""
    if error.reason == lib.FSTEP_ARENA_TOO_SMALL:
        needed, budget = format_shortfall(error.required, error.available)
        message = f"the optimizer would need {needed} but the budget is {budget}; raise the budget"
        return MemoryAllocationFailed(message, error.required, error.available)
    subject = text(error.subject)
    if describe and error.subject:
        subject = describe(subject, error.reason)
    kind = NonFiniteGradient if error.reason in BAD_NUMBERS else _BY_STATUS[error.reason >> 8]
    return kind(f"{subject} {text(lib.fstep_reason_text(error.reason))}".lstrip())


def call(function: Callable[..., int], *arguments: Any, describe: Describe | None = None) -> None:
    """Calls a C function whose last argument is an fstep_error, and raises if it fails."""
    error = ffi.new("fstep_error *")
    if function(*arguments, error):
        raise exception_for(error, describe)
