"""A training graph, run by ONNX Runtime, whose parameters and gradients are NumPy views."""

import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

from numpy.typing import ArrayLike

from .._base.data import as_input_of, as_numbers
from .._base.errors import InvalidArgument, InvalidExternalData
from .._base.files import FilePath, expand, replacing
from .._base.tensors import Array, as_array
from .._formats.checkpoint.model import Checkpoint, Parameters
from .._formats.kinds import ONNX, check_replaceable
from .._formats.source import check_beside, opened
from . import _schema as schema
from ._graph import Graph, Input, read_graph, trained_inputs
from ._labels import label_inputs
from ._load import load_checkpoint
from ._save import save_checkpoint

_RESET = "lazy_reset_grad"

Weights = FilePath | Checkpoint | Mapping[str, Any]


class _Views(Parameters):
    def __setitem__(self, name: str, value: Array) -> None:
        if value is not self.get(name):  # `-=` ends by assigning the same array
            raise TypeError(f"ONNX Runtime would not see it; write parameters[{name!r}][...] = x")


class Module:
    """ONNX Runtime's forward and backward passes. It needs the onnxruntime-training package.

    `weights` is the path of its checkpoint, a `Checkpoint`, or arrays by name; they are copied.
    `parameters`, `gradients` and `frozen` are views of ONNX Runtime's own memory: they stay at one
    address, and keep that memory alive. `buffers` are the frozen tensors that training changes,
    and `outputs` the graph's outputs from the latest run, loss first.
    """

    def __init__(
        self,
        training_model: FilePath,
        weights: Weights,
        eval_model: FilePath | None = None,
        *,
        session_options: Any = None,
    ) -> None:
        self._path = expand(training_model)
        self._eval_path = None if eval_model is None else expand(eval_model)
        graph = _checked_graph(self._path)
        if self._eval_path:
            _checked_graph(self._eval_path)
        checkpoint = _match(self._path, graph, _arrays(weights))
        state = self._start(checkpoint, session_options)
        live = dict(state.parameters)
        self.frozen = MappingProxyType({name: live[name].data for name in checkpoint.frozen})
        self.parameters = _Views({name: live[name].data for name in checkpoint.params})
        self.parameters.frozen = self.frozen
        self.gradients = MappingProxyType({name: live[name].grad for name in checkpoint.params})
        statistics = {
            name for n in graph.nodes if "BatchNorm" in n.op_type for name in n.inputs[3:5]
        }
        self.buffers = MappingProxyType({k: v for k, v in self.frozen.items() if k in statistics})
        self.outputs: tuple[Array, ...] = ()
        self._inputs = {name: graph.inputs[name] for name in self._engine.input_names()}
        self._labels = [each for each in label_inputs(graph) if each.name in self._inputs]

    def _start(self, checkpoint: Checkpoint, session_options: Any) -> Any:
        try:
            from onnxruntime.training import api
        except ModuleNotFoundError as missing:
            raise ModuleNotFoundError(
                f"firmstep.ort.Module needs onnxruntime-training-cpu and torch: {missing}"
            ) from missing
        # ONNX Runtime takes weights only from a file. We write a new one, since it would crash on a
        # damaged or nominal checkpoint, and would hold moments that it never uses.
        with tempfile.TemporaryDirectory() as folder:
            save_checkpoint(checkpoint, path := os.path.join(folder, "weights"))
            state = api.CheckpointState.load_checkpoint(path)
            self._external = os.path.exists(path + schema.DATA_SUFFIX)
        try:
            self._engine = api.Module(self._path, state, self._eval_path, "cpu", session_options)
        except Exception as cause:  # its error classes share no other base
            paths = " and ".join(filter(None, (self._path, self._eval_path)))
            raise InvalidExternalData(f"ONNX Runtime cannot load {paths}: {cause}") from cause
        return state

    @property
    def batch_size(self) -> int | None:
        """The leading size of the inputs, if the graph fixes one for them all."""
        sizes = {each.shape[0] if each.shape else None for each in self._inputs.values()}
        return sizes.pop() if len(sizes) == 1 else None

    def forward_backward(self, *batch: ArrayLike) -> tuple[float, Mapping[str, Array]]:
        """The loss, and this batch's gradients: the same arrays every time, overwritten."""
        self._engine.lazy_reset_grad()  # or they would add up
        return self._run(batch, training=True), self.gradients

    def evaluate(self, *batch: ArrayLike) -> float:
        """The loss by the evaluation graph."""
        self._need_eval_model("evaluate")
        return self._run(batch, training=False)

    def export_for_inference(self, path: FilePath, outputs: Sequence[str]) -> None:
        """Atomically writes an ONNX model of the named outputs, with the current weights."""
        self._need_eval_model("export_for_inference")
        path, names = expand(path), [outputs] if isinstance(outputs, str) else list(outputs)
        graphs = filter(None, (self._path, self._eval_path))
        if os.path.realpath(path) in map(os.path.realpath, graphs):
            raise InvalidArgument(f"cannot export to {path}: it is one of this module's own graphs")
        check_replaceable(path, ONNX)
        if not self._external:
            with replacing(path) as file, tempfile.NamedTemporaryFile() as draft:
                self._export(draft.name, names)
                shutil.copyfileobj(draft, file)
        elif os.path.dirname(path) or any(map(os.path.lexists, (path, path + schema.DATA_SUFFIX))):
            raise InvalidArgument(
                f"cannot export to {path}: ONNX Runtime writes a model this large as two files, "
                "in place and only in the current folder; give a new name with no folder"
            )
        else:
            self._export(path, names)

    def _export(self, path: str, names: list[str]) -> None:
        try:
            self._engine.export_model_for_inferencing(path, names)
        except RuntimeError as cause:
            raise InvalidArgument(f"cannot export the outputs {names}: {cause}") from cause

    def _need_eval_model(self, method: str) -> None:
        if self._eval_path is None:
            raise InvalidArgument(f"{method} needs the evaluation graph: pass eval_model to Module")

    def _run(self, batch: Sequence[ArrayLike], training: bool) -> float:
        if len(batch) != len(self._inputs):
            raise InvalidArgument(
                f"{self._path} takes {len(self._inputs)} inputs, {list(self._inputs)}, "
                f"not {len(batch)}"
            )
        arrays = list(map(_as_input, self._inputs, self._inputs.values(), batch))
        for labels in self._labels:
            labels.check(arrays[list(self._inputs).index(labels.name)])
        try:
            outputs = self._engine.train(training)(*arrays)
        except RuntimeError as cause:
            raise InvalidArgument(f"ONNX Runtime cannot run this batch: {cause}") from cause
        self.outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        if self.outputs[0].size != 1:
            raise InvalidExternalData(f"the first output of {self._path} is not a loss")
        return float(self.outputs[0].item())


def _checked_graph(path: str) -> Graph:
    with opened(path) as source:
        graph = read_graph(source)
    for name in graph.data_files:  # which ONNX Runtime would follow to anywhere
        check_beside(path, os.path.join(os.path.dirname(path), name))
    return graph


def _arrays(weights: Weights) -> Mapping[str, Any]:
    if isinstance(weights, Mapping):
        return weights
    checkpoint = weights if isinstance(weights, Checkpoint) else load_checkpoint(weights)
    if checkpoint.nominal:
        raise InvalidArgument(
            "a nominal checkpoint holds no weights; in its place, pass a dict with arrays for "
            f"{[*checkpoint.params, *checkpoint.frozen]!r:.300}"
        )
    return checkpoint.params | checkpoint.frozen


def _match(path: str, graph: Graph, weights: Mapping[str, Any]) -> Checkpoint:
    """The graph decides what is trainable. ONNX Runtime would find a mismatch late, or never."""
    trainable = trained_inputs(graph.inputs)
    if not trainable or _RESET not in graph.inputs:
        raise InvalidExternalData(f"{path} is not a training graph: it has no gradient buffers")
    if missing := [name for name in trainable if name not in weights]:
        raise InvalidArgument(f"{path} trains {missing!r:.300}, which the weights lack")
    arrays = {name: as_array(value, "tensor", name) for name, value in weights.items()}
    for name, array in arrays.items():
        if (wanted := graph.inputs.get(name)) and not _accepts(wanted, array):
            raise InvalidArgument(_mismatch(f"tensor {name!r}", wanted, array))
    return Checkpoint(params={name: arrays.pop(name) for name in trainable}, frozen=arrays)


def _as_input(name: str, wanted: Input, value: ArrayLike) -> Array:
    array = as_numbers(value, f"input {name!r}")
    dtype = schema.DTYPES.get(wanted.data_type)
    # This also mends the byte order, which ONNX Runtime would ignore.
    if dtype is not None and array.dtype != dtype:
        array = as_input_of(dtype, array, f"input {name!r}")
    if not _accepts(wanted, array):
        raise InvalidArgument(_mismatch(f"input {name!r}", wanted, array))
    if array.shape[:1] == (0,):  # its losses divide by the count, which kills the process
        raise InvalidArgument(f"input {name!r} is an empty batch")
    return array


def _accepts(wanted: Input, array: Array) -> bool:
    sizes = array.shape if wanted.shape is None else wanted.shape
    return (
        array.dtype == schema.DTYPES.get(wanted.data_type, array.dtype)
        and len(sizes) == array.ndim
        and all(size in (None, actual) for size, actual in zip(sizes, array.shape, strict=True))
    )


def _mismatch(subject: str, wanted: Input, array: Array) -> str:
    return (
        f"{subject} must be {schema.DTYPES.get(wanted.data_type, array.dtype)} of shape "
        f"{wanted.shape}, not {array.dtype} of shape {array.shape}"
    )
