"""Write a training program's weights into a .pte or a .ptd.

ExecuTorch stores equal tensors once, but training makes them differ. Here each gets its own bytes,
which `Module.save` can then simply write over.
"""

from collections.abc import Mapping
from dataclasses import astuple
from typing import Any

from executorch.exir import schema
from executorch.exir._serialize._cord import Cord
from executorch.exir._serialize._program import deserialize_pte_binary, serialize_pte_binary
from executorch.exir._serialize.data_serializer import DataEntry, DataPayload
from executorch.exir.tensor_layout import TensorLayout
from executorch.extension.flat_tensor.serialize.serialize import FlatTensorSerializer
from numpy.typing import NDArray

from ._names import FIRST_GRADIENT, FIRST_PARAMETER, PARAMETER_NAMES, TRAIN

Weights = Mapping[str, NDArray[Any]]


def _with_initial_values(plan: Any) -> list[Any]:
    values = (value.val for value in plan.values)
    return [v for v in values if getattr(v, "allocation_info", None) and v.data_buffer_idx]


class Program:
    """A parsed .pte, with the description of each parameter and named buffer at hand."""

    def __init__(self, pte: bytes) -> None:
        self._file = deserialize_pte_binary(pte)
        self._plans = {plan.name: plan for plan in self._file.program.execution_plan}
        names = [value.string_val for value in self._outputs(PARAMETER_NAMES)]
        self._tensors = dict(zip(names, self._outputs(TRAIN)[-len(names) :], strict=True))
        for value in self._plans[TRAIN].values:
            info = getattr(value.val, "extra_tensor_info", None)
            if info and info.fully_qualified_name:
                self._tensors.setdefault(info.fully_qualified_name, value.val)

    def _outputs(self, method: str) -> list[Any]:
        plan = self._plans[method]
        return [plan.values[index].val for index in plan.outputs]

    def operators(self) -> set[str]:
        """The kernels that it calls, named as in "aten::mm.out"."""
        operators = (op for plan in self._plans.values() for op in plan.operators)
        return {f"{op.name}.{op.overload}".rstrip(".") for op in operators}

    def locate_outputs(self, parameters: int) -> None:
        """ExecuTorch counts buffer updates among the outputs, though it does not return them."""
        outputs = len(self._plans[TRAIN].outputs)
        self._outputs(FIRST_PARAMETER)[0].int_val = outputs - parameters
        self._outputs(FIRST_GRADIENT)[0].int_val = outputs - 2 * parameters

    def embed(self, weights: Weights) -> None:
        """Give each of these tensors its own initial value in the .pte, after all the others."""
        self._detach(weights)
        for name, value in weights.items():
            self._tensors[name].data_buffer_idx = len(self._file.mutable_data)
            self._file.mutable_data.append(schema.Buffer(value.tobytes()))

    def externalize(self, weights: Weights) -> None:
        """Have these tensors read from a .ptd."""
        self._detach(weights)
        for name in weights:
            self._tensors[name].extra_tensor_info = schema.ExtraTensorInfo(
                fully_qualified_name=name, location=schema.TensorDataLocation.EXTERNAL
            )

    def _detach(self, weights: Weights) -> None:
        """Drop these tensors' stored values, keeping those of all other mutable tensors.

        A view of a weight is stored with a value too, which loading would write over the weight.
        """
        places = {astuple(self._tensors[name].allocation_info) for name in weights}
        for tensor in _with_initial_values(self._plans[TRAIN]):
            if astuple(tensor.allocation_info) in places:
                tensor.data_buffer_idx = 0
        old, kept = self._file.mutable_data, [schema.Buffer(b"")]  # index 0 means no value
        for plan in self._plans.values():
            for tensor in _with_initial_values(plan):
                kept.append(old[tensor.data_buffer_idx])
                tensor.data_buffer_idx = len(kept) - 1
        self._file.mutable_data = kept

    def pte(self) -> bytes:
        return bytes(serialize_pte_binary(self._file, extract_delegate_segments=True))

    def ptd(self, weights: Weights, previous: bytes | None = None) -> bytes:
        """A .ptd with these weights, and whatever else the `previous` one holds."""
        serializer = FlatTensorSerializer()
        old = serializer.deserialize(Cord(previous)) if previous else DataPayload([], {})
        buffers, entries = list(old.buffers), dict(old.named_data)
        for name, value in weights.items():
            tensor = self._tensors[name]
            layout = TensorLayout(tensor.scalar_type, tensor.sizes, tensor.dim_order)
            entries[name] = DataEntry(len(buffers), 1, layout)
            buffers.append(value.tobytes())
        return bytes(serializer.serialize(DataPayload(buffers, entries)))
