"""Captures a model's forward pass with torch.export, for ExecuTorch."""

import io
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import DataDependentOutputException
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, free_unbacked_symbols
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_leaves

from .._base.errors import InvalidArgument
from .checkpoints import tracing_through_checkpoints
from .layers import (
    CUMULATIVE_AVERAGE,
    PACKED_SEQUENCE,
    SHAPE_FROM_DATA,
    VALUE_FROM_DATA,
    blaming_a_layer,
    layer_of,
    refusal,
)


def example_batch(example_inputs: Any) -> list[Tensor]:
    """Row-major copies of one array or tensor, or of a tuple of them."""
    inputs = example_inputs if isinstance(example_inputs, tuple | list) else [example_inputs]
    try:
        return [torch.as_tensor(value).detach().contiguous().clone() for value in inputs]
    except (RuntimeError, TypeError, ValueError) as error:
        raise InvalidArgument(f"example_inputs must be a tuple of tensors: {error}") from error


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """`model.eval()`, with each layer's own mode put back afterwards."""
    modes = {layer: layer.training for layer in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for layer, training in modes.items():
            layer.training = training


def capture(model: nn.Module, batch: Sequence[Tensor]) -> ExportedProgram:
    """The graph for batches like this one, or InvalidArgument that names the layer at fault.

    It drops hooks and custom backwards in silence, so call `guarded_forward` first.
    """
    printed = io.StringIO()  # held back, because on a failure torch prints all that it has traced
    with blaming_a_layer(model, cause_of), tracing_through_checkpoints(), redirect_stderr(printed):
        program = torch.export.export(model, tuple(value.clone() for value in batch))
    sys.stderr.write(printed.getvalue())
    _refuse_shapes_from_data(program)
    _refuse_stale_copies(model, program)
    return program


def cause_of(error: Exception, layer: nn.Module | None = None) -> str:
    """Why tracing failed. The tracer's own words are about its symbols and its fake tensors."""
    reads_a_value = isinstance(error, GuardOnDataDependentSymNode | DataDependentOutputException)
    if not (reads_a_value or "FakeTensor" in str(error) or ".numpy() is not" in str(error)):
        return str(error)
    if isinstance(layer, nn.modules.batchnorm._BatchNorm) and layer.momentum is None:
        return CUMULATIVE_AVERAGE
    if any(
        _handles_a_packed_sequence(frame) for frame, _ in traceback.walk_tb(error.__traceback__)
    ):
        return PACKED_SEQUENCE
    return VALUE_FROM_DATA


def _handles_a_packed_sequence(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == PackedSequence.__module__ or any(
        type(value) is PackedSequence for value in frame.f_locals.values()
    )


def _refuse_shapes_from_data(program: ExportedProgram) -> None:
    for node in program.graph.nodes:
        results = [v for v in tree_leaves(node.meta.get("val")) if isinstance(v, Tensor)]
        if any(free_unbacked_symbols(result.shape) for result in results):
            packs = node.target is torch.ops.aten._pack_padded_sequence.default
            cause = PACKED_SEQUENCE if packs else SHAPE_FROM_DATA
            raise InvalidArgument(refusal(layer_of(node), cause))


def _refuse_stale_copies(model: nn.Module, program: ExportedProgram) -> None:
    """A view of a weight, made once in `__init__`, follows the weight. A graph's copy would not."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    stored = {**program.constants, **program.state_dict}
    for node, spec in zip(program.graph.nodes, program.graph_signature.input_specs, strict=False):
        value = stored.get(spec.target or "")
        if node.users and any(_is_view_of(parameter, value) for parameter in trained):
            cause = f"'{spec.target}' is a view of a parameter; make it inside forward"
            raise InvalidArgument(refusal(layer_of(next(iter(node.users))), cause))


def _is_view_of(parameter: Tensor, value: object) -> bool:
    if value is parameter or not isinstance(value, Tensor) or value.layout != torch.strided:
        return False
    return 0 <= value.data_ptr() - parameter.data_ptr() < parameter.nbytes


def updated_buffers(model: nn.Module, program: ExportedProgram) -> dict[str, Tensor]:
    """Copies of the buffers that the captured model writes to."""
    buffers = dict(model.named_buffers())
    if not buffers:
        return {}
    instance_norm = torch.ops.aten.instance_norm.default  # whose schema hides that it writes
    table = {instance_norm: torch.export.default_decompositions()[instance_norm]}
    with blaming_a_layer(model, cause_of):
        functional = program.run_decompositions(table)
    names = functional.graph_signature.buffers_to_mutate.values()
    updated = {id(model.get_buffer(name)) for name in names}
    return {name: value.clone() for name, value in buffers.items() if id(value) in updated}
