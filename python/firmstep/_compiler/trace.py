"""What a front end hands to the compiler."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from .._base.tensors import Array
from .graph import Node

INPUT_DTYPES = ("float32", "int64", "int32", "uint8", "bool")


@dataclass(frozen=True)
class Trace:
    """A model's forward passes on one batch. Every size in it is a plain number.

    Leaves with equal operations are one tensor, so each pass may make its own.
    """

    inputs: tuple[Node, ...]
    """The batch's arrays, in order, whether or not they are used."""
    states: tuple[Node, ...]
    """Trained weights and updated buffers, in the model's order. Counters are int64."""
    loss: Node
    """A scalar, in training mode."""
    updates: dict[str, Node]
    """The value of each float32 buffer after a training pass."""
    counts: dict[str, int]
    """What a training pass adds to each counter."""
    evaluation_loss: Node
    prediction: Node | None
    """The first output that is not the loss, in evaluation mode."""
    prediction_dtype: str = "float32"


class FrontEnd(Protocol):
    """A model, with its loss and its choice of trained weights. It is never changed."""

    def trace(self, batch: Sequence[Array]) -> Trace:
        """Raises InvalidArgument, naming the layer, for what cannot be honoured.

        Batches that differ only in their number of rows must give the same nodes in the same
        order, where the model allows it. That is how the compiler finds which sizes follow it.
        """

    def own_loss(self, batch: Sequence[Array], training: bool) -> float | None:
        """What the model's own framework gives, None if it refuses this batch, or else NaN."""
