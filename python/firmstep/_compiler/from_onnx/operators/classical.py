"""The operators of ai.onnx.ml that scikit-learn's linear models and preprocessing export to."""

import math
from typing import Any

from ...graph import Node, constant
from ...layers import arithmetic
from ...layers.support import require
from ...primitives.elementwise import equal, less, sigmoid, where
from ...primitives.indexing import index_select
from ...primitives.movement import max_over, permute, reshape
from ...primitives.product import linear
from ...primitives.statistics import softmax
from ...shapes import elements, most
from .table import always, operator

_REAL = always("float32")


@operator("Scaler", dtype=_REAL)
def _scaler(x: Node, offset: Any = 0, scale: Any = 1) -> Node:
    return (x - constant(offset)) * constant(scale)


@operator("Normalizer", dtype=_REAL)
def _normalizer(x: Node, norm: str = "MAX") -> Node:
    size = (
        max_over(x, [-1]) if norm == "MAX" else arithmetic.norm(x, [-1], {"L1": 1, "L2": 2}[norm])
    )
    return x / where(equal(size, 0), 1, size)


@operator("Binarizer")
def _binarizer(x: Node, threshold: float = 0) -> Node:
    return less(threshold, x)


@operator("Imputer")
def _imputer(x: Node, imputed_value_floats: Any, replaced_value_float: float = 0) -> Node:
    is_nan = math.isnan(replaced_value_float)
    missing = arithmetic.is_nan(x) if is_nan else equal(x, replaced_value_float)
    return where(missing, constant(imputed_value_floats), x)


@operator("OneHotEncoder", dtype=_REAL)
def _one_hot_encoder(x: Node, cats_int64s: Any, zeros: int = 1) -> Node:
    found = equal(permute(x, [*range(x.rank), None]), constant(cats_int64s))
    unknown = arithmetic.logical_not(max_over(found, [-1]))
    # Without `zeros`, an unknown category becomes an index out of range, which refuses the step.
    return found if zeros else found + index_select(constant([0]), 0, unknown)


@operator("ArrayFeatureExtractor")
def _columns(x: Node, index: Node) -> Node:
    x = x if x.rank > 1 else permute(x, [None, 0])
    return index_select(x, -1, reshape(index, (elements(index.shape),)))


def _scores(x: Node, coefficients: Node, intercepts: Node | None, post_transform: str) -> Node:
    x = x if x.rank > 1 else permute(x, [None, 0])
    features = most(x.shape[-1])
    weight = reshape(coefficients, (elements(coefficients.shape) // features, features))
    scores = linear(x, weight, intercepts)
    if post_transform == "SOFTMAX":
        return softmax(scores, [-1])
    require(post_transform in ("NONE", "LOGISTIC"), f"the transform {post_transform}")
    return scores if post_transform == "NONE" else sigmoid(scores)


@operator("LinearRegressor", dtype=_REAL)
def _linear_regressor(
    x: Node,
    coefficients: Node,
    intercepts: Node | None = None,
    post_transform: str = "NONE",
    targets: int = 1,
) -> Node:
    return _scores(x, coefficients, intercepts, post_transform)


@operator("LinearClassifier", dtype=_REAL)
def _linear_classifier(
    x: Node,
    coefficients: Node,
    intercepts: Node | None = None,
    post_transform: str = "NONE",
    multi_class: int = 0,
    classlabels_ints: Any = (),
    classlabels_strings: Any = (),
) -> tuple[None, Node]:
    """Its first output, the label, is left out."""
    scores = _scores(x, coefficients, intercepts, post_transform)
    classes = len(classlabels_ints or classlabels_strings)
    require(scores.shape[-1] == classes, "two classes that share one score")
    return None, scores
