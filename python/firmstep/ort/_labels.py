"""Checks class labels, which ONNX Runtime's losses use as addresses without a check."""

from typing import NamedTuple

from .._base.errors import BadRow
from .._base.tensors import Array
from ._graph import Graph

_LOSSES = "SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss"
_KEEP_VALUES = "Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"
_IGNORED_BY_DEFAULT = -1  # in ONNX Runtime, though ONNX itself has no default


class Labels(NamedTuple):
    """An input that a loss takes as its labels."""

    name: str
    classes: int
    ignored: object

    def check(self, given: Array) -> None:
        bad = ((given < 0) | (given >= self.classes)) & (given != self.ignored)
        if bad.any():
            row = bad.reshape(len(given) if given.ndim else 1, -1).any(axis=1).argmax()
            raise BadRow(
                f"input {self.name!r} holds {given[bad][0]} in row {row}, but the loss takes "
                f"labels from 0 to {self.classes - 1}, or {self.ignored} for none",
                int(row),
            )


def label_inputs(graph: Graph) -> list[Labels]:
    """Those that reach a loss unchanged, and whose number of classes the graph gives."""
    sources = {
        output: node.inputs[0]
        for node in graph.nodes
        if node.op_type in _KEEP_VALUES and node.inputs
        for output in node.outputs
    }
    found = []
    for node in graph.nodes:
        if node.op_type not in _LOSSES or len(node.inputs) < 2:
            continue
        scores, labels = node.inputs[:2]
        for _ in sources:  # not `while`, since a damaged graph may have a circle
            labels = sources.get(labels, labels)
        # The second output has the shape of the scores, whose second axis is the class.
        shapes = (graph.shapes.get(name) or () for name in (scores, *node.outputs[1:]))
        classes = next((shape[1] for shape in shapes if len(shape) > 1 and shape[1]), None)
        if classes and labels in graph.inputs:
            ignored = node.attributes.get("ignore_index", _IGNORED_BY_DEFAULT)
            found.append(Labels(labels, classes, ignored))
    return found
