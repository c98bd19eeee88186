"""The table of operators. Each only translates, into the layers that torch's models also use."""

from . import elementwise, movement, networks, reductions  # noqa: F401  (they fill the table)
from .table import OPERATORS, Call

__all__ = ["OPERATORS", "Call"]
