"""A random model is a chain of steps, each a line of torch code that may read earlier results."""

import math
import random

import torch
from torch import nn
from torch.nn import functional as F

SIZES = [1, 1, 2, 3, 3, 4, 5, 6, 7, 8, 10, 12, 16, 17]
WIDE_SIZES = [*SIZES, 24, 31, 32, 33, 48, 64, 70, 129]
INDICES = 3  # in each row of the batch's second array


class Step(nn.Module):
    """In `code`, x is the latest value, y an earlier one, and i the batch's indices.

    `parts` are the layers and tensors that it names. `onnx` has nodes that compute the same z.
    """

    def __init__(self, code, onnx="", earlier=0, **parts):
        super().__init__()
        self.code, self.onnx, self.earlier, self.names = code, onnx, earlier, [*parts]
        for name, part in parts.items():
            if isinstance(part, nn.Module | nn.Parameter):
                setattr(self, name, part)
            else:
                self.register_buffer(name, torch.as_tensor(part))

    def forward(self, values, indices):
        names = {"x": values[-1], "y": values[self.earlier], "i": indices}
        names |= {name: getattr(self, name) for name in self.names}
        return eval(self.code, {"torch": torch, "F": F, "assign": _assign, **names})

    def extra_repr(self):
        shapes = {name: tuple(tensor.shape) for name, tensor in self._parameters.items()}
        return f"{self.code}  # y = {self.earlier} {shapes} {self.onnx}"


class MixingStep(Step):
    """It mixes rows, so a program that has it may take only whole batches."""


def _assign(x, index, values):
    x = x.clone()
    x[index] = values
    return x


class Chain(nn.Module):
    """With `own_loss`, it gives a loss of the last and the middle value before its output."""

    def __init__(self, steps, own_loss):
        super().__init__()
        self.steps, self.own_loss = nn.ModuleList(steps), own_loss

    def forward(self, x, indices):
        values = [x]
        for step in self.steps:
            values.append(step(values, indices))
        if not self.own_loss:
            return values[-1]
        return _scrambled_sum(values[-1]) + _scrambled_sum(values[len(values) // 2]), values[-1]


def _scrambled_sum(y):
    shape = y.shape[1:]
    return (y * torch.arange(shape.numel()).mul(1.7).add(0.3).cos().view(shape)).sum()


class Draft(random.Random):
    """A chain that is being drawn, with the values that it has computed so far."""

    def __init__(self, seed, wide):
        super().__init__(seed)
        torch.manual_seed(seed)
        self.sizes, self.most = (WIDE_SIZES, 40_000) if wide else (SIZES, 2000)
        # With one row, the planner slices other axes.
        rows = self.choice([1, 1, 4, 5, 9, 16, 19] if wide else [1, 4, 5, 9])
        shape = [self.size() for _ in range(self.choice([1, 2, 2, 3, 3, 3]))]
        while math.prod(shape) > self.most // 2:
            shape.pop()
        self.values, self.steps = [torch.randn(rows, *shape)], []
        self.indices = torch.randint(INDICES, (rows, INDICES))

    @property
    def x(self):
        return self.values[-1]

    def size(self):
        return self.choice(self.sizes)

    def flip(self, chance=0.5):
        return self.random() < chance

    def axis(self):
        """Any but that of the rows."""
        return self.randrange(1, self.x.ndim)

    def axes(self):
        return sorted({self.axis(), self.axis()})

    def divisor(self, size):
        return self.choice([n for n in range(1, size + 1) if size % n == 0])

    def per_length(self, low, high):
        """A number for each axis after the channels."""
        return [self.randint(low, high) for _ in self.x.shape[2:]]

    def partner(self):
        """The number of a value that broadcasts with the latest."""
        return self.choice([n for n, y in enumerate(self.values) if _broadcast(self.x, y)])

    def broadcast_shape(self):
        """Of a weight that is applied to each row."""
        return [n if self.flip() else 1 for n in self.x.shape[self.axis() :]]

    def weight(self, *shape, inputs=1):
        """Now and then an earlier step's. ONNX would untie a single number: see docs/onnx.md."""
        earlier = [w for step in self.steps for w in step.parameters() if w.shape == shape]
        if earlier and math.prod(shape) > 1 and self.flip():
            return self.choice(earlier)
        return nn.Parameter(torch.randn(shape) / math.sqrt(inputs))

    def add(self, step):
        """Leaves out a step that torch refuses, or whose result is too large or not finite."""
        try:
            with torch.no_grad():
                result = step(self.values, self.indices)
        except (RuntimeError, ValueError, IndexError, AssertionError):
            return
        fits = 2 <= result.ndim <= 5 and 0 < result[0].numel() <= self.most
        if fits and len(result) == len(self.x) and result.abs().max() < 1e3:
            self.values.append(result)
            self.steps.append(step)


def _broadcast(x, y):
    pairs = zip(x.shape, y.shape, strict=False)
    return x.ndim == y.ndim and all(a == b or 1 in (a, b) for a, b in pairs)
