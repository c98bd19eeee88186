"""Takes a model through the passes, from its graphs to a program's bytes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .._engine.image import Image
from .._engine.module import NOISE_COUNT
from .emit import Routine, Tensor, Writer
from .graph import Graph, Input, Node, State, nodes_of
from .lower import lower
from .model import LOSS, PREDICTION, Model, key
from .schedule import schedule
from .shapes import dense_strides, elements
from .steps import Access, Buffer
from .storage import Storage


def build(
    model: Model, fewest_rows: tuple[int, int], threads: int, notes: Mapping[str, Any]
) -> Image:
    """`fewest_rows` are those for training and for evaluation."""
    graphs = model.training, model.evaluation, model.prediction
    storage = Storage(node for graph in graphs for node in nodes_of(graph.values()))
    states = [*model.states, Node(State(NOISE_COUNT, False, np.zeros((), np.int64)), (), ())]
    orders = {key(_name(node)): storage.order(node) for node in states}

    routines = []
    results = [_results(graph, orders) for graph in graphs]
    for graph, wanted, fewest in zip(graphs, results, (*fewest_rows, fewest_rows[1]), strict=True):
        buffers = {access.buffer for access in wanted.values() if access.buffer.region == "work"}
        loss = wanted[LOSS].buffer if LOSS in wanted else None
        steps = lower(graph, wanted, storage)
        layout = schedule(steps, buffers, loss if graph is model.training else None, threads)
        routines.append(Routine(layout, loss, fewest))

    tensors = [*map(_input, model.inputs), _output(model)]
    counts = model.counts | {NOISE_COUNT: 1}
    for node in states:
        name, buffer = _name(node), storage.access(node).buffer
        update = results[0][key(name)].buffer if buffer.dtype == "float32" else counts.get(name, 0)
        trained = isinstance(node.op, State) and node.op.trained
        role = "counter" if isinstance(update, int) else "weight" if trained else "buffer"
        tensors.append(
            Tensor(name, role, buffer.dtype, node.shape, orders[key(name)], buffer, update)
        )
    facts = {
        "identity": model.identity,
        "fixed rows": model.fixed_rows,
        "output dtype": model.prediction_dtype,
    }
    return Image(Writer(model.rows, tensors, routines).finish({**notes, **facts}))


def _name(state: Node) -> str:
    assert isinstance(state.op, State)
    return state.op.name


def _results(graph: Graph, orders: Mapping[str, tuple[int, ...]]) -> dict[str, Access]:
    """A gradient or a next value lies in the same order as its state."""
    return {
        name: Access(
            Buffer(
                elements(node.shape), "output" if name == PREDICTION else "work", layer=node.layer
            ),
            0,
            dense_strides(node.shape, orders.get(name)),
        )
        for name, node in graph.items()
    }


def _input(node: Node) -> Tensor:
    assert isinstance(node.op, Input)
    name = f"input {node.op.number}"
    return Tensor(name, "input", node.op.dtype, node.shape, tuple(range(node.rank)))


def _output(model: Model) -> Tensor:
    shape = model.prediction[PREDICTION].shape if model.prediction else ()
    return Tensor("output", "output", "float32", shape, tuple(range(len(shape))))
