"""Tells a model's weights from its other constants, by how each is used. The file does not say."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._base.errors import InvalidArgument
from ..._base.patterns import matching
from ..._formats.onnx_file import LINEAR_MODELS, LINEAR_WEIGHTS, OnnxFile, attribute_name

#: Which of an operator's inputs are weights, if the file holds their values.
_WEIGHT_INPUTS = {
    **dict.fromkeys(["Gemm", "Conv", "ConvTranspose"], (0, 1, 2)),
    **dict.fromkeys(["MatMul", "Einsum"], (0, 1)),
    **dict.fromkeys(["LSTM", "GRU", "RNN"], (1, 2, 3)),
    **dict.fromkeys(["PRelu", "RMSNormalization"], (1,)),
    **{f"{kind}Normalization": (1, 2) for kind in ("Batch", "Instance", "Layer", "Group")},
}
_PRODUCTS = ("Gemm", "Conv", "ConvTranspose", "MatMul", "Einsum")
#: A weight is still a weight after these, and a product may still be followed by its bias.
_MOVES = ("Identity", "Cast", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten")
_CUTS = ("Slice", "Split", "Concat", "Expand")


def choose_trained(file: OnnxFile, train: Sequence[str] | None, freeze: Sequence[str]) -> list[str]:
    """The names of the tensors to train.

    A pattern chooses among the weights, so that "head*" leaves the head's statistics alone. Only
    if it matches no weight does it reach other tensors.
    """
    names = [n for n, values in file.tensors.items() if values.dtype == np.float32 and values.size]
    if not names:
        raise InvalidArgument(f"{file.path} holds no float32 tensor, and only those are trained")
    chosen = weights = _Finder(file).weights.intersection(names)
    names_first = sorted(names, key=lambda name: name not in weights)  # for an error's example
    if train is not None:
        found = [matching(names_first, [pattern]) for pattern in train]
        chosen = {name for matches in found for name in matches & weights or matches}
    chosen = chosen - matching(names_first, freeze)
    return [name for name in names if name in chosen]


class _Finder:
    """Most weights are known by their place in an operator. A bias or a gain may also be a plain
    Add or Mul, like a mask or a scale, and is known by what comes before it."""

    def __init__(self, file: OnnxFile) -> None:
        self.weights: set[str] = set()
        self._tensors = file.tensors
        # The tensors that each value merely rearranges. A plain number is never a weight.
        self._stored = {name: {name} for name, values in file.tensors.items() if values.ndim}
        self._from_inputs = {value.name for value in file.model.graph.input} - file.tensors.keys()
        self._literals: set[str] = set()  # from Constant nodes
        self._products: set[str] = set()  # of a weight, and as yet without a bias
        self._normalised: set[str] = set()  # scaled by a square root of the data
        for node in file.model.graph.node:
            if node.op_type == "Constant":
                self._literals.update(node.output)
            elif node.input and node.output:
                self._visit(node, node.op_type, list(node.input))

    def _visit(self, node: Any, kind: str, inputs: list[str]) -> None:
        if kind not in ("Shape", "Size") and self._from_inputs.intersection(inputs):
            self._from_inputs.update(node.output)
        if kind in _MOVES + _CUTS:
            moved = inputs if kind == "Concat" else inputs[:1]
            if all(name in self._stored for name in moved):
                sources = set().union(*(self._stored[name] for name in moved))
                self._stored |= dict.fromkeys(node.output, sources)
        if kind in _MOVES and inputs[0] in self._products:
            self._products.update(node.output)
        if self._normalises(kind, inputs):
            self._normalised.update(node.output)

        found = self._weights_among(kind, inputs)
        self.weights |= found
        if found and kind in _PRODUCTS and not any(inputs[2:]):
            self._products.update(node.output)
        if kind in LINEAR_MODELS:
            self.weights.update(attribute_name(node, name) for name in LINEAR_WEIGHTS)

    def _normalises(self, kind: str, inputs: list[str]) -> bool:
        if kind in ("Sqrt", "InstanceNormalization"):
            return inputs[0] in self._from_inputs
        passes_on = kind in (*_MOVES, "Mul", "Div", "Reciprocal", "Neg")
        return passes_on and not self._normalised.isdisjoint(inputs)

    def _weights_among(self, kind: str, inputs: list[str]) -> set[str]:
        def stored(names: Sequence[str]) -> set[str]:
            return {source for name in names for source in self._stored.get(name, ())}

        def long_axes(name: str) -> int:
            return sum(size > 1 for size in self._tensors[name].shape)

        if kind == "Gather":  # an embedding
            return {name for name in stored(inputs[:1]) if self._tensors[name].ndim == 2}
        if kind == "Add" and not self._products.isdisjoint(inputs):
            return {name for name in stored(inputs) if long_axes(name) <= 1}
        if kind in ("Add", "Sub", "Mul") and not self._normalised.isdisjoint(inputs):
            return {name for name in stored(inputs) if long_axes(name) == 1}
        found = stored([x for n, x in enumerate(inputs) if n in _WEIGHT_INPUTS.get(kind, ())])
        if kind in ("InstanceNormalization", "LayerNormalization"):
            # These need a gain, so an exporter writes ones and zeros for a layer that has none.
            found -= {x for x in found & self._literals if np.ptp(self._tensors[x]) == 0}
        return found
