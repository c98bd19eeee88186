"""An ONNX file with its loss, as the compiler sees it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._base.data import as_input_of
from ..._base.errors import InvalidArgument
from ..._base.files import FilePath
from ..._base.tensors import Array
from ..._formats.onnx_file import OnnxFile
from ..._formats.schema import KEY, Schema
from ..graph import Input, Node, in_layer
from ..shapes import full
from ..simplify import evaluate
from ..trace import Trace
from .interface import Signature, check_fits, signature_of
from .losses import holds_probabilities, named_loss, own_loss
from .trained import choose_trained
from .translate import Translator


class OnnxModel:
    """The front end for a file. `keywords` matches the batch to its inputs by name.

    An inference graph has no training mode, so one pass serves for training and evaluation.
    """

    def __init__(
        self,
        path: FilePath,
        loss: str | None = None,
        train: Sequence[str] | None = None,
        freeze: Sequence[str] = (),
        keywords: Sequence[str] | None = None,
    ) -> None:
        self.file, self._loss = OnnxFile(path), loss
        self._inputs, outputs, classes = signature_of(self.file)
        schema = Schema.parse(self.file.metadata.get(KEY), self.file.path)
        if classes and not schema.classes:
            schema = schema._replace(classes=list(map(str, classes)))
        #: For the program, so that its answers can be given in the user's words.
        self.notes: dict[str, Any] = {KEY: schema.text()} if any(schema) else {}
        self._outputs = [port.name for port in outputs[: 1 if loss else 2]]
        self._translator = Translator(self.file, choose_trained(self.file, train, freeze))
        self._has_seen_example = False
        if keywords:
            ports, given = {port.name: port for port in self._inputs}, keywords[: len(self._inputs)]
            if set(given) != ports.keys():
                raise InvalidArgument(f"the model's inputs are {[*ports]}, not {[*given]}")
            self._inputs = [ports[name] for name in given]

    def trace(self, batch: Sequence[Array]) -> Trace:
        if not self._has_seen_example:
            self._check_example(batch)
            self._has_seen_example = True
        dtypes = [port.dtype.name for port in self._inputs]
        if self._loss:
            are_labels = self._loss == "cross_entropy" and batch[-1].dtype.kind != "f"
            dtypes.append("int64" if are_labels else "float32")
        inputs = [Node(Input(n, dtypes[n]), (), array.shape) for n, array in enumerate(batch)]

        fed = dict(zip(self._inputs, inputs, strict=False))
        first, *others = self._translator.run(fed, self._outputs)
        with in_layer("the loss"):
            if self._loss:
                loss, others = named_loss(self._loss, first, inputs[-1]), [first]
            else:
                loss = own_loss(first, len(batch[0]) if self._inputs[0].shape[:1] == (1,) else 1)
        self.notes["gives probabilities"] = bool(others) and holds_probabilities(others[0])
        states = self._translator.states()
        return Trace(tuple(inputs), states, loss, {}, {}, loss, others[0] if others else None)

    def _check_example(self, batch: Sequence[Array]) -> None:
        names = [f"'{port.name}'" for port in self._inputs] + ["the targets"] * bool(self._loss)
        if len(batch) != len(names):
            hint = "; to train on targets, give loss=" if len(batch) > len(names) else ""
            raise InvalidArgument(
                f"the batch needs {', '.join(names)}, but has {len(batch)} "
                f"array{'s' * (len(batch) > 1)}{'' if self._loss else hint}"
            )
        check_fits(self._inputs, batch[: len(self._inputs)])

    def own_loss(self, batch: Sequence[Array], training: bool) -> float:
        """Computed in NumPy, and only for a single row, as larger batches have been traced."""
        if batch[0].shape[:1] != (1,):
            return math.nan
        try:
            trace = self.trace(batch)
            leaves = {
                node.op: as_input_of(np.dtype("float32"), array, "the example")
                for node, array in zip(trace.inputs, batch, strict=True)
            }
            return float(evaluate({"loss": trace.loss}, leaves)["loss"])  # type: ignore[arg-type]
        except (InvalidArgument, IndexError):  # as when a Squeeze also takes the batch's axis
            return math.nan


def read_signature(path: FilePath, row_shapes: Sequence[tuple[int, ...]] = ()) -> Signature:
    """A model's inputs and outputs. If every size of the inputs but the first is in the file,
    the first output's shape is worked out, as (None, ...), and not taken on trust.
    `row_shapes` gives those sizes for each input, where the file leaves them open."""
    file = OnnxFile(path)
    inputs, outputs, classes = signature_of(file)
    if row_shapes:
        if len(row_shapes) != len(inputs):
            names = ", ".join(repr(port.name) for port in inputs)
            raise InvalidArgument(f"give one shape for each of the model's inputs: {names}")
        check_fits(inputs, [np.empty((0, *shape)) for shape in row_shapes])
        inputs = [
            port._replace(shape=(port.shape[0] if port.shape else None, *shape))
            for port, shape in zip(inputs, row_shapes, strict=True)
        ]
    if all(port.shape and None not in port.shape[1:] for port in inputs):
        rows = max(inputs[0].shape[0] or 2, 2)
        fed = {
            port: Node(Input(number, port.dtype.name), (), (rows, *port.shape[1:]))  # type: ignore[arg-type]
            for number, port in enumerate(inputs)
        }
        shape = full(Translator(file, ()).run(fed, [outputs[0].name])[0].shape)
        outputs[0] = outputs[0]._replace(shape=(None, *shape[1:]) if shape else ())
    return Signature(inputs, outputs, classes)
