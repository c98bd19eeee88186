"""How an operator is declared.

Its function takes the inputs by position and the attributes by name. Where a later opset turned an
attribute into an input, one parameter therefore serves both. An attribute that it lacks is refused.
"""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ...._base.errors import InvalidArgument
from ...layers.support import require

Translation = TypeVar("Translation", bound=Callable[..., Any])


class Call(NamedTuple):
    """What else an operator may need to know. It gets this if it has a parameter named `call`."""

    opset: int
    dtypes: Sequence[np.dtype[Any]]
    """Of the inputs. A node holds any of them as float32."""
    outputs: int
    declared_rows: int | None
    """The size of the batch, if the file fixes it."""
    rows: int


DtypeRule = Callable[[Call, Mapping[str, Any]], np.dtype[Any]]


def like_input(position: int) -> DtypeRule:
    return lambda call, attributes: call.dtypes[position]


def always(dtype: str) -> DtypeRule:
    return lambda call, attributes: np.dtype(dtype)


@dataclass(frozen=True)
class Operator:
    translate: Callable[..., Any]
    tensors: int
    """How many inputs come as nodes. The rest must be constants, and come as numbers or lists."""
    dtype: DtypeRule

    @cached_property
    def _parameters(self) -> Mapping[str, Any]:
        return inspect.signature(self.translate).parameters

    def apply(self, call: Call, inputs: Sequence[Any], attributes: Mapping[str, Any]) -> list[Any]:
        for name in attributes:
            require(name in self._parameters, f"the attribute {name}")
        extra = {"call": call} if "call" in self._parameters else {}
        result = self.translate(*inputs, **attributes, **extra)
        return list(result) if isinstance(result, list | tuple) else [result]


OPERATORS: dict[str, Operator] = {}


def operator(
    name: str, tensors: int = sys.maxsize, dtype: DtypeRule | None = None
) -> Callable[[Translation], Translation]:
    def register(translate: Translation) -> Translation:
        OPERATORS[name] = Operator(translate, tensors, dtype or like_input(0))
        return translate

    return register


def axis_of(rank: int, axis: int) -> int:
    if not -rank <= axis < rank:
        raise InvalidArgument(f"a tensor of rank {rank} has no axis {axis}")
    return axis % rank
