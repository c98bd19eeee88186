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

    def project_input(self, x: Node) -> tuple[Node, ...]:
        """For all time steps at once. It adds the hidden bias too, except a GRU candidate's."""
        bias = self.hidden_bias + (self.input_bias or 0) if self.hidden_bias else self.input_bias
        if self.kind != "gru":
            return (linear(x, self.input_weight, bias),)
        gates = linear(x, _gate_rows(self.input_weight), bias and _gate_rows(bias))
        own_bias = self.input_bias and _candidate_rows(self.input_bias)
        return gates, linear(x, _candidate_rows(self.input_weight), own_bias)

    def step(self, projected: Sequence[Node], hidden: Hidden) -> Hidden:
        # Adding before cutting into gates lets both terms share one gradient.
        if self.kind == "gru":
            reset, keep = self.gru_gates(projected[0], hidden[0])
            new = tanh(reset * self.gru_candidate(hidden[0]) + projected[1])
            return (keep * (hidden[0] - new) + new,)
        total = projected[0] + linear(hidden[0], self.hidden_weight)
        if self.kind != "lstm":
            return ((tanh if self.kind == "tanh" else relu)(total),)
        admit, keep, new, show = _gates(total, 4)
        cell = sigmoid(keep) * hidden[1] + sigmoid(admit) * tanh(new)
        output = sigmoid(show) * tanh(cell)
        return linear(output, self.projection) if self.projection else output, cell

    def gru_gates(self, projected: Node, state: Node) -> list[Node]:
        return _gates(sigmoid(projected + linear(state, _gate_rows(self.hidden_weight))), 2)

    def gru_candidate(self, state: Node) -> Node:
        bias = self.hidden_bias and _candidate_rows(self.hidden_bias)
        return linear(state, _candidate_rows(self.hidden_weight), bias)

    def run(self, x: Node, time: int, hidden: Hidden, backwards: bool) -> tuple[Node, Hidden]:
        """The outputs of all steps along the axis `time`, and what the last step leaves."""
        projected, order = self.project_input(x), -1 if backwards else 1
        outputs = []
        for moment in range(most(x.shape[time]))[::order]:
            hidden = self.step([select(part, time, moment) for part in projected], hidden)
            outputs.append(hidden[0])
        return stack(outputs[::order], time), hidden


def _gate_rows(x: Node) -> Node:
    """A GRU's weight or bias has the rows of its two gates first, and then its candidate's."""
    return narrow(x, 0, 0, most(x.shape[0]) // 3 * 2)


def _candidate_rows(x: Node) -> Node:
    return narrow(x, 0, most(x.shape[0]) // 3 * 2, most(x.shape[0]) // 3)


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
