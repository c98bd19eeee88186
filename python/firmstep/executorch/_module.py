"""A training program, run by ExecuTorch, whose parameters and gradients are NumPy views."""

import mmap
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from executorch.extension.pybindings import _C as runtime
from numpy.typing import ArrayLike, NDArray

from .._base.data import as_input_of, as_numbers
from .._base.errors import BadRow, InvalidArgument, InvalidExternalData
from .._base.files import FilePath, expand, reading, replacing
from .._base.torch_memory import copy_into_model
from .._formats.kinds import PTD, PTE, check_replaceable
from ._facts import places_in_ptd, places_in_pte, read_facts
from ._failures import Method, call, find_bad_value
from ._names import BUFFER_NAMES, EVALUATE, FIRST_GRADIENT, PARAMETER_NAMES, TRAIN
from ._random import COUNTER, SYSTEM_SEEDED

Arrays = Mapping[str, NDArray[Any]]

# By ExecuTorch's ScalarType, which follows PyTorch's.
_DTYPES = dict(enumerate(["u1", "i1", "i2", "i4", "i8", "f2", "f4", "f8"])) | {11: "?"}
_EXPORT_AGAIN = "export it with firmstep.executorch.export"


def _map(path: FilePath, magic: bytes, kind: str) -> mmap.mmap:
    """The file as it is now, even if its name is later given to another."""
    with reading(path) as file:
        if file.read(8)[4:6] != magic:
            raise InvalidExternalData(f"{path} is not an ExecuTorch {kind} file")
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def _as_input(value: ArrayLike, dtype: np.dtype[Any], what: str) -> torch.Tensor:
    given = as_numbers(value, what)
    if given.dtype == dtype and given.flags.carray:
        return torch.from_numpy(given)
    return torch.from_numpy(as_input_of(dtype, given, what))


class Module:
    """A training .pte, with the .ptd that holds its weights if it has one.

    `parameters`, `gradients` and `buffers` are views of ExecuTorch's own memory: they stay at
    one address, and keep that memory alive. `outputs` holds the model's outputs from the latest
    run, loss first, until the next run overwrites them.
    """

    def __init__(self, path: FilePath, data: FilePath | None = None) -> None:
        self._path = path
        self._pte = _map(path, b"ET", ".pte")
        self._ptd = None if data is None else _map(data, b"FT", ".ptd")
        files = expand(path), None if data is None else expand(data)
        try:
            # The methods of one loaded program share their planned memory, so all but the
            # training method run in a second one.
            self._others = runtime._load_for_executorch(*files)
            self._methods = self._others.method_names()
            if PARAMETER_NAMES not in self._methods:
                raise InvalidExternalData(f"{path} has no gradients: {_EXPORT_AGAIN}")
            self._program = runtime._load_program(files[0], data_path=files[1])
            self._train = self._program.load_method(TRAIN)
        except RuntimeError as error:
            weights = "its weights are in a .ptd" if data is None else f"{data} is not its .ptd"
            raise InvalidExternalData(
                f"ExecuTorch cannot load {path}: it is damaged, it needs an operator that this "
                f"runtime lacks, or {weights} ({error})"
            ) from error
        foreign = EVALUATE not in self._methods
        self._always_random = foreign and any(map(self._calls, SYSTEM_SEEDED))
        if foreign and self._calls("aten::max_pool2d_with_indices_backward"):
            raise InvalidExternalData(
                f"{path} uses ExecuTorch's gradient of max pooling, which is wrong: {_EXPORT_AGAIN}"
            )
        self._sizes, self._external = read_facts(self._pte)
        self.planned_bytes = max(self._sizes.values())
        self._bind()
        name = next(iter(self.parameters)).encode()
        if self._ptd is not None and not self._external and self._ptd.find(name) >= 0:
            raise InvalidArgument(f"{path} holds its own weights, and would ignore those in {data}")

    def _calls(self, kernel: str) -> bool:
        return self._pte.find(kernel.encode()) >= 0

    def _bind(self) -> None:
        names = self._others.run_method(PARAMETER_NAMES, ())
        (first,) = self._others.run_method(FIRST_GRADIENT, ())
        outputs = self._train.get_outputs(clone_outputs=False)
        if len(outputs) != first + 2 * len(names):
            raise InvalidExternalData(
                f"{self._path} miscounts its outputs, as ExecuTorch does for a model that updates "
                f"buffers: {_EXPORT_AGAIN}"
            )
        buffers = self._others.run_method(BUFFER_NAMES, ()) if BUFFER_NAMES in self._methods else []
        self._weights = outputs[-len(names) :] + [self._train.get_attribute(n) for n in buffers]
        self._train_outputs = tuple(map(self._view, outputs[:first]))
        self.gradients = self._views(names, outputs[first:])
        self.parameters = self._views(names, self._weights)
        self.buffers = self._views(buffers, self._weights[len(names) :])
        self.outputs = self._train_outputs
        meta = self._train.method_meta()
        inputs = map(meta.input_tensor_meta, range(meta.num_inputs()))
        self._inputs = [(tuple(info.sizes()), np.dtype(_DTYPES[info.dtype()])) for info in inputs]

    def _view(self, tensor: torch.Tensor) -> NDArray[Any]:
        # The tensor does not own its memory, so the array's base holds what does.
        interface = tensor.numpy().__array_interface__
        owner = self._program, self._train, tensor
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner))

    def _views(self, names: Sequence[str], tensors: Sequence[torch.Tensor]) -> Arrays:
        return MappingProxyType(dict(zip(names, map(self._view, tensors), strict=False)))

    @property
    def input_shapes(self) -> list[tuple[int, ...]]:
        return [shape for shape, _ in self._inputs]

    @property
    def batch_size(self) -> int | None:
        """The leading size of the exported inputs, if they share one."""
        sizes = {shape[0] if shape else None for shape in self.input_shapes}
        return sizes.pop() if len(sizes) == 1 else None

    @property
    def weights_suffix(self) -> str:
        """The kind of file that holds the trainable weights, and that `save` writes."""
        return ".ptd" if self._external else ".pte"

    def _tensors(self, batch: Sequence[ArrayLike]) -> list[torch.Tensor]:
        if len(batch) != len(self._inputs):
            raise InvalidArgument(
                f"{self._path} takes {len(self._inputs)} inputs, not {len(batch)}"
            )
        return [
            _as_input(value, dtype, f"input {index} of {self._path}")
            for index, (value, (_, dtype)) in enumerate(zip(batch, self._inputs, strict=True))
        ]

    def _run(self, method: Method, batch: Sequence[ArrayLike]) -> Any:
        inputs = self._tensors(batch)
        try:
            return call(method, inputs)
        except RuntimeError as error:
            raise self._fault(method, inputs) from error

    def _fault(self, method: Method, inputs: list[torch.Tensor]) -> InvalidArgument:
        for index, (tensor, (shape, _)) in enumerate(zip(inputs, self._inputs, strict=True)):
            if tensor.shape != shape:
                return InvalidArgument(
                    f"input {index} of {self._path} has shape {shape}, not {tuple(tensor.shape)}"
                )
        buffers = {name: value.copy() for name, value in self.buffers.items()}
        try:
            found = find_bad_value(method, inputs)
        finally:
            for name, value in buffers.items():
                self.buffers[name][...] = value
        if not found:
            return InvalidArgument(
                f"ExecuTorch cannot run {self._path}; is a label or an index out of range?"
            )
        return BadRow(
            f"input {found.input} of {self._path} holds {found.value} in row {found.row} of the "
            "batch, which puts a label or an index out of range",
            found.row,
        )

    def _run_training(self, inputs: list[torch.Tensor]) -> None:
        self._train.set_inputs(inputs)
        self._train.execute()

    def _run_evaluation(self, inputs: list[torch.Tensor]) -> Any:
        return self._others.run_method(EVALUATE, self._weights + inputs)

    def forward_backward(self, *batch: ArrayLike) -> tuple[float, Arrays]:
        """The loss, and the gradients: the same arrays every time, overwritten."""
        self._run(self._run_training, batch)
        self.outputs = self._train_outputs
        return self.outputs[0].item(), self.gradients

    def evaluate(self, *batch: ArrayLike) -> float:
        """The loss in evaluation mode. A program from another exporter has no such mode."""
        if EVALUATE not in self._methods:
            if self._always_random:
                raise InvalidArgument(f"{self._path} cannot turn off its dropout: {_EXPORT_AGAIN}")
            return self.forward_backward(*batch)[0]
        outputs = self._run(self._run_evaluation, batch)
        self.planned_bytes = max(self._sizes.values()) + self._sizes[EVALUATE]
        self.outputs = tuple(output.numpy() for output in outputs)
        return float(self.outputs[0].item())

    def save(self, path: FilePath) -> None:
        """Write the current weights for ExecuTorch: a .ptd if they came from one, else a .pte."""
        if Path(expand(path)).suffix in {".pte", ".ptd"} - {self.weights_suffix}:
            raise InvalidArgument(
                f"{self._path} keeps its weights in a {self.weights_suffix} file, not in {path}"
            )
        weights, ptd = {**self.parameters, **self.buffers}, self._ptd if self._external else None
        places = self._places(weights, ptd)
        check_replaceable(path, PTD if self._external else PTE)
        with replacing(path) as file:
            if weights.keys() <= places.keys():
                file.write(ptd or self._pte)
                for name, value in weights.items():
                    file.seek(places[name])
                    file.write(value.tobytes())
            else:
                file.write(self._rebuilt(weights, ptd))

    def _places(self, weights: Arrays, ptd: mmap.mmap | None) -> dict[str, int]:
        """Where the weights lie in their file, if each can simply be written over."""
        stored = places_in_pte(self._pte)
        if ptd and stored:
            raise InvalidExternalData(
                f"{self._path} has copies of some weights, which would override a saved .ptd; "
                "use copy_to(model) and export the model again"
            )
        if ptd:
            return places_in_ptd(ptd)
        # Only `Program.embed` stores each weight once, in order.
        embedded = EVALUATE in self._methods and len(stored) == len(weights)
        return dict(zip(weights, stored, strict=True)) if embedded else {}

    def _rebuilt(self, weights: Arrays, ptd: mmap.mmap | None) -> bytes:
        from ._weights import Program  # importing ExecuTorch's compiler takes seconds

        program = Program(self._pte[:])
        if ptd:
            return program.ptd(weights, ptd[:])
        program.embed(weights)
        return program.pte()

    def copy_to(self, model: torch.nn.Module) -> None:
        """Load the current weights and running statistics into the model that was exported."""
        weights = {**self.parameters, **self.buffers}
        weights.pop(COUNTER, None)
        copy_into_model(weights, model)
