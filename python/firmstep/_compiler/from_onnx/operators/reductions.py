"""Reductions and softmax."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...graph import Node
from ...layers.activations import log_softmax
from ...layers.arithmetic import log_sum_exp, max_with_index, mean, min_over, norm, square
from ...layers.indexing import flip
from ...layers.scans import cumulative_sum, product_over
from ...layers.support import require
from ...primitives.elementwise import log
from ...primitives.movement import max_over, permute, sum_over
from ...primitives.statistics import softmax
from ...shapes import most
from .table import Call, always, axis_of, operator

Reduction = Callable[[Node, Sequence[int]], Node]

_REDUCTIONS: dict[str, Reduction] = {
    "ReduceL1": lambda x, axes: norm(x, axes, 1),
    "ReduceL2": lambda x, axes: norm(x, axes, 2),
    "ReduceLogSum": lambda x, axes: log(sum_over(x, axes)),
    "ReduceLogSumExp": log_sum_exp,
    "ReduceMax": max_over,
    "ReduceMean": mean,
    "ReduceMin": min_over,
    "ReduceProd": product_over,
    "ReduceSum": sum_over,
    "ReduceSumSquare": lambda x, axes: sum_over(square(x), axes),
}


def _without(x: Node, axes: Sequence[int]) -> Node:
    return permute(x, [axis for axis in range(x.rank) if axis not in axes])


def _reducing(reduction: Reduction) -> Callable[..., Node]:
    def translate(
        x: Node, axes: Any = None, *, call: Call, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Node:
        exact = call.dtypes[0].kind == "f" or reduction is not mean
        require(exact, "the mean of whole numbers")
        axes = [axis_of(x.rank, axis) for axis in np.ravel([] if axes is None else axes).tolist()]
        axes = axes if axes or noop_with_empty_axes else range(x.rank)
        return reduction(x, axes) if keepdims else _without(reduction(x, axes), axes)

    return translate


for _name, _reduction in _REDUCTIONS.items():
    operator(_name, tensors=1)(_reducing(_reduction))
operator("GlobalAveragePool")(lambda x: mean(x, range(2, x.rank)))
operator("GlobalMaxPool")(lambda x: max_over(x, range(2, x.rank)))


@operator("ArgMax", dtype=always("int64"))
def _argmax(x: Node, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Node:
    axis = axis_of(x.rank, axis)
    if select_last_index:
        places = most(x.shape[axis]) - 1 - max_with_index(flip(x, axis), axis)[1]
    else:
        places = max_with_index(x, axis)[1]
    return places if keepdims else _without(places, [axis])


@operator("ArgMin", dtype=always("int64"))
def _argmin(x: Node, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Node:
    return _argmax(-x, axis, keepdims, select_last_index)


@operator("CumSum", tensors=1)
def _cumulative_sum(x: Node, axis: Any, exclusive: int = 0, reverse: int = 0) -> Node:
    require(not exclusive, "an exclusive sum")
    axis = axis_of(x.rank, np.ravel(axis).item())
    return flip(cumulative_sum(flip(x, axis), axis), axis) if reverse else cumulative_sum(x, axis)


def _softmax_axes(x: Node, axis: int | None, opset: int) -> Sequence[int]:
    """Before opset 13, it took in all the axes from this one on."""
    if opset < 13:
        return range(axis_of(x.rank, 1 if axis is None else axis), x.rank)
    return [axis_of(x.rank, -1 if axis is None else axis)]


@operator("Softmax")
def _softmax(x: Node, call: Call, axis: int | None = None) -> Node:
    return softmax(x, _softmax_axes(x, axis, call.opset))


@operator("LogSoftmax")
def _log_softmax(x: Node, call: Call, axis: int | None = None) -> Node:
    return log_softmax(x, _softmax_axes(x, axis, call.opset))
