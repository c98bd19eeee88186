"""Turn a PyTorch model with a loss into a checked training program."""

import io
import re
import tempfile
import warnings
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

import torch
from executorch.extension.pybindings._C import _get_operator_names
from torch import Tensor, nn

from .._base.errors import Error, InvalidArgument
from .._base.files import FilePath, expand, replacing
from .._formats.kinds import PTD, PTE, check_replaceable
from .._tracing.capture import capture, evaluating, example_batch, updated_buffers
from .._tracing.guard import guarded_forward
from .._tracing.layers import refusal
from .._tracing.parameters import trained_parameters
from ._check import check
from ._module import Module
from ._random import COUNTER, PERIOD, SYSTEM_SEEDED
from ._trace import Graph, eager, run, tensors_in, unfused

# The compilers warn about their own workings, and about buffers that we do initialize.
_NOISE = r".*(LeafSpec|Mutation on a buffer|kwarg value is None|_flat_weights)"


def export(
    model: nn.Module,
    example_inputs: Any,
    path: FilePath,
    *,
    data: FilePath | None = None,
    xnnpack: bool = True,
) -> None:
    """Write a training .pte for a model whose first output is its loss.

    The program takes batches of the shapes and types in `example_inputs`. It is run against the
    eager model first, and nothing is written unless they agree. With `data`, the trainable
    weights go in that .ptd instead. `xnnpack=False` is slower and needs less memory.
    """
    if data is not None and Path(expand(data)).resolve() == Path(expand(path)).resolve():
        raise InvalidArgument(f"the program and its data cannot both go in {path}")
    check_replaceable(path, PTE)
    if data is not None:
        check_replaceable(data, PTD)
    batch = example_batch(example_inputs)
    with warnings.catch_warnings(), torch.enable_grad():
        warnings.filterwarnings("ignore", _NOISE)
        exporter = _Exporter(model, batch, external=data is not None)
        try:
            pte, ptd = exporter.build(xnnpack)
        except _EngineFault:
            if not xnnpack:
                raise
            pte, ptd = exporter.build(xnnpack=False)
            warnings.warn("XNNPACK cannot train this model: exported without it", stacklevel=2)
    with replacing(path, alone=data is not None) as program:
        program.write(pte)
        if data is not None:
            with replacing(data) as weights:
                weights.write(ptd)


class _EngineFault(InvalidArgument):
    """A graph that ExecuTorch has kernels for, but cannot compile or runs wrongly."""


class _Exporter:
    def __init__(self, model: nn.Module, batch: list[Tensor], external: bool) -> None:
        self._model, self._batch, self._external = model, batch, external
        self._parameters = trained_parameters(model, tensors_in(guarded_forward(model, batch)))
        with unfused():
            self._training = capture(model, batch)
            with evaluating(model):
                self._evaluation = capture(model, batch)
        self._buffers = updated_buffers(model, self._training)
        scratch = {name: value.clone() for name, value in model.named_buffers()}
        run(eager(model), scratch, batch)
        if COUNTER in scratch:
            self._buffers[COUNTER] = torch.randint(PERIOD, ()).float()

    def build(self, xnnpack: bool) -> tuple[bytes, bytes]:
        """The checked .pte and .ptd."""
        from ._lower import lower  # importing ExecuTorch's compiler takes seconds
        from ._weights import Program

        tensors = self._parameters, self._buffers
        train, evaluate = (
            Graph(self._model, captured, *tensors, self._batch, training=training, xnnpack=xnnpack)
            for captured, training in ((self._training, True), (self._evaluation, False))
        )
        layers = evaluate.layers | train.layers
        try:
            program = Program(lower(train, evaluate, *tensors, xnnpack))
        except Exception as error:
            reason = str(error).replace("Missing out variants:", "ExecuTorch has no kernel for")
            raise _EngineFault(refusal(_layers_using(reason, layers), reason)) from error
        if missing := sorted(program.operators() - set(_get_operator_names())):
            reason = f"ExecuTorch has no kernel for {', '.join(missing)}"
            raise InvalidArgument(refusal(_layers_using(reason, layers), reason))
        if unseeded := sorted(op for op in program.operators() if op.startswith(SYSTEM_SEEDED)):
            reason = f"the system would seed {', '.join(unseeded)}; draw with torch.rand or randn"
            raise InvalidArgument(refusal(_layers_using(reason, layers), reason))
        program.locate_outputs(len(self._parameters))
        weights = {name: v.numpy() for name, v in (self._parameters | self._buffers).items()}
        (program.externalize if self._external else program.embed)(weights)
        files = program.pte(), program.ptd(weights) if self._external else b""
        self._check(*files, layers)
        return files

    def _check(self, pte: bytes, ptd: bytes, layers: dict[str, set[str]]) -> None:
        with tempfile.TemporaryDirectory() as folder, redirect_stderr(io.StringIO()):
            path, data = Path(folder, "model.pte"), Path(folder, "model.ptd")
            path.write_bytes(pte)
            data.write_bytes(ptd)
            try:
                fault = check(Module(path, data if ptd else None), self._model, self._batch)
            except Error as error:
                fault = f"ExecuTorch fails to run it: {error.__cause__}"
        if fault:
            raise _EngineFault(refusal(_layers_using(fault, layers), fault))


def _layers_using(text: str, layers: dict[str, set[str]]) -> str:
    """The layers behind the operators that a text mentions, given those of each, as "aten.mm"."""
    # Lowering renames views to copies, and writes in place to pure operators.
    names = re.findall(r"aten(?:::|\.)(\w+?)(_copy|_functional)?\b", text)
    traced = (f"aten.{name}{suffix}" for name, added in names for suffix in (added, "", "_"))
    return ", ".join(sorted({x for name in traced for x in layers.get(name, ())})) or "the model"
