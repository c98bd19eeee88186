"""Takes a model through the passes, from its graphs to a program's bytes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .._base.errors import InvalidArgument, InvalidExternalData
from .._engine.image import Image
from .._engine.module import NOISE_COUNT
from .._engine.plan import plan_of
from .emit import Routine, Tensor, Writer
from .graph import Graph, Input, Node, State, nodes_of
from .lower import lower
from .memory import Layout
from .model import LOSS, PREDICTION, Model, key
from .report import does_not_fit, report
from .schedule import Scheduler
from .shapes import Ints, dense_strides, elements
from .steps import Access, Buffer
from .storage import Storage
from .timing import is_faster_alone

_THREADS = 8  # to plan for, unless the user says; the machine that compiles must not matter
_MOST_WORK = (1 << 29) - 2  # floats
_LIMITS = (
    "gradients and activations may take 2 GiB together, as may any one tensor, an axis that is "
    "indexed or sliced may have 2^24 elements, and a step may do 2^48 operations, 2^44 of them "
    "in one layer. Try a smaller batch, or fewer trained layers"
)


def build(
    model: Model, fewest_rows: tuple[int, int], threads: int | None, notes: Mapping[str, Any]
) -> Image:
    """`fewest_rows` are for training and for evaluation. `notes` has the budget and settings."""
    graphs = model.training, model.evaluation, model.prediction
    storage = Storage(node for graph in graphs for node in nodes_of(graph.values()))
    states = [*model.states, Node(State(NOISE_COUNT, False, np.zeros((), np.int64)), (), ())]
    orders = {key(_name(node)): storage.order(node) for node in states}
    results = [_results(graph, orders) for graph in graphs]
    losses = [wanted[LOSS].buffer if LOSS in wanted else None for wanted in results]
    tensors = [*map(_input, model.inputs), _output(model)]
    tensors += [_state(node, storage, results[0], model.counts) for node in states]
    lowered = [lower(graph, wanted, storage) for graph, wanted in zip(graphs, results, strict=True)]
    weights = sum(elements(tensor.shape) for tensor in tensors if tensor.role == "weight")
    alone = threads is None and is_faster_alone(lowered[0], weights)
    notes = {
        **notes,
        "trains on one thread": alone,
        "identity": model.identity,
        "fixed rows": model.fixed_rows,
        "output dtype": model.prediction_dtype,
    }

    def write(layouts: Sequence[Layout], more_notes: Mapping[str, Any]) -> Image:
        rows, threaded = (*fewest_rows, fewest_rows[1]), (not alone, True, True)
        routines = list(map(Routine, layouts, losses, rows, threaded))
        try:
            return Image(Writer(model.rows, tensors, routines).finish({**notes, **more_notes}))
        except (InvalidExternalData, OverflowError):
            raise InvalidArgument(f"the model is too large to compile: {_LIMITS}") from None

    # A program without code shows what everything but the work memory takes.
    room = 2 * max(access.buffer.size for access in results[0].values())
    outline = plan_of(write([Layout([], [], {}, {}, 1, defaultdict(int), room)] * 3, {}))
    fixed_bytes, budget = outline.nbytes - 4 * room, notes["budget"]
    limit = None if budget is None else min(max(0, budget - fixed_bytes) // 8 * 2, _MOST_WORK)

    layouts: list[Layout] = []
    for graph, steps, wanted, loss in zip(graphs, lowered, results, losses, strict=True):
        kept = [access.buffer for access in wanted.values() if access.buffer.region == "work"]
        workers = 1 if alone and not layouts else threads or _THREADS
        scheduler = Scheduler(steps, dict.fromkeys(kept), None if layouts else loss, workers)
        if graph is model.prediction and budget is not None:  # a predictor has an arena of its own
            limit = layouts[0].size // 4
        layout = scheduler.schedule(limit)
        layouts.append(layout if layout.size <= _MOST_WORK else scheduler.schedule(_MOST_WORK))
        # The routines take turns in one memory, so the others may use all that training does.
        limit = max(layout.size for layout in layouts)

    facts = report(model, tensors, layouts[0])
    required = fixed_bytes + 4 * max(layout.size for layout in layouts)
    if budget is not None and required > budget:
        raise does_not_fit(outline, facts, required, budget)
    return write(layouts, {"plan": facts})


def _name(state: Node) -> str:
    assert isinstance(state.op, State)
    return state.op.name


def _results(graph: Graph, orders: Mapping[str, Ints]) -> dict[str, Access]:
    """A gradient or a next value lies in the same order as its state."""
    results = {}
    for name, node in graph.items():
        region = "output" if name == PREDICTION else "work"
        buffer = Buffer(elements(node.shape), region, layer=node.layer)
        results[name] = Access(buffer, 0, dense_strides(node.shape, orders.get(name)))
    return results


def _input(node: Node) -> Tensor:
    assert isinstance(node.op, Input)
    name = f"input {node.op.number}"
    return Tensor(name, "input", node.op.dtype, node.shape, tuple(range(node.rank)))


def _output(model: Model) -> Tensor:
    shape = model.prediction[PREDICTION].shape if model.prediction else ()
    return Tensor("output", "output", "float32", shape, tuple(range(len(shape))))


def _state(
    node: Node, storage: Storage, results: Mapping[str, Access], counts: Mapping[str, int]
) -> Tensor:
    name, buffer = _name(node), storage.access(node).buffer
    update: Buffer | int
    if buffer.dtype == "int64":
        role, update = "counter", 1 if name == NOISE_COUNT else counts.get(name, 0)
    else:
        trained = isinstance(node.op, State) and node.op.trained
        role, update = "weight" if trained else "buffer", results[key(name)].buffer
    return Tensor(name, role, buffer.dtype, node.shape, storage.order(node), buffer, update)
