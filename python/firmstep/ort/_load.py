"""Reads ONNX Runtime's checkpoints."""

import math
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, TypeVar

import numpy as np

from .._base.files import FilePath, expand
from .._base.tensors import Array
from .._formats.checkpoint.model import Checkpoint, GroupRecord, Parameters, Property
from .._formats.flatbuffer import Table, identifier, root
from .._formats.source import Malformed, Source, check_beside, opened
from ..lowlevel import lib
from . import _schema as schema
from ._schema import Entry, Group, ModuleState, Properties, Root, State, Tensor
from ._storable import DataLossWarning

T = TypeVar("T")


def load_checkpoint(path: FilePath) -> Checkpoint:
    """Reads a checkpoint of ONNX Runtime Training, with its external data, for `restore`.

    The file has no hyperparameters and no current rate, so those of its groups are None.
    """
    return _load(expand(path), values=True)


def outline_checkpoint(path: FilePath) -> Checkpoint:
    """A checkpoint whose tensors have their shapes and dtypes, but not their values."""
    return _load(expand(path), values=False)


def _load(path: str, values: bool) -> Checkpoint:
    with ExitStack() as stack:

        def open_data() -> Source:
            check_beside(path, path + schema.DATA_SUFFIX)
            return stack.enter_context(opened(path + schema.DATA_SUFFIX))

        with opened(path) as source:
            return read_checkpoint(source, open_data, values)


def read_checkpoint(
    source: Source, open_data: Callable[[], Source], values: bool = True
) -> Checkpoint:
    if identifier(source) != schema.IDENTIFIER:
        raise Malformed("is not an ONNX Runtime checkpoint; `firmstep inspect` tells what it is")
    top = root(source)
    if (version := top.scalar(Root.VERSION, "i")) != schema.VERSION:
        raise Malformed(f"has format version {version}; firmstep reads version {schema.VERSION}")
    module = top.table(Root.MODULE)
    if module is None:
        raise Malformed("is damaged: it has no module state")
    data = open_data() if module.scalar(ModuleState.EXTERNAL, "?") else None
    reader = _Reader(module, data, values)
    groups = _by_name(top, Root.GROUPS, "groups", reader.group)
    stated = {name for group in groups.values() for name in group.state}
    if stated and (missing := reader.params.keys() - stated):
        raise Malformed(f"has optimizer state, but none for {min(missing)!r}")
    params = Parameters(reader.params)
    if not reader.nominal:
        params.frozen = reader.frozen
    return Checkpoint(
        params=params,
        frozen=reader.frozen,
        groups=sorted(groups.values(), key=lambda group: group.name != schema.GROUP),
        properties=_properties(top.table(Root.PROPERTIES)),
        algorithm=reader.algorithm,
        nominal=reader.nominal,
    )


def _by_name(
    parent: Table,
    slot: int,
    what: str,
    read: Callable[[str, Table], T],
    limit: int = lib.FSTEP_MAX_TENSORS,
) -> dict[str, T]:
    """Reads a vector of tables, each of which begins with its name."""
    items = {}
    for table in parent.tables(slot, what, limit):
        name = table.text(0, "bytes for a name", lib.FSTEP_MAX_NAME)
        if name in items:
            raise Malformed(f"has two {what} named {name!r}")
        items[name] = read(name, table)
    return items


class _Reader:
    def __init__(self, module: Table, data: Source | None, values: bool) -> None:
        self._data, self._values = data, values
        self.nominal: bool = module.scalar(ModuleState.NOMINAL, "?", False)
        self.algorithm: str | None = None
        self.params = _by_name(module, ModuleState.TRAINABLE, "tensors", self._tensor)
        self.frozen = _by_name(module, ModuleState.FROZEN, "tensors", self._tensor)
        if both := self.params.keys() & self.frozen.keys():
            raise Malformed(f"has {min(both)!r} as both trainable and frozen")

    def _tensor(self, name: str, table: Table) -> Array:
        data_type = table.scalar(Tensor.DATA_TYPE, "i")
        if (dtype := schema.DTYPES.get(data_type)) is None:
            raise Malformed(f"gives {name!r} the ONNX type {data_type}, which firmstep cannot hold")
        if self.nominal:  # whatever bytes it has are meaningless
            return np.empty(0, dtype)
        shape = table.numbers(Tensor.DIMS, "q", f"dimensions for {name!r}", lib.FSTEP_MAX_RANK)
        extent = math.prod(filter(None, shape)) * dtype.itemsize  # NumPy minds it even if empty
        if min(shape, default=0) < 0 or extent > sys.maxsize:
            raise Malformed(f"gives {name!r} the impossible shape {shape}")
        offset = table.scalar(Tensor.EXTERNAL_OFFSET, "q", -1)
        if offset >= 0:
            return self._external(name, offset, shape, dtype)
        offset, count = table.span(Tensor.RAW_DATA)
        if count != math.prod(shape) * dtype.itemsize:
            raise Malformed(f"has {count:,} bytes for {name!r}, a {dtype} tensor of shape {shape}")
        return table.source.array(offset, shape, dtype, self._values)

    def _external(self, name: str, offset: int, shape: tuple[int, ...], dtype: Any) -> Array:
        if self._data is None:
            raise Malformed(f"is damaged: it has no external data, yet says {name!r} lies there")
        try:
            return self._data.array(offset, shape, dtype, self._values)
        except Malformed as fault:
            raise Malformed(
                f"has {name!r} in its {schema.DATA_SUFFIX} file, which {fault}"
            ) from None

    def group(self, name: str, table: Table) -> GroupRecord:
        step = table.scalar(Group.STEP, "q")
        if step < 0:
            raise Malformed(f"gives group {name!r} the step count {step}")
        states = _by_name(table, Group.STATES, "states", self._moments)
        return GroupRecord(
            name=name,
            step_count=step,
            initial_lr=float(table.scalar(Group.INITIAL_LR, "f")),
            state={param: {"step": step, **moments} for param, moments in states.items()},
        )

    def _moments(self, name: str, table: Table) -> dict[str, Array]:
        if name not in self.params or self.nominal:
            raise Malformed(f"has optimizer state for {name!r}, but no such trainable weights")
        stored = _by_name(table, State.MOMENTS, f"moments of {name!r}", self._tensor, limit=2)
        algorithm = next((a for a, keys in schema.MOMENTS.items() if set(keys) == set(stored)), "")
        if not algorithm or self.algorithm not in (None, algorithm):
            raise Malformed(f"gives {name!r} unexpected moments: {list(stored)}")
        self.algorithm = algorithm
        return dict(self._renamed(name, stored, schema.MOMENTS[algorithm]))

    def _renamed(
        self, name: str, stored: dict[str, Array], keys: dict[str, str | None]
    ) -> Iterator[tuple[str, Array]]:
        for theirs, ours in keys.items():
            moment, shape = stored[theirs], self.params[name].shape
            if moment.dtype != np.float32 or moment.shape != shape:
                raise Malformed(
                    f"has {theirs} of {name!r} as {moment.dtype} of shape {moment.shape}, "
                    f"not float32 of shape {shape}"
                )
            if ours:
                yield ours, moment
            elif self._values and moment.view(np.uint32).any():  # a signalling NaN could trap
                message = f"{theirs} is not zero, but ONNX Runtime's SGD ignores it; it is left out"
                warnings.warn(message, DataLossWarning, stacklevel=1)


def _properties(bag: Table | None) -> dict[str, Property]:
    if bag is None:
        return {}
    values: dict[int, Callable[[str, Table], Property]] = {
        Properties.INTS: lambda _, entry: int(entry.scalar(Entry.VALUE, "q")),
        Properties.FLOATS: lambda _, entry: float(entry.scalar(Entry.VALUE, "f")),
        Properties.STRINGS: lambda _, entry: entry.text(Entry.VALUE),
    }
    properties: dict[str, Property] = {}
    for slot, read in values.items():
        entries = _by_name(bag, slot, "properties", read)
        if both := entries.keys() & properties.keys():
            raise Malformed(f"has two properties named {min(both)!r}")
        properties |= entries
    return properties
