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
from .layers.losses import NAMED_LOSSES
from .limits import refusing_deep_chains
from .model import build_model
from .source_checks import confirm, fewest_rows
from .trace import FrontEnd


@refusing_deep_chains()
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
            None is 8, except that a small model with small batches trains on one.
    """
    notes: dict[str, Any] = {
        "settings": _checked_settings({"optimizer": optimizer, **settings}),
        "budget": None if budget is None else parse_budget(budget),
        "loss": loss,
    }
    threads = None if threads is None else at_least(1, "threads", threads)
    rounded = choose("frozen_dtype", frozen_dtype or "float32", {"float32": False, "int8": True})
    keywords, batch = _example(example_inputs)
    if loss is not None and loss not in NAMED_LOSSES:
        raise InvalidArgument(f"loss must be None or one of {NAMED_LOSSES}, not {loss!r}")
    if train is not None and not train:
        raise InvalidArgument("train= holds no pattern, so nothing would be trained")
    patterns = ([given] if isinstance(given, str) else given for given in (train, freeze))
    front = _front_end(model, loss, *patterns, keywords)
    graphs = build_model(front, batch, rounded)
    source = getattr(front, "file", None)  # an ONNX model, which a session can write back
    if source:
        notes["onnx source"] = source.fingerprint(graphs.state_names)
        notes |= getattr(front, "notes", {})
    fewest = fewest_rows(front, graphs, batch)
    program = Program(build(graphs, fewest, threads, notes))
    if not rounded and (confirmed := confirm(program, front, graphs, batch, fewest)) != fewest:
        program = Program(build(graphs, confirmed, threads, notes))
    program.image.source = source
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
