"""Views, sums and assembly: the operations that move data, and are each other's gradients."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..._base.tensors import Array
from ..graph import Lowering, Node, Op, constant
from ..shapes import Ints, Rows, Shape, Size, elements, full, memory_order, most, with_ones
from ..steps import Access, Apply, Expression, accesses, map_step, natural_order, redirect
from .elementwise import equal

Axis = tuple[int, int] | None


@dataclass(frozen=True)
class View(Op):
    """Slices, transposes, broadcasts and sliding windows, none of which copies.

    Each axis of the result walks (an axis of the input, in steps of so many), or is None and stays
    put. `starts` is the input's index of the first element.
    """

    axes: tuple[Axis, ...]
    starts: Ints

    def follow(self, access: Access, source: Shape, shape: Shape) -> Access:
        offset = sum(start * s for start, s in zip(self.starts, access.strides, strict=True))
        strides = tuple(access.strides[axis[0]] * axis[1] if axis else 0 for axis in self.axes)
        return Access(access.buffer, access.offset + offset, strides)

    def after(self, first: "View") -> "View":
        """One view in place of `first` and then this."""
        starts = list(first.starts)
        for start, axis in zip(self.starts, first.axes, strict=True):
            if axis:
                starts[axis[0]] += start * axis[1]
        axes = [
            (inner[0], inner[1] * axis[1]) if axis and (inner := first.axes[axis[0]]) else None
            for axis in self.axes
        ]
        return View(tuple(axes), tuple(starts))

    def inverse(self, source: Shape, shape: Shape) -> "View | None":
        """The way back, if this only reorders axes."""
        axes: list[Axis] = [None] * len(source)
        for index, (axis, size) in enumerate(zip(self.axes, shape, strict=True)):
            if axis and axis[1] == 1 and source[axis[0]] == size:
                axes[axis[0]] = index, 1
            elif size != 1:
                return None
        whole = all(axis or size == 1 for axis, size in zip(axes, source, strict=True))
        return View(tuple(axes), (0,) * len(shape)) if whole else None

    def of_array(self, array: Array, shape: Shape) -> Array:
        first = np.atleast_1d(array)[tuple(slice(start, None) for start in self.starts)]
        strides = [array.strides[axis[0]] * axis[1] if axis else 0 for axis in self.axes]
        return np.lib.stride_tricks.as_strided(first, full(shape), strides)

    def gradient(self, node: Node, index: int, g: Node) -> Node:
        source = node.inputs[0].shape
        g = sum_over(g, [a for a, axis in enumerate(self.axes) if not axis])
        if back := self.inverse(source, g.shape):
            return Node(back, (g,), source)
        # Windows that overlap give their gradients back one position at a time.
        looped = self._overlapping_axes(g.shape)
        pieces = []
        for position in itertools.product(*(range(most(g.shape[a])) for a in looped)):
            piece = g
            for axis, start in zip(looped, position, strict=True):
                piece = narrow(piece, axis, start, 1)
            starts = dict(zip(looped, position, strict=True))
            within = _slice(piece.shape, [starts.get(a, 0) for a in range(g.rank)])
            pieces.append((within.after(self), piece))
        return assemble(source, pieces)

    def _overlapping_axes(self, shape: Shape) -> list[int]:
        """The axes without which no element is seen twice."""
        looped = []
        walks = [(axis[0], abs(axis[1]), a) for a, axis in enumerate(self.axes) if axis]
        for _, group in itertools.groupby(sorted(walks), lambda walk: walk[0]):
            steps = [(step, a) for _, step, a in group]
            if any(s * most(shape[a]) > t for (s, a), (t, _) in itertools.pairwise(steps)):
                looped += sorted((a for _, a in steps), key=lambda a: most(shape[a]))[:-1]
        return looped

    def evaluate(self, node: Node, *inputs: Array) -> Array:
        return self.of_array(inputs[0], node.shape)

    def lower(self, node: Node, to: Lowering, *inputs: Expression) -> Expression:
        return redirect(inputs[0], lambda a: self.follow(a, node.inputs[0].shape, node.shape))


@dataclass(frozen=True)
class Reshape(Op):
    """The same elements in row-major order. It copies only where strides cannot express that."""

    def follow(self, access: Access, source: Shape, shape: Shape) -> Access | None:
        old = [(most(n), s) for n, s in zip(source, access.strides, strict=True) if n != 1]
        strides = []
        left, stride = 1, 0  # what remains of the run of old axes that is being cut up
        for size in reversed(full(shape)):
            while left % size:
                count, step = old.pop()
                if left > 1 and step != stride * left:
                    return None
                left, stride = left * count, stride if left > 1 else step
            strides.append(stride if size > 1 else 0)
            left, stride = left // size, stride * size
        return access._replace(strides=tuple(reversed(strides)))

    def inverse(self, source: Shape, shape: Shape) -> "Reshape":
        return self

    def gradient(self, node: Node, index: int, g: Node) -> Node:
        return reshape(g, node.inputs[0].shape)

    def evaluate(self, node: Node, *inputs: Array) -> Array:
        return inputs[0].reshape(full(node.shape))

    def lower(self, node: Node, to: Lowering, *inputs: Expression) -> Expression:
        (source,), (value,) = node.inputs, inputs
        if not all(self.follow(a, source.shape, node.shape) for a in accesses(value)):
            value = to.stored(source, _order_to_reshape(source.shape, node.shape, value))
        return redirect(value, lambda a: self.follow(a, source.shape, node.shape) or a)


def _order_to_reshape(source: Shape, shape: Shape, value: Expression) -> Ints:
    """The axes that a reshape joins must lie in row-major order. The rest keep their own."""
    edges = {elements(shape[:axis]) for axis in range(len(shape))}
    joined: list[list[int]] = [[]]
    for axis in (axis for axis, size in enumerate(source) if size != 1):
        if joined[-1] and elements(source[:axis]) in edges:
            joined.append([])
        joined[-1].append(axis)
    own = natural_order(source, value)
    joined.sort(key=lambda axes: min(map(own.index, axes), default=0))
    return (*(a for a, size in enumerate(source) if size == 1), *itertools.chain(*joined))


@dataclass(frozen=True)
class Assemble(Op):
    """`fill`, with each input added where its view looks. Padding and joining are cases of this."""

    views: tuple[View, ...]
    shapes: tuple[Ints, ...]
    fill: float

    @cached_property
    def _counts(self) -> Array:
        """How many pieces land on each element, along the axes that any of them cuts."""
        *pieces, shape = self.shapes
        cut = {
            a
            for view, piece in zip(self.views, pieces, strict=True)
            for a, size in enumerate(shape)
            if size > 1 and ((a, 1), size) not in zip(view.axes, piece, strict=True)
        }
        counts = np.zeros([size if a in cut else 1 for a, size in enumerate(shape)], np.int32)
        for view, piece in zip(self.views, pieces, strict=True):
            sizes = [n if x and x[0] in cut else 1 for x, n in zip(view.axes, piece, strict=True)]
            view.of_array(counts, tuple(sizes))[...] += 1
        return counts

    @cached_property
    def disjoint(self) -> bool:
        return bool(self._counts.max() <= 1)

    @cached_property
    def has_gaps(self) -> bool:
        return not (self.disjoint and self._counts.min() == 1)

    @cached_property
    def pieces_by_view(self) -> dict[View, int]:
        return {view: index for index, view in enumerate(self.views)}

    def order_for(self, node: Node, index: int, strides: Ints) -> Ints:
        """A layout for the whole that suits a piece with these strides."""
        outer = [0] * node.rank
        for axis, stride in zip(self.views[index].axes, strides, strict=True):
            if axis:
                outer[axis[0]] = stride
        return memory_order(node.shape, tuple(outer))

    def gradient(self, node: Node, index: int, g: Node) -> Node:
        return Node(self.views[index], (g,), node.inputs[index].shape)

    def evaluate(self, node: Node, *inputs: Array) -> Array:
        result = np.full(full(node.shape), self.fill, np.result_type(*inputs))
        for view, piece in zip(self.views, inputs, strict=True):
            place = view.of_array(result, piece.shape)
            place[...] = piece if self.disjoint else place + piece
        return result

    def lower(self, node: Node, to: Lowering, *inputs: Expression) -> Expression:
        index = max(range(len(inputs)), key=lambda i: elements(node.inputs[i].shape))
        order = natural_order(node.inputs[index].shape, inputs[index])
        ranks = tuple(len(order) - order.index(axis) for axis in range(len(order)))
        whole = to.place(node, self.order_for(node, index, ranks))
        for view, piece, value in zip(self.views, node.inputs, inputs, strict=True):
            place = view.follow(whole, node.shape, piece.shape)
            if not self.disjoint:
                to.add(map_step(piece.shape, place, Apply("add", (place, value))))
            elif value != place and not to.has_copy(piece, place):
                to.add(map_step(piece.shape, place, value))
        return whole


_SHORT_SUM, _LONG_SUM = 8, 4096


def outer_axis(shape: Shape, axes: Ints) -> tuple[Ints, Ints]:
    """Parts the axes of a reduction into the one to do last, such as the batch, and the rest."""
    first = min(axes, key=lambda axis: (not isinstance(shape[axis], Rows), axis))
    rest = tuple(axis for axis in axes if axis != first)
    return ((first,), rest) if elements(shape[a] for a in rest) >= _SHORT_SUM else (axes, ())


@dataclass(frozen=True)
class Reduce(Op):
    """The "sum" or the "max" over some axes, which stay, with size 1."""

    mode: str
    axes: Ints
    in_one_go: bool = False

    def gradient(self, node: Node, index: int, g: Node) -> Node:
        (x,) = node.inputs
        if self.mode == "sum":
            return broadcast(g, x.shape)
        winners = equal(x, node)
        return winners * (g / sum_over(winners, self.axes))

    def expand(self, node: Node) -> Node:
        """Each row is reduced by itself first, so that threads can share out the rows."""
        (x,) = node.inputs
        last, rest = outer_axis(x.shape, self.axes)
        if self.in_one_go or not rest:
            return node
        short = elements(x.shape[axis] for axis in rest) <= _LONG_SUM
        rows = Node(Reduce(self.mode, rest, short), (x,), with_ones(x.shape, rest))
        return Node(Reduce(self.mode, last), (rows,), node.shape)

    def evaluate(self, node: Node, *inputs: Array) -> Array:
        return np.asarray(getattr(inputs[0], self.mode)(self.axes, keepdims=True))

    def lower(self, node: Node, to: Lowering, *inputs: Expression) -> Expression:
        shape = node.inputs[0].shape
        order = natural_order(shape, inputs[0])
        result = to.place(node, order)
        step = map_step(shape, result, inputs[0], self.mode, order)
        if step.sums_lanes and isinstance(step.shape[-1], Rows):  # rows are added one by one
            step = step.looping([*range(len(step.shape)), None])
        while step.sums_lanes and len(step.shape) > 1 and step.shape[-1] != 1:
            outer = len(step.shape) - 2
            if isinstance(step.shape[outer], Rows) or not step.joins(outer):
                break
            step = step.joined(outer)
        to.add(step)
        return result


# ---- Building blocks. Axes may count from the end. ----


def view(x: Node, shape: Shape, axes: Sequence[Axis], starts: Sequence[int] = ()) -> Node:
    moving = tuple(None if size == 1 else a for a, size in zip(axes, shape, strict=True))
    return Node(View(moving, tuple(starts) or (0,) * x.rank), (x,), shape)


def _slice(shape: Shape, starts: Sequence[int], steps: Sequence[int] = ()) -> View:
    axes = [None if n == 1 else (a, steps[a] if steps else 1) for a, n in enumerate(shape)]
    return View(tuple(axes), tuple(starts))


def narrow(x: Node, axis: int, start: int, size: int, step: int = 1) -> Node:
    """`size` elements from `start` on. A negative step runs backwards."""
    axis %= x.rank
    shape = tuple(size if a == axis else n for a, n in enumerate(x.shape))
    starts = [start if a == axis else 0 for a in range(x.rank)]
    steps = [step if a == axis else 1 for a in range(x.rank)]
    return Node(_slice(shape, starts, steps), (x,), shape)


def permute(x: Node, order: Sequence[int | None]) -> Node:
    """None makes a new axis of size 1. An axis that is left out is read at index 0."""
    shape = tuple(1 if a is None else x.shape[a] for a in order)
    return view(x, shape, [None if a is None else (a % x.rank, 1) for a in order])


def select(x: Node, axis: int, index: int) -> Node:
    return permute(narrow(x, axis, index, 1), [a for a in range(x.rank) if a != axis % x.rank])


def broadcast(x: Node, shape: Shape) -> Node:
    sources = range(x.rank - len(shape), x.rank)
    return view(x, shape, [(a, 1) if a >= 0 and x.shape[a] != 1 else None for a in sources])


def filled(shape: Shape, value: float) -> Node:
    return broadcast(constant(value), shape)


def windows(x: Node, sizes: Ints, strides: Ints, dilations: Ints) -> Node:
    """Slides over the last axes: (..., *lengths) becomes (..., *positions, *sizes)."""
    lead = x.rank - len(sizes)
    spans = [d * (size - 1) + 1 for size, d in zip(sizes, dilations, strict=True)]
    lengths = full(x.shape[lead:])
    positions = [(n - span) // s + 1 for n, span, s in zip(lengths, spans, strides, strict=True)]
    axes = [*enumerate((1,) * lead + strides), *enumerate(dilations, lead)]
    return view(x, (*x.shape[:lead], *positions, *sizes), axes)


def reshape(x: Node, shape: Sequence[Size]) -> Node:
    if elements(shape) != elements(x.shape):
        raise ValueError(f"{x.shape} cannot be reshaped to {shape}")
    old = [axis for axis, size in enumerate(x.shape) if size != 1]
    if [x.shape[axis] for axis in old] != [size for size in shape if size != 1]:
        return Node(Reshape(), (x,), tuple(shape))
    return permute(x, [None if size == 1 else old.pop(0) for size in shape])


def assemble(shape: Shape, pieces: Sequence[tuple[View, Node]], fill: float = 0) -> Node:
    """`fill` must be 0 if the pieces overlap."""
    views, inputs = zip(*pieces, strict=True)
    return Node(
        Assemble(views, (*(full(p.shape) for p in inputs), full(shape)), fill), inputs, shape
    )


def placed(piece: Node, starts: Sequence[int], steps: Sequence[int] = ()) -> tuple[View, Node]:
    """A piece for `assemble`, of the same rank as the whole."""
    return _slice(piece.shape, starts, steps), piece


def concatenate(pieces: Sequence[Node], axis: int) -> Node:
    first, axis = pieces[0], axis % pieces[0].rank
    edges = [0, *itertools.accumulate(most(piece.shape[axis]) for piece in pieces)]
    shape = tuple(edges[-1] if a == axis else n for a, n in enumerate(first.shape))
    starts = [[edge if a == axis else 0 for a in range(first.rank)] for edge in edges]
    return assemble(shape, list(map(placed, pieces, starts)))


def stack(pieces: Sequence[Node], axis: int) -> Node:
    first, axis = pieces[0], axis % (pieces[0].rank + 1)
    shape = (*first.shape[:axis], len(pieces), *first.shape[axis:])
    axes = tuple(None if n == 1 else (a + (a >= axis), 1) for a, n in enumerate(first.shape))
    starts = [tuple(i if a == axis else 0 for a in range(len(shape))) for i in range(len(pieces))]
    return assemble(shape, [(View(axes, s), p) for s, p in zip(starts, pieces, strict=True)])


def pad(x: Node, margins: Sequence[tuple[int, int]], fill: float = 0) -> Node:
    """(before, after) for each of the last axes. A negative margin cuts."""
    shape, starts = list(x.shape), [0] * x.rank
    for axis, (before, after) in enumerate(margins, x.rank - len(margins)):
        if before or after:
            shape[axis], starts[axis] = most(shape[axis]) + before + after, max(before, 0)
        if before < 0 or after < 0:
            kept = most(x.shape[axis]) + min(before, 0) + min(after, 0)
            x = narrow(x, axis, max(-before, 0), kept)
    if min(full(x.shape), default=1) <= 0:
        return filled(tuple(shape), fill)
    return x if x.shape == tuple(shape) else assemble(tuple(shape), [placed(x, starts)], fill)


def long_axes(x: Node, axes: Sequence[int]) -> Ints:
    """Of these axes, those that a reduction has any work on."""
    return tuple(sorted({axis % x.rank for axis in axes if x.shape[axis] != 1}))


def _reduce(mode: str, x: Node, axes: Sequence[int]) -> Node:
    axes = long_axes(x, axes)
    return Node(Reduce(mode, axes), (x,), with_ones(x.shape, axes)) if axes else x


def sum_over(x: Node, axes: Sequence[int]) -> Node:
    """The axes stay, with size 1, as in every reduction."""
    return _reduce("sum", x, axes)


def max_over(x: Node, axes: Sequence[int]) -> Node:
    """Ties share the gradient."""
    return _reduce("max", x, axes)


def count(x: Node, axes: Sequence[int]) -> Node:
    """How many elements a reduction over these axes takes in, as a scalar."""
    sizes = [x.shape[axis] for axis in long_axes(x, axes)]
    result = constant(math.prod(n.each if isinstance(n, Rows) else n for n in sizes))
    for size in sizes:
        if isinstance(size, Rows):
            result = result * reshape(sum_over(filled((Rows(size.limit),), 1), [0]), ())
    return result


def sum_to(x: Node, shape: Shape) -> Node:
    """Undoes a broadcast, for a gradient."""
    if x.shape == shape:
        return x
    padded = (1,) * (x.rank - len(shape)) + shape
    return reshape(sum_over(x, [a for a in range(x.rank) if padded[a] == 1]), shape)
