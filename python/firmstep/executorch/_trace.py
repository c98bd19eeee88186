"""Trace a model into two pure graphs: one that trains and one that evaluates.

Both take whatever changes during training as inputs: the parameters, then the buffers that the
model updates, then the batch. A delegate therefore cannot keep a stale copy of any of them.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves

from .._base.errors import InvalidArgument
from .._tracing.capture import cause_of
from .._tracing.checkpoints import tracing_through_checkpoints
from .._tracing.layers import layer_of, refusal
from ._decompositions import decompositions
from ._random import COUNTER, PERIOD, CountedRandom

Tensors = dict[str, Tensor]
Forward = Callable[[Tensors, Sequence[Tensor]], Any]


@contextmanager
def unfused() -> Iterator[None]:
    """Keep attention and recurrent layers away from fused kernels that only PyTorch has."""
    with sdpa_kernel(SDPBackend.MATH), torch.backends.mkldnn.flags(False, None, None, None):
        yield


def run(forward: Forward, tensors: Tensors, batch: Sequence[Tensor]) -> list[Tensor]:
    """The model's tensor outputs, loss first. The buffers in `tensors` are updated."""
    named = dict(tensors)
    counter = named.pop(COUNTER, None)
    random = CountedRandom(torch.zeros(()) if counter is None else counter)
    with random, unfused():
        outputs = forward(named, [value.clone() for value in batch])  # it may write to them
    tensors.update(named)
    if random.draws:
        tensors[COUNTER] = torch.zeros(()) if counter is None else (counter + 1) % PERIOD
    return tensors_in(outputs)


def tensors_in(outputs: Any) -> list[Tensor]:
    return [output for output in tree_leaves(outputs) if isinstance(output, Tensor)]


def eager(model: nn.Module) -> Forward:
    def forward(tensors: Tensors, batch: Sequence[Tensor]) -> Any:
        with tracing_through_checkpoints():  # they would recompute with the model's own weights
            return torch.func.functional_call(model, tensors, tuple(batch))

    return forward


def _one_hot(labels: Tensor, classes: int) -> Tensor:
    """Traced as torch does it, a label out of range would give a row of zeros and no error."""
    return labels.new_zeros((*labels.shape, classes)).scatter(-1, labels[..., None], 1)


def _stays_finite(before: Tensors, after: Tensors) -> Tensor:
    """Whether no buffer has gained a NaN or an infinity."""
    old, new = (
        torch.cat([values[name].detach().flatten().float() for name in before]).isfinite()
        for values in (before, after)
    )
    return (new | ~old).all()


class _Replay(fx.Interpreter):
    """Runs a captured model under the tracer, noting the layer behind each operator recorded."""

    def __init__(self, program: ExportedProgram) -> None:
        super().__init__(program.graph_module)
        self.extra_traceback = False
        self._program = program
        self._labelled = 0
        self.layer = "the model"
        self.layers: dict[str, set[str]] = {}

    def forward(self, model: nn.Module) -> Forward:
        stored = {**self._program.constants, **self._program.state_dict}
        specs = [spec for spec in self._program.graph_signature.input_specs if spec.target]
        # A tied weight has several names, of which `tensors` holds the first.
        first = {
            id(value): name for name, value in (*model.named_parameters(), *model.named_buffers())
        }
        values: Any = {spec.target: stored[str(spec.target)] for spec in specs}
        names = [first.get(id(value), name) for name, value in values.items()]
        frozen = [value.detach().contiguous() for value in values.values()]
        return lambda tensors, batch: self.run(*map(tensors.get, names, frozen), *batch)

    def run_node(self, node: fx.Node) -> Any:
        self.enter(layer_of(node))
        result = super().run_node(node)
        for value in tensors_in(result):
            self._label_backward(value.grad_fn, self.layer)
        return result

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        return (_one_hot if target is torch.ops.aten.one_hot.default else target)(*args, **kwargs)

    def enter(self, layer: str) -> None:
        tracer: Any = get_proxy_mode().tracer  # type: ignore[union-attr]
        nodes = tracer.graph.nodes
        for _, node in zip(range(len(nodes) - self._labelled), reversed(nodes), strict=False):
            self.layers.setdefault(str(node.target).rpartition(".")[0], set()).add(self.layer)
        self._labelled, self.layer = len(nodes), layer

    def _label_backward(self, function: Any, layer: str) -> None:
        if function is not None and "layer" not in function.metadata:
            function.metadata["layer"] = layer
            function.register_prehook(lambda _: self.enter(layer))
            for earlier, _ in function.next_functions:
                self._label_backward(earlier, layer)


class Graph:
    """A traced graph. `layers` maps each operator, as in "aten.mm", to the layers that use it.

    In training it returns the buffers' new values, the model's outputs, then the gradients.
    """

    def __init__(
        self,
        model: nn.Module,
        captured: ExportedProgram,
        parameters: Tensors,
        buffers: Tensors,
        batch: Sequence[Tensor],
        *,
        training: bool,
        xnnpack: bool,
    ) -> None:
        replay = _Replay(captured)
        forward = replay.forward(model)
        names = [*parameters, *buffers]

        def function(*inputs: Tensor) -> list[Tensor]:
            given = dict(zip(names, inputs, strict=False))
            tensors = given | {name: given[name].clone() for name in buffers}
            outputs = run(forward, tensors, inputs[len(names) :])
            if training:
                usable = outputs[0].detach().isfinite().view(())
                outputs += torch.autograd.grad(outputs[0], [given[name] for name in parameters])
                replay.enter("the model")
                # One bad batch must not spoil running statistics for good.
                if before := {name: given[name] for name in buffers if name != COUNTER}:
                    usable = usable & _stays_finite(before, tensors)
                outputs[:0] = [
                    tensors[name] if name == COUNTER else tensors[name].where(usable, given[name])
                    for name in buffers
                ]
            return [output.detach().contiguous() for output in outputs]

        inputs = [value.detach().requires_grad_(training) for value in parameters.values()]
        inputs += [*buffers.values(), *batch]
        tracer = make_fx(function, decompositions(xnnpack), "fake", _allow_non_fake_inputs=True)
        try:
            # Otherwise the gradient of a write through a view depends on strides.
            with torch.autograd.grad_mode._force_original_view_tracking(True):
                traced = tracer(*inputs)
        except Exception as error:
            raise InvalidArgument(refusal(replay.layer, cause_of(error))) from error
        traced.graph.eliminate_dead_code()
        traced.recompile()
        self.program = torch.export.export(traced, tuple(value.detach() for value in inputs))
        self.layers = replay.layers
