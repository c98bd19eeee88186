"""Runs a front end on a few batches, and gathers its traces into one description of the model."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

from .._base.errors import InvalidArgument
from .._base.tensors import Array
from .frozen import quantise
from .gradients import gradients
from .graph import Constant, Graph, Node, State, describe, nodes_of, rewrite
from .primitives.statistics import group_norm_by_channels
from .rows import FixedRows, follow_rows
from .simplify import contract, expand, simplify, without_detach
from .trace import FrontEnd, Trace

LOSS, PREDICTION = "loss", "prediction"


@dataclass(frozen=True)
class Model:
    """Graphs whose every operation has a kernel.

    That for training gives the loss, and under each state's `key` its gradient or next value.
    """

    rows: int
    fixed_rows: str | None
    """The layer that works only with the example's number of rows, if there is one."""
    inputs: list[Node]
    states: list[Node]
    counts: dict[str, int]
    training: Graph
    evaluation: Graph
    prediction: Graph
    prediction_dtype: str
    identity: int
    """A checksum of the forward pass and the frozen weights. Stored checkpoints hold it, so a
    faster way to do a layer belongs in a pass that runs after it is taken."""

    @property
    def state_names(self) -> set[str]:
        return {node.op.name for node in self.states if isinstance(node.op, State)}


def key(name: str) -> str:
    return f"state {name}"


def with_rows(batch: Sequence[Array], rows: int) -> list[Array]:
    """The batch, cut short or repeated. An array of another length, such as a mask, stays."""
    given = batch[0].shape[:1]
    return [x.take(range(rows), 0, mode="wrap") if x.shape[:1] == given else x for x in batch]


def _as_graph(trace: Trace) -> dict[str, Node]:
    graph = {f"input {number}": node for number, node in enumerate(trace.inputs)}
    graph |= {LOSS: trace.loss, "evaluation": trace.evaluation_loss}
    graph |= {key(name): node for name, node in trace.updates.items()}
    return graph | ({PREDICTION: trace.prediction} if trace.prediction else {})


def _for_any_rows(front: FrontEnd, batch: Sequence[Array], graph: Graph) -> dict[str, Node]:
    """Two numbers of rows show how a size follows the batch, and a third confirms it."""
    graphs = {len(batch[0]): graph}
    for rows in [n for n in (2, 3, 4) if n not in graphs][:2]:
        try:
            graphs[rows] = _as_graph(front.trace(with_rows(batch, rows)))
        except InvalidArgument:
            raise FixedRows("the model") from None
    return follow_rows(graphs)


def build_model(front: FrontEnd, batch: Sequence[Array], int8_frozen: bool) -> Model:
    trace = front.trace(batch)
    graph, rows, fixed_rows = _as_graph(trace), math.prod(batch[0].shape[:1]), None
    if rows > 1:
        try:
            graph = _for_any_rows(front, batch, graph)
        except FixedRows as cause:
            fixed_rows = str(cause)
    graph = simplify(graph)
    if int8_frozen:
        graph = simplify(quantise(graph))
    identity = _checksum({LOSS: graph[LOSS]})
    graph = rewrite(graph, group_norm_by_channels)
    found = gradients(graph[LOSS])
    if not found:
        raise InvalidArgument("the loss depends on no weight that is trained")

    # As in torch, a weight without a gradient is left alone. Here that makes it a constant.
    states = {node.op.name: node for node in trace.states if isinstance(node.op, State)}
    idle = {
        node.op: Constant(node.op.values)
        for name, node in states.items()
        if isinstance(node.op, State) and node.op.trained and name not in found
    }

    def finish(results: Graph) -> Graph:
        settled = rewrite(results, lambda x: Node(idle[x.op], (), x.shape) if x.op in idle else x)
        return contract(expand(without_detach(settled)))

    updates = {key(name): graph[key(name)] for name in trace.updates}
    return Model(
        rows=rows,
        fixed_rows=fixed_rows,
        inputs=[graph[f"input {number}"] for number in range(len(batch))],
        states=[node for node in states.values() if node.op not in idle],
        counts=trace.counts,
        training=finish({LOSS: graph[LOSS], **updates, **{key(n): g for n, g in found.items()}}),
        evaluation=finish({LOSS: graph["evaluation"]}),
        prediction=finish({PREDICTION: graph[PREDICTION]} if PREDICTION in graph else {}),
        prediction_dtype=trace.prediction_dtype,
        identity=identity,
    )


def _checksum(graph: Graph) -> int:
    checksum = zlib.crc32(describe(graph).encode())
    for node in nodes_of(graph.values()):
        if isinstance(node.op, Constant):
            checksum = zlib.crc32(node.op.values.ravel().data, checksum)
    return checksum
