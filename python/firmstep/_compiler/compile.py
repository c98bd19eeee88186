"""`firmstep.compile`: from a model and an example batch to a checked program."""

import os
from collections.abc import Sequence
from typing import Any

from .._base.arguments import at_least, choose
from .._base.budget import parse_budget
from .._base.data import as_numbers
from .._base.errors import InvalidArgument
from .._base.tensors import Array
from .._engine.plan import optimizer_plan
from .._engine.program import Program
from ..lowlevel import lib
from .build import build
from .graph import Noise, nodes_of
from .model import Model, build_model, with_rows
from .trace import FrontEnd

_THREADS = 8  # to plan for, unless the user says; the machine that compiles must not matter


def compile(
    model: Any,
    example_inputs: Any,
    *,
    loss: str | None = None,
    train: Sequence[str] | None = None,
    freeze: Sequence[str] = (),
    budget: int | str | None = None,
    frozen_dtype: str | None = None,
    optimizer: str = "adamw",
    threads: int | None = None,
    **settings: Any,
) -> Program:
    """Compiles a model's forward and backward passes into a program that trains in one arena.

    Args:
        model: A `torch.nn.Module`, or the path of an ONNX file. It is left as it is.
        example_inputs: One batch, with the targets last. A step takes at most as many rows.
            A dict passes its arrays to the model by name, and later batches keep its order.
        loss: None if the model's first output is its loss. Or "cross_entropy",
            "binary_cross_entropy" (both from logits), "mse" or "l1", of its output and the targets.
        train, freeze: Patterns of parameter names. By default, what requires a gradient is trained,
            or an ONNX model's weights and biases.
        budget: A hard cap on the arena, in bytes or as text. None gives the fastest plan.
        frozen_dtype: "int8" stores large frozen weights in a byte each, with a scale for each
            channel. None keeps their values exactly, in bfloat16 wherever that holds them.
        optimizer, settings: As for `firmstep.plan`: `state_dtype`, `accumulate`, `amsgrad` and
            `momentum` change the size. They become the defaults of `program.session`.
        threads: How many to leave room for. A session may use more or fewer, with the same bits.
    """
    notes: dict[str, Any] = {
        "settings": _checked_settings({"optimizer": optimizer, **settings}),
        "budget": None if budget is None else parse_budget(budget),
        "loss": loss,
    }
    threads = _THREADS if threads is None else at_least(1, "threads", threads)
    rounded = choose("frozen_dtype", frozen_dtype or "float32", {"float32": False, "int8": True})
    keywords, batch = _example(example_inputs)
    front = _front_end(model, loss, train, freeze, keywords)
    graphs = build_model(front, batch, rounded)
    source = getattr(front, "file", None)  # an ONNX model, which a session can write back
    if source:
        notes["onnx source"] = source.fingerprint(graphs.state_names)
        notes |= getattr(front, "notes", {})
    program = Program(build(graphs, _fewest_rows(front, graphs, batch), threads, notes))
    program.image.source = source
    if not rounded:
        _compare_with_source(program, front, graphs, batch)
    return program


def _checked_settings(settings: dict[str, Any]) -> dict[str, Any]:
    optimizer_plan({"any": (1,)}, settings)
    for name, value in settings.items():
        if not isinstance(value, str | int | float | tuple):
            raise InvalidArgument(f"{name} is not stored in a program; give it to program.session")
    return settings


def _example(given: Any) -> tuple[list[str] | None, list[Array]]:
    keywords = list(given.keys()) if hasattr(given, "keys") else None
    values = given.values() if keywords else given if isinstance(given, tuple | list) else [given]
    batch = [as_numbers(value, f"input {number}") for number, value in enumerate(values)]
    if not 0 < len(batch) <= lib.FSTEP_MAX_INPUTS:
        raise InvalidArgument(f"a batch has 1 to {lib.FSTEP_MAX_INPUTS} arrays, not {len(batch)}")
    for number, array in enumerate(batch):
        if not array.size:
            raise InvalidArgument(f"input {number} of the example is empty")
    return keywords, batch


def _front_end(model: Any, *options: Any) -> FrontEnd:
    if isinstance(model, str | os.PathLike):
        from .from_onnx import OnnxModel

        return OnnxModel(model, *options)
    if not any(kind.__module__ == "torch.nn.modules.module" for kind in type(model).__mro__):
        raise InvalidArgument(
            f"model must be a torch.nn.Module or an ONNX file's path, not a {type(model).__name__}"
        )
    from .from_torch import TorchModel

    return TorchModel(model, *options)


def _fewest_rows(front: FrontEnd, model: Model, batch: Sequence[Array]) -> tuple[int, int]:
    """One row is enough unless the model itself refuses it, as batch norm does in training."""
    if model.fixed_rows or model.rows == 1:
        return model.rows, model.rows
    losses = [front.own_loss(with_rows(batch, 1), training) for training in (True, False)]
    return 2 if losses[0] is None else 1, 2 if losses[1] is None else 1


def _compare_with_source(
    program: Program, front: FrontEnd, model: Model, batch: Sequence[Array]
) -> None:
    """A net for what tracing cannot see, such as a branch that is taken only for a single row."""
    module = program.session(threads=1, budget=1 << 62).module
    routines = program.image.header.routines
    for training, graph in ((False, model.evaluation), (True, model.training)):
        if any(isinstance(node.op, Noise) for node in nodes_of(graph.values())):
            continue
        fewest = routines[lib.FSTEP_TRAINING if training else lib.FSTEP_EVALUATION].fewest_rows
        for rows in {fewest} - {model.rows} if training else {fewest, model.rows}:
            some = with_rows(batch, rows) if rows != model.rows else batch
            ours = module.forward_backward(*some)[0] if training else module.evaluate(*some)
            theirs = front.own_loss(some, training)
            if theirs is not None and abs(ours - theirs) > 1e-2 * abs(theirs) + 1e-4:
                raise InvalidArgument(
                    f"cannot compile the model: on {rows} of the example's rows its loss is "
                    f"{theirs:.6g}, but that of its graph is {ours:.6g}. Does it treat that number "
                    "of rows specially, or compute something outside its graph?"
                )
