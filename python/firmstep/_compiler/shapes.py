"""Shapes in which an axis may shrink with the batch."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Rows:
    """The size of an axis that has `each` elements for every row of the batch.

    It takes no arithmetic, so that nobody can mistake it for a fixed number.
    """

    limit: int
    each: int = 1

    def __repr__(self) -> str:
        return "rows" if self.each == 1 else f"{self.each}*rows"


Size = int | Rows
Shape = tuple[Size, ...]
Ints = tuple[int, ...]


def most(size: Size) -> int:
    """The size in a full batch. Memory is always laid out for that."""
    return size if isinstance(size, int) else size.limit * size.each


def full(shape: Iterable[Size]) -> Ints:
    return tuple(map(most, shape))


def elements(shape: Iterable[Size]) -> int:
    return math.prod(map(most, shape))


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result: list[Size] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size not in (1, result[axis]):
                raise ValueError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast")
    return tuple(result)


def with_ones(shape: Shape, axes: Sequence[int]) -> Shape:
    """What a reduction over `axes` leaves."""
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def rows_first(shape: Shape, order: Iterable[int]) -> Ints:
    """The batch leads in every loop and every layout, so that a thread's rows lie together."""
    return tuple(sorted(order, key=lambda axis: not isinstance(shape[axis], Rows)))


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Ints:
    """In elements, with the axes in `order` from the slowest. An axis of size 1 has stride 0."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        if shape[axis] != 1:
            strides[axis] = step
            step *= most(shape[axis])
    return tuple(strides)


def memory_order(shape: Shape, strides: Ints) -> Ints:
    """The axes from the slowest to the fastest. Those that do not move count as slowest."""
    axes = range(len(shape))
    return rows_first(shape, sorted(axes, key=lambda axis: -abs(strides[axis]) or -math.inf))
