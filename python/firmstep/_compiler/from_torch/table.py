"""Finds the rule for one of torch's operators, and gives it its arguments."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tag, Tensor

from ..._base.errors import InvalidArgument
from ..._tracing.layers import PACKED_SEQUENCE, SHAPE_FROM_DATA, VALUE_FROM_DATA
from ..graph import Node
from ..layers.indexing import INTEGER_LIMIT
from ..layers.noise import Randomness
from .operators import elementwise, indexing, movement, networks, noise, reductions
from .operators.call import Call, Rule, cast, in_range_of

_FILES = (elementwise, indexing, movement, networks, noise, reductions)
RULES = {
    name: rule for file in _FILES for names, rule in file.RULES.items() for name in names.split()
}
"""By the operator's name, such as "add", or by one overload's, such as "max.dim"."""

#: These only move whole numbers, so their results need no check that float32 holds them.
_NO_ARITHMETIC = {*movement.RULES.values(), *indexing.RULES.values()} - indexing.ADDING
_SHAPE_ONLY = {
    *(f"{value}_like" for value in ("empty", "zeros", "ones", "full")),
    *(f"new_{value}" for value in ("empty", "empty_strided", "zeros", "ones", "full")),
}
_STORAGE_OPTIONS = {"layout", "device", "pin_memory", "memory_format", "non_blocking", "out"}
_ADVICE = {
    "_pack_padded_sequence": PACKED_SEQUENCE,
    "_has_compatible_shallow_copy_type": "it assigns to .data; update a buffer with copy_",
    "embedding_renorm": "max_norm changes the weight in forward; normalize the result instead",
    "embedding_bag": "embedding_bag is not supported; use an Embedding, and sum its rows",
    "_is_all_true": "it checks a tensor's values; give a distribution validate_args=False",
    "view.dtype": "it reads a tensor's bytes as another type; convert the values with .to()",
}


@dataclass(frozen=True)
class Operator:
    """One overload. An in-place operator has the name and the rule of the plain one."""

    func: Any
    name: str
    in_place: bool
    rule: Rule | None
    advice: str | None

    @property
    def decomposes(self) -> bool:
        """Torch defines it in terms of other operators."""
        return self.func._can_decompose() and not self.advice

    @property
    def is_random(self) -> bool:
        return Tag.nondeterministic_seeded in self.func.tags

    @property
    def reads_values(self) -> bool:
        return self.name not in _SHAPE_ONLY

    @property
    def changes_shape(self) -> bool:
        return Tag.inplace_view in self.func.tags

    def refusal(self) -> str:
        if Tag.data_dependent_output in self.func.tags:
            return VALUE_FROM_DATA
        if Tag.dynamic_output_shape in self.func.tags:
            return f"in {self.name}, {SHAPE_FROM_DATA}"
        return self.advice or (
            f"the operator {self.func} is not supported; "
            "write it with those in docs/operators.md, or do it to the data beforehand"
        )

    def written(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
        """The arguments whose values it changes. A norm's schema omits its running statistics."""
        if self.name in ("batch_norm", "instance_norm"):
            return [tensor for tensor in args[3:5] if args[5] and tensor is not None]
        if self.changes_shape or not self.func._schema.is_mutable:
            return []
        schema = self.func._schema.arguments
        values = [*args, *(kwargs.get(argument.name) for argument in schema[len(args) :])]
        changed = [v for a, v in zip(schema, values, strict=True) if a.is_write and v is not None]
        return [t for value in changed for t in (value if isinstance(value, list) else [value])]

    def bind(
        self,
        args: Sequence[Any],
        kwargs: dict[str, Any],
        results: Sequence[Tensor],
        randomness: Randomness,
    ) -> Callable[[Callable[[int], Node]], list[Node | None]]:
        """A function that translates this call, given a way to find the node for a tensor's id.

        It holds ids in place of tensors, so that it keeps no activation alive.
        """
        schema = [argument for argument in self.func._schema.arguments if not argument.kwarg_only]
        given = dict(zip((a.name for a in schema), args, strict=False))
        given = {a.name: given.get(a.name, a.default_value) for a in schema}
        options = {key: value for key, value in kwargs.items() if key not in _STORAGE_OPTIONS}
        dtype = given.pop("dtype", None) or options.pop("dtype", None)
        values, named = _replace(([*given.values()], [*options.values()]), Tensor, _Id.of)
        expected = [(tuple(tensor.shape), tensor.dtype) for tensor in results]
        dtypes = _replace([*given.values()], Tensor, lambda tensor: tensor.dtype)
        call = Call(*expected[0], dtypes, randomness)

        def translate(node_for: Callable[[int], Node]) -> list[Node | None]:
            inputs, extra = _replace((values, named), _Id, node_for)
            if isinstance(dtype, torch.dtype) and isinstance(inputs[0], Node):
                inputs[0] = cast(inputs[0], dtypes[0], dtype)
            result = self._apply(inputs, dict(zip(options, extra, strict=True)), call)
            nodes = result if isinstance(result, tuple | list) else [result]
            return [x and self._checked(x, *e) for x, e in zip(nodes, expected, strict=True)]

        return translate

    def _apply(self, inputs: list[Any], options: dict[str, Any], call: Call) -> Any:
        assert self.rule
        accepted = _parameters(self.rule)
        for option in options.keys() - accepted:
            raise InvalidArgument(f"the option {option}= of {self.name} is not supported")
        on_whole_numbers = self.rule not in _NO_ARITHMETIC and not call.dtype.is_floating_point
        if on_whole_numbers and any(isinstance(x, int) and abs(x) > INTEGER_LIMIT for x in inputs):
            raise InvalidArgument(f"{self.name} is given a whole number beyond 2^24")
        return self.rule(*inputs, **options, **({"call": call} if "call" in accepted else {}))

    def _checked(self, node: Node, shape: tuple[int, ...], dtype: torch.dtype) -> Node:
        if node.shape != shape and 0 not in shape:
            raise InvalidArgument(
                f"this use of {self.name} is not supported: "
                f"it would give the shape {node.shape}, where torch gives {shape}"
            )
        return node if self.rule in _NO_ARITHMETIC else in_range_of(node, dtype)


@cache
def operator_for(func: Any) -> Operator:
    name = func.overloadpacket.__name__
    if name.startswith("__"):  # Python's operators, such as __and__ and __iand__
        name = name.strip("_")
    arguments = func._schema.arguments
    in_place = bool(arguments) and arguments[0].is_write
    name = name.removesuffix("_") if in_place else name
    overload = f"{name}.{func._overloadname or 'default'}"
    advice = _ADVICE.get(overload) or _ADVICE.get(name)
    rule = RULES.get(overload) or RULES.get(name)
    return Operator(
        func, name, in_place, None if advice or func.namespace != "aten" else rule, advice
    )


@cache
def _parameters(rule: Rule) -> set[str]:
    return set(inspect.signature(rule).parameters)


class _Id(int):
    """Stands for a tensor."""

    @staticmethod
    def of(tensor: Tensor) -> "_Id":
        return _Id(id(tensor))


def _replace(value: Any, kind: type, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, tuple | list):
        return [_replace(item, kind, change) for item in value]
    return change(value) if isinstance(value, kind) else value
