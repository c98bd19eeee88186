"""Lower the traced graphs to a program in the layout of ExecuTorch's training extension."""

from typing import Any

from executorch.backends.xnnpack.partition import config
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import EdgeCompileConfig, ExecutorchBackendConfig, to_edge_transform_and_lower
from executorch.exir.passes import MemoryPlanningPass
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from ._names import BUFFER_NAMES, EVALUATE, TRAIN
from ._trace import Graph, Tensors

_DELEGATED = [
    *(config.AddmmConfig, config.MMConfig, config.BMMConfig, config.PermuteConfig),
    *(config.AddConfig, config.SubConfig, config.MulConfig),  # ExecuTorch's own broadcast slowly
]
_MAX_RANK = 6  # XNNPACK's, which its partitioner does not check


def _within_rank(base: Any) -> type:
    class Config(base):  # type: ignore[misc]
        def check_constraints(self, node: Any, ep: ExportedProgram) -> Any:
            return node.meta["val"].dim() <= _MAX_RANK and super().check_constraints(node, ep)

    return Config


def _adopt_inputs(program: ExportedProgram, parameters: Tensors, buffers: Tensors) -> None:
    """Now that the delegate has taken its share, make the leading inputs the program's own."""
    signature = program.graph_signature
    inputs = (spec for spec in signature.input_specs if spec.kind == InputKind.USER_INPUT)
    updates, gradients = signature.output_specs, signature.output_specs[-len(parameters) :]
    for tensors, input_kind, outputs, output_kind in (
        (parameters, InputKind.PARAMETER, gradients, OutputKind.GRADIENT_TO_PARAMETER),
        (buffers, InputKind.BUFFER, updates, OutputKind.BUFFER_MUTATION),
    ):
        for name, source, result in zip(tensors, inputs, outputs, strict=False):
            source.kind, source.target, source.persistent = input_kind, name, True
            result.kind, result.target = output_kind, name
        program.state_dict.update(tensors)


def lower(
    train: Graph, evaluate: Graph, parameters: Tensors, buffers: Tensors, xnnpack: bool
) -> Any:
    """The bytes of a .pte whose buffers have no values yet."""
    configs = list(map(_within_rank, _DELEGATED))
    partitioner = XnnpackPartitioner(configs, force_non_static_weights_for_f32_linear=True)
    edge = to_edge_transform_and_lower(
        {TRAIN: train.program, EVALUATE: evaluate.program},
        partitioner=[partitioner] if xnnpack else None,
        constant_methods={BUFFER_NAMES: list(buffers)} if buffers else None,
        compile_config=EdgeCompileConfig(_check_ir_validity=False),
    )
    _adopt_inputs(edge.exported_program(TRAIN), parameters, buffers)
    # Unplanned inputs let evaluation read the training method's weights where they lie.
    planners = {TRAIN: MemoryPlanningPass(), EVALUATE: MemoryPlanningPass(alloc_graph_input=False)}
    settings = ExecutorchBackendConfig(
        memory_planning_pass=planners, emit_mutable_buffer_names=True
    )
    return edge.to_executorch(settings).buffer
