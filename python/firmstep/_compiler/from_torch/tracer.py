"""Builds a graph while the real model runs, by watching each operator that torch is asked for.

With autograd out of the way, an operator such as `linear` or `gru` arrives whole. Torch still
computes every result, which checks the arguments and gives the shapes and the constants.
"""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from types import FrameType
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ..._base.errors import InvalidArgument
from ..._tracing.guard import guarding
from ..._tracing.layers import describe, refusal
from ..._tracing.state import other_generators
from ..graph import Node, in_layer
from ..layers.noise import Randomness
from .memory import Memory, Viewer
from .table import Operator, operator_for
from .weights import dtype_name


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in nested tuples, lists and mappings, in order."""
    if isinstance(value, Mapping):
        value = [*value.values()]
    if isinstance(value, tuple | list):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


class Tracer(TorchDispatchMode):
    """Traces one forward pass. `counts` is what the pass adds to each int64 buffer."""

    def __init__(self, model: nn.Module, memory: Memory, counters: Sequence[str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._model, self._memory, self._randomness = model, memory, Randomness()
        self._layers = {
            id(m): describe(path, type(m).__name__) for path, m in model.named_modules()
        }
        self._root = self._layers[id(model)]
        self._generators = other_generators(), torch.initial_seed()
        self._refusal: InvalidArgument | None = None
        self.counts = Counter(dict.fromkeys(counters, 0))

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Any failure in the block becomes a refusal that names a layer."""
        with guarding(self._model, allow_torchs_functions=False), in_layer(self._root):
            with (
                # Libraries then take the paths that do not look at values, such as a mask's.
                patch.object(torch.compiler, "_is_compiling_flag", True),
                torch._C._AutoDispatchBelowADInplaceOrView(),
                _PythonCalls(self._memory),
                self,
            ):
                yield
            self._refuse_other_randomness()
        if self._refusal:  # the model caught it, and so took a path that it otherwise would not
            raise self._refusal

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or else torch imports its compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        layer = self._current_layer()
        try:
            self._refuse_other_randomness()
            with in_layer(layer):
                return self._run(operator_for(func), args, kwargs or {})
        except InvalidArgument as cause:
            self._refusal = self._refusal or InvalidArgument(refusal(layer, cause))
            raise

    def _current_layer(self) -> str:
        frame: FrameType | None = sys._getframe()
        while frame:
            is_a_call = frame.f_code is nn.Module._call_impl.__code__
            if is_a_call and (layer := self._layers.get(id(frame.f_locals["self"]))):
                return layer
            frame = frame.f_back
        return self._root

    def _refuse_other_randomness(self) -> None:
        if (other_generators(), torch.initial_seed()) != self._generators:
            raise InvalidArgument(
                "it draws from Python's or NumPy's random generator, or seeds torch's, in or just "
                "before this layer; use torch.rand, and choose with torch.where"
            )

    def _run(self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        memory, given = self._memory, tensors_in((args, kwargs))
        if op.name == "lift_fresh":  # a tensor made from Python's values
            memory.add_new(args[0], None)
            return args[0]
        increments = op.name == "add" and op.in_place and isinstance(args[1], int) and not kwargs
        if increments and (name := memory.block(args[0]).name) and name in self.counts:
            self.counts[name] += args[1]
            return args[0]
        live = op.is_random or (op.reads_values and memory.any_is_live(given))
        if not op.rule and op.decomposes and (live or op.func.is_view):
            with self:
                return op.func.decompose(*args, **kwargs)
        if (live and not op.rule) or op.name == "_has_compatible_shallow_copy_type":
            for tensor in given:
                memory.read(tensor)  # which may find a more telling cause
            raise InvalidArgument(op.refusal())

        if op.changes_shape and op.name != "detach" and memory.block(args[0]).predates_pass:
            raise InvalidArgument(f"it reshapes a stored tensor in place; use {op.name}")
        targets = op.written(args, kwargs)
        for tensor in targets:
            memory.prepare_write(tensor, live)
        # These are read first, because torch may be about to overwrite a constant.
        nodes = {id(tensor): memory.read(tensor) for tensor in given} if live else {}
        result = op.func(*args, **kwargs)
        outputs = tensors_in(result)
        if op.name.startswith(("empty", "new_empty")):
            result.zero_()  # so that compiling twice gives the same program
        if not targets and (op.changes_shape or any(_alias(a, b) for a in outputs for b in given)):
            self._add_views(op, args, kwargs, outputs)
        elif live:
            self._add_results(op, args, kwargs, nodes, outputs, targets)
        else:
            for tensor in outputs:
                if not _is_among(tensor, targets):
                    memory.add_new(tensor, None)
        return result

    def _add_views(
        self, op: Operator, args: Sequence[Any], kwargs: dict[str, Any], outputs: list[Tensor]
    ) -> None:
        """A view is made again from its source whenever that has been written."""
        translate = op.bind(args, kwargs, outputs, self._randomness)
        views = cache(lambda source: translate(lambda _: source))
        detached = op.name == "detach" or not torch.is_grad_enabled()

        def viewer(index: int) -> Viewer:
            return lambda source: views(source)[index]  # type: ignore[return-value]

        given = tensors_in(args)
        for index, tensor in enumerate(outputs):
            source = next((source for source in given if _alias(tensor, source)), None)
            if _is_among(tensor, given) and not op.changes_shape:
                continue
            if source is None or not tensor.numel():
                self._memory.add_new(tensor, None)
            else:
                step = viewer(index) if op.rule and len(given) == 1 else None
                self._memory.add_view(tensor, source, step, detached)

    def _add_results(
        self,
        op: Operator,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        nodes: dict[int, Node],
        outputs: list[Tensor],
        targets: list[Tensor],
    ) -> None:
        self._refuse_other_floats(op, outputs, tensors_in(args))
        places = outputs + [tensor for tensor in targets if not _is_among(tensor, outputs)]
        if not any(tensor.numel() for tensor in places):
            for tensor in [] if targets else outputs:
                self._memory.add_new(tensor, None)
            return
        results = op.bind(args, kwargs, places, self._randomness)(nodes.__getitem__)
        for tensor, node in zip(places, results, strict=True):
            if node and not (torch.is_grad_enabled() and tensor.is_floating_point()):
                node = self._memory.detached(node)
            if node is None:
                self._memory.add_unknown(tensor)
            elif _is_among(tensor, targets):
                self._memory.write(tensor, node)
            else:
                self._memory.add_new(tensor, node)

    def _refuse_other_floats(
        self, op: Operator, outputs: list[Tensor], given: list[Tensor]
    ) -> None:
        for dtype in (tensor.dtype for tensor in outputs):
            if dtype.is_complex or (dtype.is_floating_point and dtype != torch.float32):
                names = [self._memory.block(t).name for t in given if t.dtype == dtype]
                cause = next((f", as '{name}' is" for name in names if name), "")
                raise InvalidArgument(
                    f"the result of {op.name} is {dtype_name(dtype)}{cause}; "
                    "only float32 is computed, so call model.float(), and cast to nothing else"
                )


def _is_among(tensor: Tensor, others: list[Tensor]) -> bool:
    return any(tensor is other for other in others)


def _alias(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage() is b.untyped_storage()


# Calls that give Python a tensor's values, make a tensor of Python's, or use autograd directly.
_READERS = {Tensor.tolist, Tensor.numpy, Tensor.apply_, Tensor.__array__, Tensor.__dlpack__}
_READERS |= {Tensor.__float__, Tensor.__int__, Tensor.__index__}  # as `torch.Tensor([x])` uses
_CONSTRUCTORS = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor, Tensor.new}
_GRAD_SETTERS = {Tensor.requires_grad_, Tensor.requires_grad.__set__}  # type: ignore[attr-defined]
_BACKWARD_CALLS = {torch.autograd.grad, torch.autograd.backward, Tensor.backward}


class _PythonCalls(TorchFunctionMode):
    """Sees what Python code can ask of a tensor with no operator in between."""

    def __init__(self, memory: Memory) -> None:
        super().__init__()
        self._memory = memory

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.requires_grad.__get__:  # type: ignore[attr-defined]
            return self._memory.requires_grad(args[0])
        switches_off = func in _GRAD_SETTERS and False in (*args[1:], *(kwargs or {}).values())
        if switches_off and self._memory.requires_grad(args[0]):
            raise InvalidArgument("it turns requires_grad off inside forward; use .detach()")
        if func in _BACKWARD_CALLS:
            raise InvalidArgument("it takes a gradient inside forward; write the derivative out")
        read = args[:1] if func in _READERS else ()
        if func in _CONSTRUCTORS:
            read = [x for x in (*args, *(kwargs or {}).values()) if not isinstance(x, Tensor)]
        for tensor in filter(self._memory.is_live, tensors_in(read)):
            torch.ops.aten._local_scalar_dense(tensor)  # what `.item()` comes to: it is refused
        return func(*args, **(kwargs or {}))
