"""Kernel calls on buffers: what a graph becomes, and what the later passes rearrange."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

import numpy as np

from .._base.tensors import Array
from .shapes import Ints, Rows, Shape, elements, full, memory_order, rows_first

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(eq=False)
class Buffer:
    """`region` is "work", "state", "constant", "input", "output" or "noise". It is "passing" for
    a value that only the step which computes it reads, and which therefore takes no memory."""

    size: int
    region: str = "work"
    dtype: str = "float32"
    number: int = 0  # of an input, or of a stream of noise
    values: Array | None = None  # of a constant, in the order of its memory
    layer: str = ""
    per_row: bool = False  # its size follows the batch


class Access(NamedTuple):
    """Where each point of a shape lies in a buffer, in elements."""

    buffer: Buffer
    offset: int
    strides: Ints

    def along(self, axes: Sequence[int | None]) -> "Access":
        """For other loops. None is an axis on which it stays put."""
        return self._replace(strides=tuple(0 if a is None else self.strides[a] for a in axes))


class Apply(NamedTuple):
    """An elementwise function whose result is not stored."""

    function: str
    arguments: tuple["Expression", ...]


Expression = Access | Apply


def parts(expression: Expression) -> Iterator[Expression]:
    """Arguments come before the functions that use them."""
    if isinstance(expression, Apply):
        for argument in expression.arguments:
            yield from parts(argument)
    yield expression


def accesses(expression: Expression) -> list[Access]:
    return [part for part in dict.fromkeys(parts(expression)) if isinstance(part, Access)]


def redirect(expression: Expression, change: Callable[[Access], Access]) -> Expression:
    if isinstance(expression, Access):
        return change(expression)
    return Apply(expression.function, tuple(redirect(a, change) for a in expression.arguments))


def covers(access: Access, shape: Shape) -> bool:
    """It moves along every axis, and so is no broadcast."""
    return all(stride or size == 1 for stride, size in zip(access.strides, shape, strict=True))


def natural_order(shape: Shape, expression: Expression) -> Ints:
    """The loops that walk an expression's largest operand as it lies in memory."""

    def merit(access: Access) -> tuple[int, bool]:
        moving = (size for size, stride in zip(shape, access.strides, strict=True) if stride)
        return elements(moving), access.buffer.region == "work"

    stored = (access for access in accesses(expression) if access.buffer.region != "noise")
    largest = max(stored, key=merit, default=None)
    if not largest:
        return rows_first(shape, range(len(shape)))
    # An axis along which it is broadcast goes just outside the axis before it.
    strides, before = [], 0
    for size, stride in zip(shape, largest.strides, strict=True):
        before = abs(stride) or before
        strides.append(0 if size == 1 or not before else 2 * before + (not stride))
    return memory_order(shape, tuple(strides))


@dataclass(frozen=True, eq=False)
class Step:
    """One call of a kernel: loops over `shape`, the slowest first.

    A "map" writes each input expression to its output, in that output's mode: "store", "sum" or
    "max". The inputs of other kernels are plain accesses. docs/program-format.md describes each.
    """

    kernel: str
    shape: Shape
    outputs: tuple[Access, ...]
    inputs: tuple[Expression, ...]
    modes: tuple[str, ...] = ()
    layer: str = ""
    repeats: bool = False  # it recomputes what an earlier step did
    prepares: bool = False  # it is light, and runs whole before all stages

    @cached_property
    def reads(self) -> list[Access]:
        """What it takes from memory. A map passes its own earlier results on directly."""
        found = (
            access
            for index, value in enumerate(self.inputs)
            for access in accesses(value)
            if self.kernel != "map" or access not in self.outputs[:index]
        )
        return list(dict.fromkeys(found))

    @cached_property
    def writes(self) -> list[Access]:
        return [output for output in self.outputs if output.buffer.region != "passing"]

    @cached_property
    def operands(self) -> list[Access]:
        return [*self.writes, *self.reads]

    @cached_property
    def memo(self) -> dict[object, Any]:
        return {}

    def operand(self, index: int) -> Access:
        """Of a kernel other than a map, counting the outputs first."""
        access = (*self.outputs, *self.inputs)[index]
        assert isinstance(access, Access)
        return access

    @property
    def first_loop(self) -> int:
        """A lookup does not run its first loop, which is the axis that its indices point at."""
        return 1 if self.kernel in ("take", "scatter") else 0

    def redirected(self, change: Callable[[Access], Access]) -> "Step":
        inputs = tuple(redirect(value, change) for value in self.inputs)
        return replace(self, outputs=tuple(map(change, self.outputs)), inputs=inputs)

    def with_buffers(self, *replacements: Mapping[Buffer, Buffer]) -> "Step":
        """The last mapping that has a buffer decides."""
        new = {a.buffer: m[a.buffer] for m in replacements for a in self.operands if a.buffer in m}
        if not new:
            return self
        return self.redirected(lambda a: Access(new.get(a.buffer, a.buffer), a.offset, a.strides))

    def looping(self, axes: Sequence[int | None]) -> "Step":
        """With its loops in this order. None adds a loop that runs once."""
        step = self.redirected(lambda access: access.along(axes))
        return replace(step, shape=tuple(1 if a is None else self.shape[a] for a in axes))

    def joins(self, axis: int) -> bool:
        """Every operand would let this loop and the next be one."""
        inner = self.shape[axis + 1]
        return isinstance(inner, int) and all(
            a.strides[axis] == a.strides[axis + 1] * inner for a in self.operands
        )

    def joined(self, axis: int) -> "Step":
        outer, inner = self.shape[axis], elements(self.shape[axis + 1 : axis + 2])
        size = Rows(outer.limit, outer.each * inner) if isinstance(outer, Rows) else outer * inner
        step = self.looping([a for a in range(len(self.shape)) if a != axis])
        return replace(step, shape=(*self.shape[:axis], size, *self.shape[axis + 2 :]))

    @property
    def sums_lanes(self) -> bool:
        """It sums along its last loop, whose length then decides the order of the additions."""
        return any(
            mode == "sum" and not output.strides[-1]
            for output, mode in zip(self.outputs, self.modes, strict=False)
        )


def once_per_step(function: Callable[Concatenate[Step, P], T]) -> Callable[Concatenate[Step, P], T]:
    """Remembers results for as long as the step lives, since planning asks the same many times."""

    def remembered(step: Step, /, *arguments: P.args, **_: P.kwargs) -> T:
        key = function, arguments
        if key not in step.memo:
            step.memo[key] = function(step, *arguments, **_)
        result: T = step.memo[key]
        return result

    return remembered


def describe_step(step: Step, names: dict[Buffer, str]) -> str:
    """One line. `names` remembers what each buffer has been called."""

    def text(value: Expression) -> str:
        if isinstance(value, Apply):
            return f"{value.function}({', '.join(map(text, value.arguments))})"
        name = names.setdefault(value.buffer, f"{value.buffer.region[0]}{len(names)}")
        return f"{name}{f'+{value.offset}' if value.offset else ''}{list(value.strides)}"

    outputs, inputs = map(text, step.outputs), map(text, step.inputs)
    if step.kernel == "map":
        what = "; ".join(
            f"{o} {m} {i}" for o, m, i in zip(outputs, step.modes, inputs, strict=True)
        )
    else:
        what = f"{', '.join(outputs)} = {', '.join(inputs)}"
    return f"{step.kernel}{list(step.shape)} {what}"


def map_step(
    shape: Shape, output: Access, value: Expression, mode: str = "store", order: Ints | None = None
) -> Step:
    order = memory_order(shape, output.strides) if order is None else order
    loops = [axis for axis in order if shape[axis] != 1]
    return Step("map", shape, (output,), (value,), (mode,)).looping(loops or [None])


def overlap(a: Access, a_shape: Shape, b: Access, b_shape: Shape) -> bool:
    """Whether they may touch one element. NumPy solves that from addresses alone."""
    if a.buffer is not b.buffer:
        return False
    first, second = np.asarray(_Phantom(a, a_shape)), np.asarray(_Phantom(b, b_shape))
    effort: Any = 1000  # NumPy's type hints know only "none" and "unlimited"
    return np.may_share_memory(first, second, max_work=effort)


class _Phantom:
    """An array of bytes that is never read, with one byte for each element of a buffer."""

    def __init__(self, access: Access, shape: Shape) -> None:
        self.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "data": (1 + access.offset, True),
            "shape": full(shape),
            "strides": access.strides,
        }
