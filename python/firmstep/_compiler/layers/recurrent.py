"""Recurrent layers, unrolled. Gates lie in torch's order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ..graph import Node
from ..primitives.elementwise import relu, sigmoid, tanh
from ..primitives.movement import concatenate, narrow, select, stack
from ..primitives.product import linear
from ..shapes import most

Hidden = tuple[Node, ...]
"""What passes from step to step: the output, and for an LSTM also its cell."""


@dataclass(frozen=True)
class Cell:
    """One direction of one layer. `kind` is "gru", "lstm", "tanh" or "relu"."""

    kind: str
    input_weight: Node
    hidden_weight: Node
    input_bias: Node | None = None
    hidden_bias: Node | None = None
    projection: Node | None = None

    def project_input(self, x: Node) -> Node:
        """Both biases are added here, for all steps at once, unless a GRU's gate must scale one."""
        bias = self.input_bias
        if self.hidden_bias and self.kind != "gru":
            bias = self.hidden_bias + (bias or 0)
        return linear(x, self.input_weight, bias)

    def step(self, projected: Node, hidden: Hidden) -> Hidden:
        if self.kind == "gru":
            x_reset, x_keep, x_new = _gates(projected, 3)
            reset, keep, new = _gates(linear(hidden[0], self.hidden_weight, self.hidden_bias), 3)
            new = tanh(sigmoid(x_reset + reset) * new + x_new)
            return (sigmoid(x_keep + keep) * (hidden[0] - new) + new,)
        recurrent = linear(hidden[0], self.hidden_weight)
        if self.kind != "lstm":
            return ((tanh if self.kind == "tanh" else relu)(projected + recurrent),)
        pairs = zip(_gates(projected, 4), _gates(recurrent, 4), strict=True)
        admit, keep, new, show = (a + b for a, b in pairs)
        cell = sigmoid(keep) * hidden[1] + sigmoid(admit) * tanh(new)
        output = sigmoid(show) * tanh(cell)
        return linear(output, self.projection) if self.projection else output, cell

    def run(self, x: Node, time: int, hidden: Hidden, backwards: bool) -> tuple[Node, Hidden]:
        """The outputs of all steps along the axis `time`, and what the last step leaves."""
        projected, order = self.project_input(x), -1 if backwards else 1
        outputs = []
        for moment in range(most(x.shape[time]))[::order]:
            hidden = self.step(select(projected, time, moment), hidden)
            outputs.append(hidden[0])
        return stack(outputs[::order], time), hidden


def _gates(x: Node, count: int) -> list[Node]:
    width = most(x.shape[-1]) // count
    return [narrow(x, -1, gate * width, width) for gate in range(count)]


def recurrent(
    x: Node,
    time: int,
    layers: Sequence[Sequence[Cell]],
    initial: Sequence[Node],
    dropout: Callable[[Node], Node],
) -> tuple[Node, ...]:
    """The outputs, then each part of the final hidden values, with a row for each cell.

    A layer has one cell, or two of which the second runs backwards. `dropout` comes between layers.
    """
    finals: list[Hidden] = []
    for cells in layers:
        x, outputs = dropout(x) if finals else x, []
        for direction, cell in enumerate(cells):
            hidden = tuple(select(part, 0, len(finals)) for part in initial)
            output, hidden = cell.run(x, time, hidden, backwards=direction == 1)
            outputs.append(output)
            finals.append(hidden)
        x = concatenate(outputs, -1) if outputs[1:] else outputs[0]
    return x, *(stack(part, 0) for part in zip(*finals, strict=True))
