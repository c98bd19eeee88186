"""LSTM, GRU and RNN."""

from collections.abc import Callable, Sequence
from typing import Any

from ...graph import Node
from ...layers.indexing import constant_values
from ...layers.recurrent import Cell, Hidden
from ...layers.support import require
from ...primitives.elementwise import tanh
from ...primitives.movement import concatenate, filled, narrow, select, stack
from ...shapes import most
from .table import operator

#: Where ONNX keeps each of torch's gates.
_GATES = {"lstm": (0, 2, 3, 1), "gru": (1, 0, 2), "tanh": (0,), "relu": (0,)}
_ACTIVATIONS = {"lstm": ["Sigmoid", "Tanh", "Tanh"], "gru": ["Sigmoid", "Tanh"]}


class _EarlyReset(Cell):
    """ONNX's default GRU resets its state before the product, where torch's does so after."""

    def step(self, projected: Sequence[Node], hidden: Hidden) -> Hidden:
        reset, keep = self.gru_gates(projected[0], hidden[0])
        new = tanh(self.gru_candidate(reset * hidden[0]) + projected[1])
        return (keep * (hidden[0] - new) + new,)


def _weights(kind: str, w: Node, r: Node, biases: Node | None, side: int) -> list[Node]:
    """Of one direction, in the order that a `Cell` takes them."""
    width, count = most(r.shape[-1]), len(_GATES[kind])

    def reordered(x: Node, first: int = 0) -> Node:
        gates = [narrow(select(x, 0, side), 0, (first + n) * width, width) for n in _GATES[kind]]
        return concatenate(gates, 0)

    halves = [reordered(biases), reordered(biases, count)] if biases else []
    return [reordered(w), reordered(r), *halves]


def _recurrent(family: str) -> Callable[..., tuple[Node, ...]]:
    def translate(
        x: Node,
        w: Node,
        r: Node,
        biases: Node | None = None,
        lengths: Node | None = None,
        first_state: Node | None = None,
        first_cell: Node | None = None,
        peepholes: Node | None = None,
        *,
        activations: Any = None,
        direction: str = "forward",
        hidden_size: int = 0,
        input_forget: int = 0,
        layout: int = 0,
        linear_before_reset: int = 0,
    ) -> tuple[Node, ...]:
        sides, time, batch = most(w.shape[0]), layout, 1 - layout
        kind = activations[0].lower() if family == "tanh" and activations else family
        usual = _ACTIVATIONS.get(kind, [kind.title()]) * sides
        require(kind in _GATES and (activations or usual) == usual, f"activations {activations}")
        require(not peepholes and not input_forget, "peepholes or a coupled forget gate")
        if lengths:
            steps = constant_values(lengths)
            require(steps is not None and (steps == x.shape[time]).all(), "sequences' lengths")

        firsts = (first_state, first_cell)[: 1 + (kind == "lstm")]
        zeros = filled((x.shape[batch], r.shape[-1]), 0)
        cell = _EarlyReset if kind == "gru" and not linear_before_reset else Cell
        runs = [
            cell(kind, *_weights(kind, w, r, biases, side)).run(
                x,
                time,
                tuple(select(first, time, side) if first else zeros for first in firsts),
                backwards=side == 1 or direction == "reverse",
            )
            for side in range(sides)
        ]
        outputs, finals = zip(*runs, strict=True)
        return stack(outputs, time + 1), *(stack(x, time) for x in zip(*finals, strict=True))

    return translate


operator("LSTM")(_recurrent("lstm"))
operator("GRU")(_recurrent("gru"))
operator("RNN")(_recurrent("tanh"))
