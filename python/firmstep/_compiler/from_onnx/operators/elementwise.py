"""Arithmetic, comparisons, casts and activations."""

import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from onnx import helper

from ...graph import Node, Operand, add, multiply, scalar_value, subtract
from ...layers import activations, arithmetic, trigonometry
from ...layers.arithmetic import as_bool, clamp, logical_not, power, remainder, truncate
from ...layers.indexing import checked_integer
from ...layers.support import require
from ...primitives import elementwise as f
from .table import Call, always, like_input, operator


def _selu(x: Node, alpha: float = 1.6732632, gamma: float = 1.050701) -> Node:
    return activations.elu(x, alpha, 1) * gamma


def _shrink(x: Node, bias: float = 0, lambd: float = 0.5) -> Node:
    return f.where(f.at_most(f.absolute(x), lambd), 0, x - f.sign(x) * bias)


def _reciprocal(x: Node) -> Node:
    """scikit-learn writes a sigmoid out, whose gradient would be NaN once the exp overflows."""
    for power_of_e, one in (x.inputs, x.inputs[::-1]) if x.op == add else ():
        if power_of_e.op == f.exp and scalar_value(one) == 1 and power_of_e.shape == x.shape:
            return f.sigmoid(-power_of_e.inputs[0])
    return 1 / x


def _is_infinite(x: Node, detect_negative: int = 1, detect_positive: int = 1) -> Node:
    return f.equal(x, -math.inf) * detect_negative + f.equal(x, math.inf) * detect_positive


_FUNCTIONS: dict[str, Callable[..., Node]] = {
    "Abs": f.absolute,
    "Acos": trigonometry.acos,
    "Asin": trigonometry.asin,
    "Atan": trigonometry.atan,
    "Ceil": arithmetic.ceil,
    "Cos": f.cos,
    "Erf": f.erf,
    "Exp": f.exp,
    "Floor": f.floor,
    "Identity": lambda x: x,
    "Log": f.log,
    "Max": lambda *xs: reduce(f.maximum, xs),
    "Mean": lambda *xs: reduce(add, xs) / len(xs),
    "Min": lambda *xs: reduce(arithmetic.minimum, xs),
    "Neg": lambda x: -x,
    "Reciprocal": _reciprocal,
    "Round": f.round_to_even,
    "Sign": f.sign,
    "Sin": f.sin,
    "Sqrt": f.sqrt,
    "Sum": lambda *xs: reduce(add, xs),
    "Tan": trigonometry.tan,
    # Activations
    "Celu": lambda x, alpha=1.0: activations.elu(x, alpha, 1 / alpha),
    "Elu": lambda x, alpha=1.0: activations.elu(x, alpha, 1),
    "Gelu": lambda x, approximate="none": activations.GELUS[approximate](x),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: activations.hardtanh(x * alpha + beta, 0, 1),
    "HardSwish": activations.hardswish,
    "LeakyRelu": lambda x, alpha=0.01: activations.leaky_relu(x, alpha),
    "Mish": activations.mish,
    "Relu": f.relu,
    "Selu": _selu,
    "Shrink": _shrink,
    "Sigmoid": f.sigmoid,
    "Softplus": activations.softplus,
    "Softsign": lambda x: x / (f.absolute(x) + 1),
    "Swish": lambda x, alpha=1.0: x * f.sigmoid(x * alpha),
    "Tanh": f.tanh,
    "ThresholdedRelu": lambda x, alpha=1.0: f.where(f.at_most(x, alpha), 0, x),
}
_PREDICATES: dict[str, Callable[..., Node]] = {
    "And": multiply,
    "Equal": f.equal,
    "Greater": lambda a, b: f.less(b, a),
    "GreaterOrEqual": lambda a, b: f.at_most(b, a),
    "IsInf": _is_infinite,
    "IsNaN": arithmetic.is_nan,
    "Less": f.less,
    "LessOrEqual": f.at_most,
    "Not": logical_not,
    "Or": f.maximum,
    "Xor": arithmetic.not_equal,
}
for _name, _function in _FUNCTIONS.items():
    operator(_name)(_function)
for _name, _function in _PREDICATES.items():
    operator(_name, dtype=always("bool"))(_function)
operator("Where", dtype=like_input(1))(f.where)


def _of_type(dtype: np.dtype[Any], x: Node) -> Node:
    """A whole number must come out exact. The narrow types, which wrap around, are refused."""
    if dtype.kind == "f":
        return x
    require(dtype.name in ("int32", "int64"), f"arithmetic in {dtype}")
    return checked_integer(x)


operator("Add")(lambda a, b, call: _of_type(call.dtypes[0], add(a, b)))
operator("Sub")(lambda a, b, call: _of_type(call.dtypes[0], subtract(a, b)))
operator("Mul")(lambda a, b, call: _of_type(call.dtypes[0], multiply(a, b)))


@operator("Div")
def _divide(a: Node, b: Node, call: Call) -> Node:
    return a / b if call.dtypes[0].kind == "f" else truncate(a / b)


@operator("Mod")
def _modulo(a: Node, b: Node, call: Call, fmod: int = 0) -> Node:
    require(call.dtypes[0].kind != "f", "the remainder of real numbers")
    return arithmetic.truncated_remainder(a, b) if fmod else remainder(a, b)


@operator("Pow")
def _power(a: Node, b: Node, call: Call) -> Node:
    require(call.dtypes[0].kind == "f", "powers of whole numbers")
    exponent = scalar_value(b)
    return power(a, b if exponent is None or b.rank > a.rank else exponent)


@operator("PRelu")
def _prelu(x: Node, slope: Node, call: Call) -> Node:
    require(call.opset >= 7, "it before opset 7")
    return activations.leaky_relu(x, slope)


@operator("Clip")
def _clip(x: Node, min: Operand | None = None, max: Operand | None = None) -> Node:
    return clamp(x, min, max)


def _converted(x: Node, source: np.dtype[Any], target: np.dtype[Any]) -> Node:
    allowed = source.name, "float32", "float64", "int32", "int64", "bool"
    require(target.name in allowed, f"a cast to {target}")
    if target.kind == "b":
        return x if source.kind == "b" else as_bool(x)
    return truncate(x) if target.kind == "i" and source.kind == "f" else x


def _dtype(number: int) -> np.dtype[Any]:
    return np.dtype(helper.tensor_dtype_to_np_dtype(number))


@operator("Cast", dtype=lambda call, attributes: _dtype(attributes["to"]))
def _cast(x: Node, call: Call, to: int, saturate: int = 1, round_mode: str = "") -> Node:
    return _converted(x, call.dtypes[0], _dtype(to))


@operator("CastLike", dtype=like_input(1))
def _cast_like(x: Node, like: Node, call: Call, saturate: int = 1, round_mode: str = "") -> Node:
    return _converted(x, *call.dtypes)
