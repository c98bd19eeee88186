"""Writes ONNX Runtime's checkpoints, without a second copy of the tensors in memory."""

import os
import struct
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, BinaryIO

import numpy as np

from .._base.errors import InvalidArgument
from .._base.files import FilePath, expand, replacing
from .._base.tensors import Array
from .._formats.checkpoint.model import Checkpoint, GroupRecord, Property
from .._formats.kinds import ORT_CHECKPOINT, check_replaceable
from .._formats.source import check_beside
from . import _schema as schema
from ._schema import Entry, Group, ModuleState, Properties, Root, State, Tensor
from ._storable import DataLossWarning, as_stored

_MAX_INLINE_BYTES = 1800 * 2**20  # where ONNX Runtime switches too; a FlatBuffer ends at 2 GiB
_TABLE_BYTES = 1200  # the most that a tensor's name and shape take
_DATA_TYPES = {dtype: number for number, dtype in schema.DTYPES.items()}


def save_checkpoint(checkpoint: Checkpoint, path: FilePath, *, external_data: bool = False) -> None:
    """Writes a checkpoint that ONNX Runtime Training can resume from, atomically and durably.

    What its format never stores, such as hyperparameters, is listed in a `DataLossWarning`. What
    its optimizer could not go on with, such as amsgrad, is an error, and nothing is written.
    Tensors go to the file `path + ".data"` if `external_data` is set or they pass 1800 MiB.
    """
    save(checkpoint, expand(path), external_data=external_data)


def save(
    checkpoint: Checkpoint, path: str, *, external_data: bool = False, force: bool = False
) -> None:
    """`force` replaces a file of any kind."""
    stored, lost = as_stored(checkpoint)
    if not force:
        check_replaceable(path, ORT_CHECKPOINT)
    if lost:
        message = f"{path}: an ONNX Runtime checkpoint does not store {'; nor '.join(lost)}"
        warnings.warn(message, DataLossWarning, stacklevel=3)
    inline = Layout(stored, external=False) if _fits_inline(stored) else None
    if inline and not external_data:
        _replace(path, inline)
        return
    data = path + schema.DATA_SUFFIX
    check_beside(path, data)
    if os.path.exists(data) and not (force or os.path.exists(path)):
        raise InvalidArgument(
            f"{data} belongs to no checkpoint, and would be lost; "
            "save under another name, or remove it first"
        )
    if os.path.exists(path) and os.path.exists(data):
        # Two files cannot be replaced as one, so a checkpoint that needs no second stands in.
        if not inline:
            raise InvalidArgument(
                f"{path} is too large to replace together with its {schema.DATA_SUFFIX} file, "
                "without risking both to a power cut; save under a new name"
            )
        _replace(path, inline)
    external = Layout(stored, external=True)
    with replacing(path, alone=True) as file:  # which takes its place only after its data has
        external.write(file)
        with replacing(data) as data_file:
            external.write_data(data_file)


def _replace(path: str, layout: "Layout") -> None:
    with replacing(path) as file:
        layout.write(file)


def _fits_inline(stored: Checkpoint) -> bool:
    states = [state for group in stored.groups for state in group.state.values()]
    arrays = (array for each in (stored.params, stored.frozen, *states) for array in each.values())
    return stored.nominal or sum(a.nbytes + _TABLE_BYTES for a in arrays) < _MAX_INLINE_BYTES


class Layout:
    """The tables of a checkpoint from `as_stored`, built in memory, and the place of each tensor.

    A FlatBuffer's offsets point forward, so inline tensors can be streamed after the tables.
    """

    def __init__(self, stored: Checkpoint, external: bool) -> None:
        import flatbuffers  # only writing needs it, so `firmstep plan` works without the extra

        self._builder = builder = flatbuffers.Builder()
        self._nominal, self._external = stored.nominal, external
        self._arrays: list[Array] = []
        self._data_bytes = 0
        module = self._module(stored)
        groups = self._vector(map(self._group, stored.groups))
        properties = self._properties(stored.properties)
        self._start(Root, {Root.MODULE: module, Root.GROUPS: groups, Root.PROPERTIES: properties})
        builder.PrependInt32Slot(Root.VERSION, schema.VERSION, 0)
        builder.Finish(builder.EndObject(), schema.IDENTIFIER)

    def write(self, file: BinaryIO) -> None:
        file.write(self._builder.Output())
        for array in () if self._external else self._arrays:
            file.write(struct.pack("<I", array.nbytes))
            _write_array(file, array)
            file.write(bytes(-array.nbytes % 4))

    def write_data(self, file: BinaryIO) -> None:
        for array in self._arrays:
            _write_array(file, array)

    def _start(self, fields: Any, children: Mapping[Any, int]) -> None:
        self._builder.StartObject(len(fields))
        for slot, child in children.items():
            self._builder.PrependUOffsetTRelativeSlot(slot, child, 0)

    def _table(self, fields: Any, children: Mapping[Any, int]) -> int:
        self._start(fields, children)
        return self._end()

    def _end(self) -> int:
        return int(self._builder.EndObject())

    def _text(self, text: str) -> int:
        return int(self._builder.CreateString(text))

    def _vector(self, tables: Iterable[int]) -> int:
        built = list(tables)
        self._builder.StartVector(4, len(built), 4)
        for table in reversed(built):
            self._builder.PrependUOffsetTRelative(table)
        return int(self._builder.EndVector())

    def _tensors(self, arrays: Mapping[str, Array]) -> int:
        return self._vector(self._tensor(name, array) for name, array in arrays.items())

    def _tensor(self, name: str, array: Array) -> int:
        builder = self._builder
        dims = builder.CreateNumpyVector(np.array(() if self._nominal else array.shape, "<i8"))
        array = np.empty(0, array.dtype) if self._nominal else array
        self._start(Tensor, {Tensor.NAME: self._text(name), Tensor.DIMS: dims})
        builder.PrependInt32Slot(Tensor.DATA_TYPE, _DATA_TYPES[array.dtype], 0)
        if self._external:
            builder.PrependInt64Slot(Tensor.EXTERNAL_OFFSET, self._data_bytes, -1)
            self._data_bytes += array.nbytes
        else:
            # The builder works backwards: Offset() is the distance to the end of the tables.
            builder.PrependUint32Slot(Tensor.RAW_DATA, 4 + builder.Offset() + self._data_bytes, 0)
            self._data_bytes += 4 + array.nbytes + -array.nbytes % 4
        self._arrays.append(array)
        return self._end()

    def _module(self, stored: Checkpoint) -> int:
        params, frozen = self._tensors(stored.params), self._tensors(stored.frozen)
        self._start(ModuleState, {ModuleState.TRAINABLE: params, ModuleState.FROZEN: frozen})
        self._builder.PrependBoolSlot(ModuleState.NOMINAL, self._nominal, False)
        self._builder.PrependBoolSlot(ModuleState.EXTERNAL, self._external, False)
        return self._end()

    def _group(self, group: GroupRecord) -> int:
        states = self._vector(
            self._table(State, {State.NAME: self._text(name), State.MOMENTS: self._tensors(each)})
            for name, each in group.state.items()
        )
        self._start(Group, {Group.NAME: self._text(group.name), Group.STATES: states})
        self._builder.PrependInt64Slot(Group.STEP, group.step_count, 0)
        self._builder.PrependFloat32Slot(Group.INITIAL_LR, group.initial_lr, 0)
        return self._end()

    def _properties(self, properties: Mapping[str, Property]) -> int:
        vectors = {
            slot: self._vector(
                self._entry(*p) for p in properties.items() if isinstance(p[1], kind)
            )
            for slot, kind in zip(Properties, (int, float, str), strict=True)
        }
        return self._table(Properties, vectors)

    def _entry(self, name: str, value: Property) -> int:
        if isinstance(value, str):
            return self._table(
                Entry, {Entry.NAME: self._text(name), Entry.VALUE: self._text(value)}
            )
        builder = self._builder
        self._start(Entry, {Entry.NAME: self._text(name)})
        prepend = builder.PrependInt64Slot if isinstance(value, int) else builder.PrependFloat32Slot
        prepend(Entry.VALUE, value, None)  # no default, since -0.0 would pass for 0
        return self._end()


def _write_array(file: BinaryIO, array: Array) -> None:
    file.write(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).reshape(-1).data)
