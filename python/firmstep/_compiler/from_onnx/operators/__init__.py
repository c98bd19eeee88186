"""The table of operators. Each only translates, into the layers that torch's models also use."""

from . import classical, elementwise, movement, networks, recurrent, reductions, resize  # noqa: F401
from .table import OPERATORS, Call

__all__ = ["OPERATORS", "Call"]
