"""Arithmetic, comparisons and activations."""

import math
from typing import Any

import torch

from ...graph import Node, Operand, as_node, multiply
from ...layers import activations, arithmetic, trigonometry
from ...layers.arithmetic import as_bool, clamp, logical_not, truncate
from ...layers.support import require
from ...primitives import elementwise as e
from .call import Call, Rule, Rules


def _add(a: Operand, b: Operand, scale: float = 1, *, alpha: float = 1, call: Call) -> Node:
    total = as_node(a) + (b if scale * alpha == 1 else b * (scale * alpha))
    return as_bool(total) if call.dtype == torch.bool else total


def _subtract(a: Operand, b: Operand, scale: float = 1, *, alpha: float = 1) -> Node:
    return as_node(a) - (b if scale * alpha == 1 else b * (scale * alpha))


def _divide(a: Operand, b: Operand, *, rounding_mode: str | None = None) -> Node:
    quotient = as_node(a) / b
    if rounding_mode is None:
        return quotient
    return e.floor(quotient) if rounding_mode == "floor" else truncate(quotient)


def _power(a: Operand, b: Operand, *, call: Call) -> Node:
    require(
        call.dtype.is_floating_point or isinstance(b, int), "a whole number to a tensor's power"
    )
    return arithmetic.power(a, b)


def _on_bools(rule: Rule) -> Rule:
    def bitwise(*inputs: Operand, call: Call) -> Any:
        require(call.dtype == torch.bool, "a bitwise operator on anything but bool")
        return rule(*inputs)

    return bitwise


def _logit(x: Node, eps: float | None) -> Node:
    x = x if eps is None else clamp(x, eps, 1 - eps)
    return e.log(x / (1 - x))


def _nan_to_num(x: Node, nan: float | None, high: float | None, low: float | None) -> Node:
    largest = torch.finfo(torch.float32).max
    x = e.where(e.equal(x, x), x, nan or 0)
    x = e.where(e.equal(x, math.inf), largest if high is None else high, x)
    return e.where(e.equal(x, -math.inf), -largest if low is None else low, x)


def _shrink(x: Node, limit: float, by: Operand) -> Node:
    return e.where(e.at_most(e.absolute(x), limit), 0, x - by)


RULES: Rules = {
    "add": _add,
    "sub": _subtract,
    "rsub": lambda a, b, scale=1, *, alpha=1: _subtract(b, a, scale, alpha=alpha),
    "mul": multiply,
    "div": _divide,
    "floor_divide": lambda a, b: _divide(a, b, rounding_mode="floor"),
    "remainder": arithmetic.remainder,
    "fmod": arithmetic.truncated_remainder,
    "neg": lambda x: -x,
    "reciprocal": lambda x: 1 / x,
    "addcmul": lambda x, a, b, *, value=1: x + a * b * value,
    "addcdiv": lambda x, a, b, *, value=1: x + a / b * value,
    "lerp": lambda a, b, share: a + (b - a) * share,
    "pow": _power,
    "sqrt": e.sqrt,
    "rsqrt": lambda x: 1 / e.sqrt(x),
    "exp": e.exp,
    "exp2": lambda x: e.exp(x * math.log(2)),
    "expm1": e.expm1,
    "log": e.log,
    "log2": lambda x: e.log(x) / math.log(2),
    "log10": lambda x: e.log(x) / math.log(10),
    "log1p": e.log1p,
    "logit": _logit,
    "xlogy": arithmetic.x_log_y,
    "sin": e.sin,
    "cos": e.cos,
    "tan": trigonometry.tan,
    "asin": trigonometry.asin,
    "acos": trigonometry.acos,
    "atan": trigonometry.atan,
    "atan2": trigonometry.atan2,
    "sinh": lambda x: (e.expm1(x) - e.expm1(-x)) * 0.5,
    "cosh": lambda x: (e.exp(x) + e.exp(-x)) * 0.5,
    "erf": e.erf,
    "abs": e.absolute,
    "sign sgn": e.sign,
    "floor": e.floor,
    "ceil": arithmetic.ceil,
    "trunc": truncate,
    "round": e.round_to_even,
    "maximum": e.maximum,
    "minimum": arithmetic.minimum,
    "clamp": clamp,
    "clamp_min": lambda x, low: clamp(x, low, None),
    "clamp_max": lambda x, high: clamp(x, None, high),
    "nan_to_num": _nan_to_num,
    # Comparisons and logic
    "eq": e.equal,
    "ne": arithmetic.not_equal,
    "lt": e.less,
    "le": e.at_most,
    "gt": lambda a, b: e.less(b, a),
    "ge": lambda a, b: e.at_most(b, a),
    "isnan": arithmetic.is_nan,
    "isinf": lambda x: e.equal(e.absolute(x), math.inf),
    "logical_not": logical_not,
    "logical_and": lambda a, b: as_bool(a) * as_bool(b),
    "logical_or": lambda a, b: logical_not(logical_not(a) * logical_not(b)),
    "logical_xor": lambda a, b: e.equal(as_bool(a), logical_not(b)),
    "bitwise_not": _on_bools(logical_not),
    "bitwise_and": _on_bools(multiply),
    "bitwise_or": _on_bools(e.maximum),
    "bitwise_xor": _on_bools(arithmetic.not_equal),
    # Activations
    "relu": e.relu,
    "tanh": e.tanh,
    "sigmoid": e.sigmoid,
    "leaky_relu _prelu_kernel": activations.leaky_relu,
    "threshold": lambda x, limit, value: e.where(e.at_most(x, limit), value, x),
    "hardtanh": activations.hardtanh,
    "hardsigmoid": activations.hardsigmoid,
    "hardswish": activations.hardswish,
    "hardshrink": lambda x, limit: _shrink(x, limit, 0),
    "softshrink": lambda x, limit: _shrink(x, limit, e.sign(x) * limit),
    "elu": lambda x, alpha, scale, rate: activations.elu(x, alpha, rate) * scale,
    "celu": lambda x, alpha: activations.elu(x, alpha, 1 / alpha),
    "softplus": activations.softplus,
    "log_sigmoid": lambda x: -activations.softplus(-x),
    "gelu": lambda x, *, approximate="none": activations.GELUS[approximate](x),
    "silu": activations.silu,
    "mish": activations.mish,
    "glu": activations.glu,
}
