"""How much memory an optimizer needs, from shapes alone."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from .._base.arguments import at_least, choose
from .._base.errors import MemoryAllocationFailed, call
from .._base.sizes import format_shortfall, format_size
from .._base.tensors import Tensors, format_name, format_shape, shape_of
from .._settings import ALGORITHMS, CODECS, Algorithm
from ..lowlevel import ffi, lib
from .specs import GroupSpecs, as_groups

_LISTED = 12  # the table gives the largest tensors a row each


@dataclass(frozen=True)
class Plan:
    """The size of an optimizer's arena, to the byte. `str(plan)` shows where the bytes go."""

    algorithm: str
    state_dtype: str
    nbytes: int
    state_bytes: int
    """Moments."""
    metadata_bytes: int
    """Names, shapes and step counts."""
    fixed_bytes: int
    """The handle, the groups and room to align."""
    _specs: GroupSpecs = field(repr=False, compare=False)
    accumulation_bytes: int = 0
    """The sum of gradients, for a `Session` that accumulates."""

    @property
    def tensors(self) -> int:
        return self._specs.table.count

    @property
    def weights(self) -> int:
        return sum(math.prod(shape) for shape in self._specs.table.shapes)

    def __str__(self) -> str:
        tensors = sorted(self._tensor_rows(), key=lambda row: -row[2])
        rows, rest = tensors[:_LISTED], tensors[_LISTED:]
        if rest:
            rows.append((f"{len(rest):,} more tensors", "", sum(row[2] for row in rest)))
        if self.accumulation_bytes:
            rows.append(("sum of gradients", "", self.accumulation_bytes))
        rows += [
            ("names and shapes", "", self.metadata_bytes),
            ("handle and groups", "", self.fixed_bytes),
            ("total", "", self.nbytes),
        ]
        first, second = (max(len(str(row[i])) for row in rows) for i in (0, 1))
        title = (
            f"{ALGORITHMS[self.algorithm].title} with {self.state_dtype} state: "
            f"{_count(self.tensors, 'tensor')}, {_count(self.weights, 'weight')}"
        )
        lines = [
            f"  {name:{first}}  {shape:{second}}  {nbytes:>15,} B  {format_size(nbytes):>10}"
            for name, shape, nbytes in rows
        ]
        return "\n".join([title, *lines])

    def _tensor_rows(self) -> Iterator[tuple[str, str, int]]:
        table = self._specs.table
        tensors = zip(table.names, table.shapes, strict=True)
        for spec in self._specs.cdata:
            for index in range(spec.count):
                name, shape = next(tensors)
                alone = ffi.new("fstep_group_spec *", (spec.hyper, spec.tensors + index, 1))
                state = _layout(ALGORITHMS[self.algorithm], self.state_dtype, alone, 1).state
                yield format_name(name), format_shape(shape), state


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _layout(algorithm: Algorithm, state_dtype: str, specs: Any, count: int, **how: Any) -> Any:
    config = ffi.new(
        "fstep_config *", (algorithm.cdata, choose("state_dtype", state_dtype, CODECS))
    )
    layout = ffi.new("fstep_layout *")
    call(lib.fstep_plan, config, specs, count, layout, **how)
    return layout


def plan_for(algorithm: str, state_dtype: str, specs: GroupSpecs) -> Plan:
    layout = _layout(
        ALGORITHMS[algorithm], state_dtype, specs.cdata, specs.count, describe=specs.table.describe
    )
    sizes = layout.total, layout.state, layout.metadata, layout.fixed
    return Plan(algorithm, state_dtype, *sizes, specs)


def plan(
    params: Tensors,
    algorithm: str = "adamw",
    *,
    state_dtype: str = "float32",
    accumulate: int = 1,
    **settings: Any,
) -> Plan:
    """What `algorithm` needs for `params`: that budget works, and one byte less fails.

    `algorithm` is "adam", "adamw" or "sgd". `params` is what the optimizer takes, and a shape may
    stand for each tensor. `settings` are its hyperparameters; of them, `amsgrad` and `momentum`
    change the size. An `accumulate` above one adds the buffer that such a `Session` needs.

    >>> need = plan({"w": (10, 64), "b": (10,)}, "adamw")
    >>> need.weights, need.state_bytes
    (650, 5248)
    """
    algorithm = algorithm.lower() if isinstance(algorithm, str) else algorithm
    chosen = choose("algorithm", algorithm, ALGORITHMS)
    need = plan_for(
        algorithm, state_dtype, GroupSpecs(chosen, as_groups(params), settings, shape_of)
    )
    sums = sum_bytes(need.weights) if at_least(1, "accumulate", accumulate) > 1 else 0
    return replace(need, nbytes=need.nbytes + sums, accumulation_bytes=sums)


def sum_bytes(weights: int) -> int:
    """What fstep_reserve_sums takes from the arena."""
    return -(-4 * weights // 64) * 64


def c_terms(
    shapes: dict[str, tuple[int, ...]], groups: int, moments: int, state_dtype: str
) -> list[str]:
    """The arena's size as a sum of firmstep.h's macros, which is exact on any target."""
    alike = Counter((len(s), len(name.encode()), math.prod(s)) for name, s in shapes.items())
    dtype = f"FSTEP_{state_dtype.upper()}"
    return [f"FSTEP_FIXED_BYTES({groups})"] + [
        f"{count} * FSTEP_TENSOR_BYTES({rank}, {length}, {weights}, {moments}, {dtype})"
        for (rank, length, weights), count in alike.items()
    ]


def choices(need: Plan) -> dict[str, int]:
    """The bytes that each way of training these tensors needs, named as the user would ask."""
    specs = need._specs
    found = {
        f'state_dtype="{dtype}"': plan_for(need.algorithm, dtype, specs).nbytes for dtype in CODECS
    }
    if need.algorithm != "sgd":
        sgd = ffi.new("fstep_group_spec[]", list(specs.cdata))
        for spec in sgd:
            spec.hyper.momentum = 0.9
        for dtype in CODECS:
            label = "SGD with momentum" + (
                "" if dtype == "float32" else f' and state_dtype="{dtype}"'
            )
            found[label] = _layout(ALGORITHMS["sgd"], dtype, sgd, specs.count).total
    found["SGD without momentum"] = need.nbytes - need.state_bytes
    return found


def does_not_fit(need: Plan, required: int, available: int) -> MemoryAllocationFailed:
    needed, budget = format_shortfall(required, available)
    message = (
        f"{ALGORITHMS[need.algorithm].title} needs {needed} for {_count(need.tensors, 'tensor')} "
        f"but the budget is {budget}. Raise the budget or train fewer tensors"
    )
    fitting = [f"{how} ({format_size(n)})" for how, n in choices(need).items() if n <= available]
    advice = f", or use what fits: {'; '.join(fitting)}" if fitting else ""
    return MemoryAllocationFailed(message + advice, required, available)
