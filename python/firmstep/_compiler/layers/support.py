"""Refuses a use of an operator that the compiler lacks."""

from ..._base.errors import InvalidArgument


def require(condition: object, what: str) -> None:
    if not condition:
        raise InvalidArgument(f"firmstep does not support {what}")
