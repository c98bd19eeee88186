"""Each primitive's gradient against finite differences in float64."""

import numpy as np
import pytest

from firmstep._compiler.gradients import gradients
from firmstep._compiler.graph import Function, Node, Op, State, constant, nodes_of
from firmstep._compiler.primitives import elementwise as f
from firmstep._compiler.primitives import movement as m
from firmstep._compiler.primitives import statistics as s
from firmstep._compiler.primitives.convolution import convolution
from firmstep._compiler.primitives.indexing import Scatter, index_select, take
from firmstep._compiler.primitives.largest import first_maximum
from firmstep._compiler.primitives.product import einsum, linear, matmul
from firmstep._compiler.simplify import evaluate

PLACES = constant([[2, 0, 2], [1, 1, 3]])
SOME = constant([[1, 0, 1, 1]])
UNARY = ["relu", "absolute", "exp", "expm1", "tanh", "sigmoid", "erf", "sin", "cos"]

# A function of weights, and their shapes.
CASES = {
    **{name: (getattr(f, name), (3, 4)) for name in UNARY},
    **{n: (lambda x, n=n: getattr(f, n)(x * x + 0.5), (3, 4)) for n in ("sqrt", "log", "log1p")},
    "add": (lambda a, b: a + b, (3, 1), (4,)),
    "subtract": (lambda a, b: a - b, (), (3, 4)),
    "multiply": (lambda a, b: a * b, (2, 1, 4), (3, 1)),
    "divide": (lambda a, b: a / (b * b + 1), (3, 4), (4,)),
    "maximum": (f.maximum, (3, 4), (3, 1)),
    "where": (lambda a, b: f.where(SOME, a, b), (3, 4), (3, 1)),
    "steps": (lambda x: x * (f.floor(x) + f.round_to_even(x) + f.less(x, 0)), (3, 4)),
    "slice": (lambda x: m.narrow(x, 1, 1, 3, 2), (2, 7)),
    "reversed slice": (lambda x: m.narrow(x, 1, 5, 3, -2), (2, 7)),
    "permute": (lambda x: m.permute(x, [2, None, 0, 1]), (2, 3, 4)),
    "broadcast": (lambda x: m.broadcast(x, (2, 3, 4)), (3, 1)),
    "overlapping windows": (lambda x: m.windows(x, (3, 2), (2, 1), (1, 2)), (2, 8, 5)),
    "reshape": (lambda x: m.reshape(m.permute(x, [1, 0, 2]), (6, 4)), (2, 3, 4)),
    "concatenate": (lambda a, b: m.concatenate([a, b, a], 1), (2, 3), (2, 1)),
    "pad and cut": (lambda x: m.pad(x, [(1, -1), (0, 2)], 0.5), (3, 4)),
    "sum": (lambda x: m.sum_over(x, [0, 2]), (2, 3, 9)),
    "max": (lambda x: m.max_over(x, [0, 2]), (2, 3, 9)),
    "linear": (linear, (2, 3, 4), (5, 4), (5,)),
    "matmul": (matmul, (2, 1, 3, 4), (3, 4, 2)),
    "square": (lambda x: einsum("ij", x, "kj", x, "ki"), (3, 4)),
    "lookup": (lambda x: index_select(x, 0, PLACES), (4, 5)),
    "gather": (lambda x: take(x, 1, PLACES), (2, 4)),
    "one from each row": (lambda x: take(x, 1, constant([[3], [0]])), (2, 4)),
    "scatter": (lambda x: Node(Scatter(1), (x, PLACES), (2, 4)), (2, 3)),
    "first maximum": (lambda x: first_maximum(m.windows(x, (3,), (2,), (1,)), 1)[0], (2, 8)),
    "convolution": (
        lambda x, w, b: convolution(x, w, b, (2, 1), ((1, 0), (2, 2)), (1, 2), 2),
        *((2, 4, 7, 4), (6, 2, 3, 2), (6,)),
    ),
    "centre": (lambda x: s.centre(x, [0, 2]), (2, 3, 9)),
    "variance": (lambda x: s.variance(x, [0, 2]), (2, 3, 9)),
    "normalize": (lambda x, gain: s.normalize(x, [0, 2], 0.1, gain), (2, 3, 9), (3, 1)),
    "softmax": (lambda x: s.softmax(x, [1]), (3, 4)),
    "safe softmax": (lambda x: s.softmax(x, [0], safe=True), (3, 4)),
}


def loss_of(name):
    """With uneven weights for the results, so that no error in a gradient cancels out."""
    function, *shapes = CASES[name]
    random = np.random.default_rng(0)
    values = [random.standard_normal(shape, np.float32) for shape in shapes]
    weights = [Node(State(f"w{i}", True, x), (), x.shape) for i, x in enumerate(values)]
    result = function(*weights)
    total = m.sum_over(result * constant(random.standard_normal(result.shape)), range(result.rank))
    return m.reshape(total, ()), weights


def finite_differences(loss, leaves, op, step=1e-6):
    values, slopes = leaves[op], np.zeros(leaves[op].shape)
    for index in np.ndindex(values.shape):
        for sign in (1, -1):
            moved = values.copy()
            moved[index] += sign * step
            slopes[index] += sign * evaluate({"": loss}, leaves | {op: moved})[""] / (2 * step)
    return slopes


@pytest.mark.parametrize("name", CASES)
def test_gradient(name):
    loss, weights = loss_of(name)
    leaves = {w.op: np.array(w.op.values, np.float64) for w in weights}
    derived = evaluate(gradients(loss), leaves)
    for op in leaves:
        expected = finite_differences(loss, leaves, op)
        assert np.abs(expected).max() > 1e-3
        np.testing.assert_allclose(derived[op.name], expected, 1e-6, 1e-6)  # constants are float32


def test_no_primitive_with_a_gradient_is_missing():
    ops = [node.op for name in CASES for node in nodes_of([loss_of(name)[0]])]
    kinds = {kind for kind in Op.__subclasses__() if kind.gradient is not Op.gradient}
    functions = {x for x in vars(f).values() if isinstance(x, Function) and x.derivatives}
    assert kinds <= set(map(type, ops)) and functions <= set(ops)
