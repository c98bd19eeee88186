"""Arithmetic on shapes and other small constants, done by the onnx library's NumPy operators."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from onnx import helper

from ..._base.errors import InvalidArgument
from ..._base.tensors import Array

ONLY_FOLDED = frozenset(["ConstantOfShape", "EyeLike", "NonZero", "Range", "ScatterND"])
"""Operators that we have for constants alone."""
_FOLDED = ONLY_FOLDED.union(
    ["Abs", "Add", "Ceil", "Clip", "Div", "Floor", "Max", "Min", "Mod", "Mul", "Neg", "Pow"],
    ["Reciprocal", "Round", "Sqrt", "Sub", "CumSum", "ReduceMax", "ReduceMin", "ReduceProd"],
    ["And", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Not", "Or", "Where"],
    ["Cast", "CastLike", "Concat", "Expand", "Flatten", "Gather", "Identity", "ReduceSum"],
    ["Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Trilu", "Unsqueeze"],
)
_SMALL = 1 << 16  # a larger input is a frozen weight, whose views should not be copies
_LARGEST = 1 << 26
MOST_FOLDED_BYTES = 1 << 31  # in a whole model


def can_fold(kind: str, inputs: Mapping[str, Any]) -> bool:
    arrays = [x for x in inputs.values() if isinstance(x, np.ndarray)]
    if kind in ONLY_FOLDED and len(arrays) < len(inputs):
        raise InvalidArgument("firmstep has this operator only for constants and shapes")
    small = kind in ONLY_FOLDED or all(x.size <= _SMALL or x.dtype.kind != "f" for x in arrays)
    return kind in _FOLDED and len(arrays) == len(inputs) and small


def fold(node: Any, inputs: Mapping[str, Any], opset: int) -> list[Array]:
    from onnx.reference import ReferenceEvaluator  # slow to load, and many models need none

    if _most_elements(node.op_type, [inputs[name] for name in node.input if name]) > _LARGEST:
        raise InvalidArgument(f"it makes a constant of over {_LARGEST:,} elements")
    reads, writes = (
        [*map(helper.make_empty_tensor_value_info, names)] for names in (inputs, node.output)
    )
    graph = helper.make_graph([node], "folded", reads, writes)
    with np.errstate(all="ignore"):
        results = ReferenceEvaluator(graph, opsets={"": opset}).run(None, dict(inputs))
    return [np.asarray(result) for result in results]


def _most_elements(kind: str, inputs: list[Array]) -> float:
    """A bound on the result's size, so that a few bytes of a file cannot claim all memory."""
    if kind == "Range":
        start, limit, step = (float(x.item()) for x in inputs)
        return (limit - start) / step
    if kind in ("ConstantOfShape", "Tile"):
        return _product(inputs[-1].tolist()) * (inputs[0].size if kind == "Tile" else 1)
    if kind == "Gather":
        return inputs[0].size * inputs[1].size / max(min(inputs[0].shape), 1)
    shapes = (
        [inputs[0].shape, inputs[1].tolist()] if kind == "Expand" else [x.shape for x in inputs]
    )
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + tuple(shape) for shape in shapes]
    return _product(map(max, zip(*padded, strict=True))) * (len(inputs) if kind == "Concat" else 1)


def _product(sizes: Iterable[int]) -> int:
    """An empty axis counts as one, since a sum over it has a value for all the other axes."""
    return math.prod(max(size, 1) for size in sizes)
