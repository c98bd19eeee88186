"""What an ONNX model takes and gives."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import helper

from ..._base.errors import InvalidArgument
from ..._base.tensors import Array
from ..._formats.onnx_file import OnnxFile
from ..trace import INPUT_DTYPES


class Port(NamedTuple):
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]
    """None stands for a size that the file leaves open. An unknown rank is the empty shape."""


class Signature(NamedTuple):
    inputs: list[Port]
    outputs: list[Port]
    """Only those that hold real numbers, so no label. A ZipMap's input stands for its output."""
    classes: list[Any] | None
    """What each column of the output stands for, if the model says."""


def signature_of(file: OnnxFile) -> Signature:
    graph = file.model.graph
    inputs = [_input(value) for value in graph.input if value.name not in file.tensors]
    maps = [node for node in graph.node if node.op_type == "ZipMap"]
    zipped = {out: source for m in maps for out, source in zip(m.output, m.input, strict=False)}
    outputs = [
        Port(zipped[value.name], np.dtype("float32"), ()) if value.name in zipped else _port(value)
        for value in graph.output
    ]
    outputs = [port for port in outputs if port.dtype.kind == "f"]
    if not inputs or not outputs:
        lacking = "output of real numbers, such as scores or probabilities" if inputs else "input"
        raise InvalidArgument(f"{file.path} has no {lacking}, so it cannot be trained")
    return Signature(inputs, outputs, _classes(file))


def check_fits(ports: Sequence[Port], arrays: Sequence[Array]) -> None:
    """A model that was exported for one row takes any number, since it is applied to each."""
    for port, array in zip(ports, arrays, strict=True):
        sizes = zip(port.shape[1:], array.shape[1:], strict=False)
        wrong = array.ndim != len(port.shape) or any(a not in (None, b) for a, b in sizes)
        if port.shape and wrong:
            wanted = ", ".join(["rows", *(str(size or "any") for size in port.shape[1:])])
            raise InvalidArgument(
                f"the model's input '{port.name}' has the shape ({wanted}), not {array.shape}"
            )
        if port.shape and port.shape[0] not in (None, 1, len(array)):
            raise InvalidArgument(
                f"the model's input '{port.name}' was exported for {port.shape[0]} rows, but the "
                f"example has {len(array)}; give that many, or export it with a dynamic batch axis"
            )


def _port(value: Any) -> Port:
    tensor = value.type.tensor_type
    known = tensor.elem_type in helper.get_all_tensor_dtypes()
    dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type) if known else object
    shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
    return Port(value.name, np.dtype(dtype), shape)


def _input(value: Any) -> Port:
    port = _port(value)
    if port.dtype.name not in INPUT_DTYPES:
        kind = "text, or no tensor" if port.dtype.hasobject else port.dtype.name
        raise InvalidArgument(
            f"the model's input '{port.name}' is {kind}; "
            f"export it with one of {', '.join(INPUT_DTYPES)}"
        )
    return port


def _classes(file: OnnxFile) -> list[Any] | None:
    """scikit-learn's exports list them in an attribute, or look the winner up in a tensor."""
    for node in file.model.graph.node:
        for attribute in node.attribute:
            if attribute.name in ("classlabels_ints", "classlabels_int64s", "classlabels_strings"):
                return [*attribute.ints, *(x.decode(errors="replace") for x in attribute.strings)]
        table = file.tensors.get(node.input[0]) if node.input else None
        if node.op_type == "ArrayFeatureExtractor" and table is not None:
            return list(table.ravel().tolist())
    return None
