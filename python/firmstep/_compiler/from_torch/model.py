"""A torch module with its loss, as the compiler sees it."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional as F

from ..._base.errors import InvalidArgument
from ..._base.tensors import Array
from ..._tracing.layers import blaming_a_layer, describe, refusal
from ..graph import Input, Node, in_layer
from ..layers.losses import check_targets, class_axis
from ..limits import within_limits
from ..primitives.movement import reshape
from ..trace import INPUT_DTYPES, Trace
from .memory import Memory
from .sandbox import Sandbox
from .tracer import Tracer, tensors_in
from .weights import Weights, dtype_name


@dataclass(frozen=True)
class _Pass:
    memory: Memory
    loss: Node
    value: float  # of the loss, as torch computed it
    prediction: Node | None
    prediction_dtype: str
    updates: dict[str, Node]
    counts: dict[str, int]


class TorchModel:
    """The front end for a module. `keywords` passes the batch by name, not by position."""

    def __init__(
        self,
        model: nn.Module,
        loss: str | None = None,
        train: Sequence[str] | None = None,
        freeze: Sequence[str] = (),
        keywords: Sequence[str] | None = None,
    ) -> None:
        for path, layer in model.named_modules():
            if isinstance(layer, torch.jit.ScriptModule):
                cause = "it is TorchScript; give the module that it was made from"
                raise InvalidArgument(refusal(describe(path, type(layer).__name__), cause))
        self._model, self._loss, self._keywords = model, loss, keywords
        self._weights = Weights(model, train or (), freeze)
        self._root = describe("", type(model).__name__)
        self._knows_buffers = False

    def trace(self, batch: Sequence[Array]) -> Trace:
        weights = self._weights
        inputs = tuple(
            Node(Input(number, dtype_name(tensor.dtype)), (), tuple(tensor.shape))
            for number, tensor in enumerate(_tensors(batch))
        )
        if not self._knows_buffers:
            self._find_updated_buffers(batch, inputs)
        with Sandbox(self._model, weights, training=True) as sandbox:
            training = self._pass(sandbox, batch, inputs)
        with Sandbox(self._model, weights, training=False) as sandbox:
            evaluation = self._pass(sandbox, batch, inputs)
        if not training.memory.has_gradient(training.loss):
            raise InvalidArgument("the loss depends on no parameter that is trained")
        return Trace(
            inputs,
            tuple(map(weights.state, weights.changing)),
            training.loss,
            training.updates,
            training.counts,
            evaluation.loss,
            evaluation.prediction,
            evaluation.prediction_dtype,
        )

    def own_loss(self, batch: Sequence[Array], training: bool) -> float | None:
        saving_nothing = saved_tensors_hooks(lambda _: None, torch.as_tensor)
        with Sandbox(self._model, self._weights, training), torch.enable_grad(), saving_nothing:
            try:
                return self._forward(_tensors(batch))[0].item()
            except Exception:
                return None

    def _find_updated_buffers(self, batch: Sequence[Array], inputs: Sequence[Node]) -> None:
        """It also refuses a model that keeps anything else from one call to the next.

        For that the model runs twice, with its buffers reset, and must give the same loss.
        """
        with Sandbox(self._model, self._weights, training=True) as sandbox:
            first = self._pass(sandbox, batch, inputs)
            sandbox.start_again(first.memory.is_live)
            second = self._pass(sandbox, batch, inputs)
            remembered = sandbox.changing_numbers()
            if not np.isclose(first.value, second.value, 1e-6, 0, equal_nan=True):
                remembered = sandbox.changed_attributes() or ["something"]
        if remembered:
            cause = (
                f"it keeps {remembered[0]} from one call to the next, or has a random generator of "
                "its own; keep what must last in a registered buffer, and use torch.rand"
            )
            raise InvalidArgument(refusal(self._root, cause))
        self._weights.updated |= {*first.updates, *second.updates}
        self._knows_buffers = True

    def _pass(self, sandbox: Sandbox, batch: Sequence[Array], inputs: Sequence[Node]) -> _Pass:
        weights, memory = self._weights, Memory(self._weights)
        states = {name: weights.state(name) for name in weights.changing}
        stored = weights.parameters | sandbox.buffers()
        blocks = {name: memory.add_stored(name, t, states.get(name)) for name, t in stored.items()}
        tensors = _tensors(batch)
        for tensor, node in zip(tensors, inputs, strict=True):
            memory.add_new(tensor, node)
        tracer = Tracer(self._model, memory, [*filter(weights.is_counter, states)])
        with tracer.watching(), within_limits(math.prod(batch[0].shape[:1])):
            loss, prediction = self._forward(tensors)
        with blaming_a_layer(self._model), in_layer(self._root):
            sandbox.refuse_new_tensors()
            updates = {
                name: memory.contents(blocks[name])
                if tensor is stored[name]
                else memory.read(tensor)
                for name, tensor in sandbox.buffers().items()
                if (blocks[name].written or tensor is not stored[name] or name in states)
                and name not in tracer.counts
            }
            return _Pass(
                memory,
                reshape(memory.read(loss), ()),
                float(loss),
                None if prediction is None else memory.read(prediction),
                dtype_name(torch.float32 if prediction is None else prediction.dtype),
                updates,
                dict(tracer.counts),
            )

    def _forward(self, batch: list[Tensor]) -> tuple[Tensor, Tensor | None]:
        """The loss, and the first other output."""
        given = batch[:-1] if self._loss else batch
        if not given:
            raise InvalidArgument("the batch needs the model's inputs, and then any targets")
        named = dict(zip(self._keywords or (), given, strict=False))
        result = self._model(**named) if named else self._model(*given)
        if dataclasses.is_dataclass(result) and not isinstance(result, Mapping):
            result = vars(result)
        if isinstance(result, Mapping) and not self._loss:
            result = {"loss": None, **result}  # wherever that is, it comes first
        if not (outputs := tensors_in(result)):
            raise InvalidArgument(f"it returns a {type(result).__name__}, with no tensor in it")
        if self._loss:
            return _named_loss(self._loss, outputs[0], batch[-1]), outputs[0]
        if math.prod(outputs[0].shape) != 1 or not outputs[0].is_floating_point():
            raise InvalidArgument(
                f"its first output is {dtype_name(outputs[0].dtype)} of shape "
                f"{tuple(outputs[0].shape)}, which is no loss; return one number, or give loss="
            )
        return outputs[0], outputs[1] if outputs[1:] else None


def _named_loss(name: str, output: Tensor, target: Tensor) -> Tensor:
    shapes = tuple(output.shape), tuple(target.shape)
    if name != "cross_entropy":
        check_targets(name, *shapes)
        losses: dict[str, Any] = {"mse": F.mse_loss, "l1": F.l1_loss}
        loss: Tensor = losses.get(name, F.binary_cross_entropy_with_logits)(
            output, target.reshape(output.shape).float()
        )
        return loss
    axis = class_axis(*shapes, are_labels=not target.is_floating_point()) % output.ndim
    logits = output.movedim(axis, 1)
    if not target.is_floating_point():
        target = target.reshape(logits.shape[:1] + logits.shape[2:]).long()
        if axis > 1:  # so that a budget can slice by token
            logits, target = logits.movedim(1, -1).flatten(0, -2), target.flatten()
    return F.cross_entropy(logits, target)


def _tensors(batch: Sequence[Array]) -> list[Tensor]:
    """Row-major copies, because a model may write to its inputs."""
    tensors = []
    for number, array in enumerate(batch):
        dtype = "float32" if array.dtype == np.float64 else array.dtype.name
        if dtype not in INPUT_DTYPES:
            raise InvalidArgument(
                f"input {number} is {dtype}; use one of {', '.join(INPUT_DTYPES)}"
            )
        tensors.append(torch.from_numpy(np.array(array, dtype, order="C")))
    return tensors
