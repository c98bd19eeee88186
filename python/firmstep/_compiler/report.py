"""Says what a plan does with its memory, and what to change when a budget is too small."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from .._base.errors import MemoryAllocationFailed
from .._base.sizes import format_shortfall, format_size
from .._engine.plan import ProgramPlan
from .._optimizer.plan import choices
from .emit import Tensor
from .graph import State, nodes_of
from .memory import Layout
from .model import Model
from .place import live_sizes
from .shapes import elements, most
from .steps import Buffer
from .timing import cycles


def report(model: Model, tensors: Sequence[Tensor], layout: Layout) -> dict[str, Any]:
    """The facts that a program keeps for its printed plan and its picture. Sizes are in floats."""
    gradients = {tensor.update for tensor in tensors if tensor.role == "weight"}
    blocks = layout.blocks
    peak = int(live_sizes(list(blocks.values())).argmax())
    at_peak: Counter[str] = Counter()
    per_row = 0
    for owner, block in blocks.items():
        if not block.first <= peak <= block.last or owner in gradients:
            continue
        at_peak[_layer_of(owner, layout)] += block.size
        per_row += block.size * (isinstance(owner, Buffer) and owner.per_row)

    steps = [member.step for stage in layout.stages for member in stage.members]
    repeated = sum(cycles(step) for step in steps if step.repeats)
    dear = (step.layer for step in steps if step.repeats and step.kernel != "map")
    sliced = [
        local.capacity < most(stage.extent)
        for stage, local in zip(layout.stages, layout.local_memory, strict=True)
        if local.size
    ]
    heirs = {first for heir, first in layout.heirs.items() if heir in gradients} | gradients

    def kind_of(owner: Buffer | int) -> str:
        if isinstance(owner, int):
            return "slices"
        return "gradients" if owner in heirs else "activations"

    return {
        "rows": model.rows,
        "weights by layer": _weights_by_layer(model),
        "activations by layer": dict(at_peak),
        "activations that follow the rows": per_row,
        "recomputed layers": list(dict.fromkeys(dear)),
        "extra work": round(repeated / max(1, sum(map(cycles, steps)) - repeated), 3),
        "runs in slices": any(sliced),
        "stage times": [round(stage.cycles) for stage in layout.stages],
        "blocks": [
            (kind_of(owner), layout.offsets[owner], *block, _layer_of(owner, layout))
            for owner, block in blocks.items()
            if block.size * 1000 >= layout.size  # no picture would show a smaller one
        ],
    }


def _layer_of(owner: Buffer | int, layout: Layout) -> str:
    """A stage's local memory counts for the layer that has the most of it."""
    buffers = [owner] if isinstance(owner, Buffer) else layout.local_memory[owner].offsets
    return max(buffers, key=lambda buffer: buffer.size).layer


def _weights_by_layer(model: Model) -> dict[str, int]:
    """A weight belongs to the first layer that reads it."""
    layers: Counter[str] = Counter()
    seen = set()
    for node in nodes_of(model.training.values()):
        for x in node.inputs:
            if isinstance(x.op, State) and x.op.trained and x.op not in seen:
                seen.add(x.op)
                layers[node.layer] += elements(x.shape)
    return dict(layers)


def does_not_fit(
    outline: ProgramPlan, facts: Mapping[str, Any], required: int, budget: int
) -> MemoryAllocationFailed:
    """`outline` is right about all but the activations."""
    needed, has = format_shortfall(required, budget)
    optimizer, excess = outline.optimizer, required - budget
    parts = {name: outline.parts.get(name, 0) for name in ("weights", "gradients", "moments")}
    parts["activations and the rest"] = required - sum(parts.values())
    shares = ", ".join(f"{name} {format_size(nbytes)}" for name, nbytes in parts.items() if nbytes)
    message = f"the smallest plan needs {needed} ({shares}), but the budget is {has}"
    if layers := facts["activations by layer"]:
        largest = max(layers, key=layers.get)
        message += (
            f". Of the activations, {largest} has the most, {format_size(4 * layers[largest])}"
        )

    alone = replace(optimizer, nbytes=optimizer.nbytes - optimizer.accumulation_bytes)
    others = required - alone.nbytes
    advice = [
        f"{how} ({format_size(others + nbytes)})"
        for how, nbytes in choices(alone).items()
        if others + nbytes <= budget
    ]
    row_bytes = 4 * facts["activations that follow the rows"] / facts["rows"]
    if row_bytes and (rows := int(facts["rows"] - excess / row_bytes)) >= 1:
        advice.append(f"a batch of about {rows} row{'s' * (rows > 1)}")
    # Gradients do not count, since they share their memory with activations.
    if excess < (held := parts["weights"] + parts["moments"]):
        weights = int(optimizer.weights * (1 - excess / held))
        advice.append(f"training about {weights:,} of the {optimizer.weights:,} weights, by train=")
    if not advice:
        advice.append("no single change; try a smaller batch with fewer trained layers")
    return MemoryAllocationFailed(
        f"{message}. What would fit: {'; '.join(advice)}", required, budget
    )
