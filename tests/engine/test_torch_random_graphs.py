"""Random programs of torch's operators, in random shapes and layouts, train as in torch."""

import math

import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from engine.compare import Probe, assert_trains_like_torch, randomised

SIZES = st.sampled_from([1, 2, 3, 4, 5, 6, 10, 16, 17])


class Step(nn.Module):
    """Applies `function` to the latest value, or to it and an earlier one."""

    def __init__(self, code, earlier=None, layer=None):
        super().__init__()
        self.code, self.earlier, self.layer = code, earlier, layer

    def forward(self, values):
        names = {"x": values[-1], "y": values[self.earlier or 0], "f": self.layer}
        return eval(self.code, {"torch": torch, "F": F, "assign": assign, **names})

    def extra_repr(self):
        return f"{self.code}, y={self.earlier}"


def assign(x, index, values):
    x = x.clone()
    x[index] = values
    return x


def run(*arguments):
    *steps, x = arguments
    values = [x]
    for step in steps:
        values.append(step(values))
    return values[-1], values[len(values) // 2]


def axis_of(draw, x):
    return draw(st.integers(1, x.ndim - 1))


def elementwise(draw, values):
    codes = ["x.tanh()", "F.gelu(x)", "F.silu(x)", "x.sin() * 2", "F.softplus(x)", "F.elu(x)"]
    return Step(draw(st.sampled_from([*codes, "F.relu(x)", "x * x.detach().cos()", "1 - x"])))


def pair(draw, values):
    x = values[-1]
    fit = [
        number
        for number, y in enumerate(values)
        if y.ndim == x.ndim
        and all(a == b or 1 in (a, b) for a, b in zip(x.shape, y.shape, strict=True))
    ]
    codes = ["x + y", "x * y.cos()", "x / (2 + y * y)", "x - 0.5 * y"]
    return Step(draw(st.sampled_from(codes)), draw(st.sampled_from(fit)))


def rearrangement(draw, values):
    x = values[-1]
    axis = axis_of(draw, x)
    size, lead = x.shape[axis], ":, " * axis
    start, step = draw(st.integers(0, size - 1)), draw(st.integers(1, 3))
    factor = draw(st.sampled_from([n for n in range(1, size + 1) if size % n == 0]))
    picks = draw(st.lists(st.integers(-size, size - 1), min_size=1, max_size=4))
    codes = [
        f"x.permute(0, *{draw(st.permutations(range(1, x.ndim)))})",
        f"x.transpose(1, {axis}).contiguous()",
        f"x.flatten({draw(st.integers(1, axis))}, {axis})",
        f"x.unflatten({axis}, ({factor}, -1))",
        f"(z := x.movedim({axis}, 0)).flatten(0, 1).cos().view_as(z).movedim(0, {axis})",
        f"x[{lead}{start}::{step}]",
        f"x[{lead}{picks}]",
        f"x.flip({axis})",
        f"x.roll({start}, {axis})",
        f"x.unfold({axis}, {min(size, 3)}, {step})",
        f"x.repeat_interleave(2, {axis})",
        f"torch.cat([x, x.narrow({axis}, {start}, 1).sin()], {axis})",
        f"torch.stack([x, x.cos()], {axis})",
        f"F.pad(x, ({step}, 1), value=0.5)",
        f"assign(x, (*[slice(None)] * {axis}, slice({start}, None, {step})), x.mean({axis}, True))",
    ]
    return Step(draw(st.sampled_from(codes)))


def reduction(draw, values):
    axis = axis_of(draw, values[-1])
    axes = tuple(draw(st.sets(st.integers(0, values[-1].ndim - 1), min_size=1)))
    codes = [
        f"x.sum({axis}, True).sin()",
        f"x.cos() * x.mean({axes}, True)",
        f"x + x.var({axes}, correction=0, keepdim=True)",
        f"x.max({axis}, True).values",
        f"x.softmax({axis})",
        f"x.log_softmax({axis})",
        f"x.cumsum({axis}).sin()",
    ]
    return Step(draw(st.sampled_from(codes)))


def product(draw, values):
    x = values[-1]
    if x.ndim > 2 and draw(st.booleans()):
        codes = [
            "(x @ x.mT).sin()",
            "(x.mT @ x).sin()",
            "F.scaled_dot_product_attention(x, x.cos(), x)",
        ]
        return Step(draw(st.sampled_from(codes)))
    return Step("f(x)", layer=nn.Linear(x.shape[-1], draw(SIZES), draw(st.booleans())))


def norm(draw, values):
    shape = values[-1].shape[1:]
    # A large eps keeps a norm over equal values from blowing rounding errors up.
    layers = [nn.LayerNorm(shape[-1], 0.1), nn.RMSNorm(shape[-1], 0.1)]
    if shape.numel() > 1:
        layers.append(nn.GroupNorm(1, shape[0], 0.1))
    if len(shape) <= 3:
        layers.append((nn.BatchNorm2d if len(shape) == 3 else nn.BatchNorm1d)(shape[0], 0.1))
    return Step("f(x)", layer=draw(st.sampled_from(layers)))


def window(draw, values):
    x = values[-1]
    if x.ndim not in (3, 4):
        return Step("x.flatten(1).unsqueeze(1)")
    channels, rank = x.shape[1], x.ndim - 2
    size, stride, dilation = (draw(st.tuples(*[st.integers(1, n)] * rank)) for n in (4, 3, 2))
    kind = draw(st.sampled_from(["Conv", "ConvTranspose", "MaxPool", "AvgPool"]))
    make = getattr(nn, f"{kind}{rank}d")
    padding = tuple(draw(st.integers(0, n // 2)) for n in size)
    if "Pool" in kind:
        return Step("f(x)", layer=make(size, stride, padding, ceil_mode=draw(st.booleans())))
    groups = draw(st.sampled_from([n for n in range(1, channels + 1) if channels % n == 0]))
    outputs = groups * draw(st.sampled_from([1, 2, 3, 17]))
    layer = make(channels, outputs, size, stride, padding, dilation=dilation, groups=groups)
    return Step("f(x)", layer=layer)


KINDS = [elementwise, pair, rearrangement, rearrangement, reduction, product, norm, window]


@st.composite
def programs(draw):
    torch.manual_seed(draw(st.integers(0, 1000)))
    shape = draw(st.lists(SIZES, min_size=1, max_size=3))
    values, steps = [torch.randn(draw(st.sampled_from([4, 5, 9])), *shape)], []
    for _ in range(draw(st.integers(2, 9))):
        step = draw(st.sampled_from(KINDS))(draw, values)
        try:
            result = step(values).detach()
        except RuntimeError:  # such as a window that is larger than its input
            continue
        if result.ndim <= 5 and 0 < math.prod(result.shape[1:]) <= 2000:
            values.append(result)
            steps.append(step)
    assume(steps)
    return randomised(Probe(run, shape, *steps)), values[0]


@settings(max_examples=60)
@given(programs())
def test_random_program(program):
    model, x = program
    assert_trains_like_torch(model, [x], tolerance=2e-4)
