"""A net for what tracing cannot see, such as a branch that is taken only for a single row."""

import math
from collections.abc import Sequence

from .._base.errors import InvalidArgument
from .._base.tensors import Array
from .._engine.program import Program
from .graph import Graph, Noise, nodes_of
from .model import Model, with_rows
from .trace import FrontEnd

Fewest = tuple[int, int]
"""The fewest rows that training takes, and that evaluation does."""


def fewest_rows(front: FrontEnd, model: Model, batch: Sequence[Array]) -> Fewest:
    """One row is enough unless the model refuses it, as batch norm does, or avoids such a layer."""
    if model.fixed_rows or model.rows == 1:
        return model.rows, model.rows
    one = with_rows(batch, 1)
    trains = front.own_loss(one, True) is not None and _counts_alike(front, model, one)
    return 1 if trains else 2, 2 if front.own_loss(one, False) is None else 1


def _counts_alike(front: FrontEnd, model: Model, batch: Sequence[Array]) -> bool:
    """Every batch norm counts this batch. Unlike a loss, that shows through dropout."""
    counted = {name: count for name, count in model.counts.items() if count}
    try:
        return not counted or counted.items() <= front.trace(batch).counts.items()
    except InvalidArgument:
        return False


def confirm(
    program: Program, front: FrontEnd, model: Model, batch: Sequence[Array], fewest: Fewest
) -> Fewest:
    """Compares losses with the source's. A single row that differs is no longer taken."""
    module = program.session(threads=1, budget=1 << 62).module

    def losses(rows: int, training: bool) -> tuple[float, float]:
        some = with_rows(batch, rows) if rows != model.rows else batch
        ours = module.forward_backward(*some)[0] if training else module.evaluate(*some)
        theirs = front.own_loss(some, training)
        return ours, math.nan if theirs is None else theirs

    def confirmed(least: int, graph: Graph, training: bool) -> int:
        if any(isinstance(node.op, Noise) for node in nodes_of(graph.values())):
            return least
        if least == 1 < model.rows:
            ours, theirs = losses(1, training)
            if math.isfinite(theirs) and not math.isclose(ours, theirs, rel_tol=1e-3, abs_tol=1e-4):
                least = 2
        for rows in ({least} - {1, model.rows}) | (set() if training else {model.rows}):
            ours, theirs = losses(rows, training)
            if abs(ours - theirs) > 1e-2 * abs(theirs) + 1e-4:
                raise InvalidArgument(
                    f"cannot compile the model: on {rows} of the example's rows its loss is "
                    f"{theirs:.6g}, but that of its graph is {ours:.6g}. Does it treat that number "
                    "of rows specially, or compute something outside its graph?"
                )
        return least

    evaluation = confirmed(fewest[1], model.evaluation, False)  # before training moves the buffers
    return confirmed(fewest[0], model.training, True), evaluation
