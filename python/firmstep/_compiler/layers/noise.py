"""Random values, and the layers that use them."""

import itertools
import math

from ..graph import Node, Noise
from ..primitives.elementwise import cos, less, log1p, sqrt, where
from ..shapes import Shape


class Randomness:
    """The draws of one pass. Each has a stream of its own, numbered in order of use."""

    def __init__(self) -> None:
        self._streams = itertools.count()

    def uniform(self, shape: Shape) -> Node:
        return Node(Noise(next(self._streams)), (), shape)

    def normal(self, shape: Shape) -> Node:
        """By the Box-Muller transform."""
        return sqrt(log1p(-self.uniform(shape)) * -2) * cos(self.uniform(shape) * (2 * math.pi))

    def dropout(self, x: Node, rate: float, shape: Shape | None = None) -> Node:
        """Where the mask's `shape` has a 1, a whole axis is dropped or kept together."""
        if rate in (0, 1):
            return x * (1 - rate)
        return x * where(less(self.uniform(shape or x.shape), rate), 0, 1 / (1 - rate))
