"""Random operators as a hash of a counter that the program keeps among its buffers.

ExecuTorch seeds its own random kernels from the operating system. A program that used them could
be neither compared with eager PyTorch nor resumed exactly.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten

COUNTER = "firmstep.random_counter"
PERIOD = 2**24  # float32 counts exactly up to here
SYSTEM_SEEDED = "aten::rand", "aten::native_dropout"  # how the names of those kernels begin


def _mix(x: Tensor) -> Tensor:
    """Scramble 32 bits held in an int64. The multipliers are below 2**31: nothing overflows."""
    for multiplier in (0x21F0AAAD, 0x735A2D97):
        x = ((x ^ x.bitwise_right_shift(16)) * multiplier) & 0xFFFFFFFF
    return x


class CountedRandom(TorchDispatchMode):
    """While active, dropout and noise depend only on `counter` and on the order of the draws."""

    def __init__(self, counter: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._counter = counter
        self.draws = 0

    def _uniform(self, shape: Sequence[int]) -> Tensor:
        self.draws += 1
        key = _mix(_mix(self._counter.long()) ^ self.draws)
        bits = _mix(torch.arange(math.prod(shape)) ^ key).bitwise_right_shift(8)
        return (bits.float() / PERIOD).view(shape)

    def _normal(self, shape: Sequence[int]) -> Tensor:
        radius = (-2 * (1 - self._uniform(shape)).log()).sqrt()
        return radius * (2 * math.pi * self._uniform(shape)).cos()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is aten.bernoulli_.float:
            x, probability = args[0], args[1] if args[1:] else 0.5
            return x.copy_((self._uniform(x.shape) < probability).to(x.dtype))
        if op is aten.native_dropout.default and args[2] is not False:
            x, probability = args[:2]
            keep = self._uniform(x.shape) < 1 - probability
            return x * keep.to(x.dtype) * (probability < 1 and 1 / (1 - probability)), keep
        if op in (aten.rand.default, aten.rand_like.default):
            return self._uniform(getattr(args[0], "shape", args[0]))
        if op in (aten.randn.default, aten.randn_like.default):
            return self._normal(getattr(args[0], "shape", args[0]))
        return op(*args, **(kwargs or {}))
