"""A program's bytes, verified by the core, and the tables in them."""

import json
import math
import os
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .._base.errors import InvalidExternalData, call, text
from .._base.files import FilePath, reading, replacing
from .._base.tensors import Array
from .._formats.kinds import OPENING_BYTES, PROGRAM, check_replaceable, kind_of
from .._formats.schema import KEY
from ..lowlevel import ffi, lib
from .mapped_file import MappedFile

_MAPPED_FROM = 16 << 20  # bytes; a smaller file is simply read
_LINE = 64  # bytes, on which sections start
_ROLES = ("input", "output", "weight", "buffer", "counter")
_DTYPES = {
    getattr(lib, f"FSTEP_{name.upper()}"): np.dtype(name)
    for name in ("float32", "int8", "int32", "int64", "uint8", "bool")
}
_NUMBERS = [np.dtype(code) for code in "?bBhHiIqQefd"]
_CHECKED_FROM = ffi.offsetof("fstep_program", "size")
_SOUND_NOTES: dict[str, Callable[[Any], bool]] = {
    "settings": lambda value: isinstance(value, dict) and "optimizer" in value,
    "budget": lambda value: value is None or (isinstance(value, int) and value >= 0),
    "identity": lambda value: isinstance(value, int | None),
    KEY: lambda value: isinstance(value, str | None),
    "fixed rows": lambda value: isinstance(value, str | None),
    "output dtype": lambda value: value is None or value in map(str, _NUMBERS),
}


class TensorInfo(NamedTuple):
    name: str
    role: str
    dtype: np.dtype[Any]
    sizes: tuple[int, ...]
    per_row: bool
    order: tuple[int, ...]
    cdata: Any

    def shape(self, rows: int = 1) -> tuple[int, ...]:
        return (rows * self.sizes[0], *self.sizes[1:]) if self.per_row else self.sizes

    def nbytes(self, rows: int = 1) -> int:
        return math.prod(self.shape(rows)) * self.dtype.itemsize

    def view(self, memory: Array) -> Array:
        """Of the bytes at the start of `memory`, with the source model's shape."""
        stored = np.ndarray([self.sizes[axis] for axis in self.order], self.dtype, memory)
        return stored.transpose(np.argsort(self.order))


class Image:
    def __init__(
        self, data: Array, origin: str = "the program", mapped: MappedFile | None = None
    ) -> None:
        self.data, self.origin, self.mapped = data, origin, mapped
        self.source: Any = None  # the OnnxFile, if it was compiled from one in this process
        opened = ffi.new("fstep_program **")
        call(
            lib.fstep_open_program,
            ffi.from_buffer(data),
            data.size,
            opened,
            describe=lambda *_: origin,
        )
        self._header = opened[0]
        self.tensors: list[TensorInfo] = []
        while tensor := lib.fstep_get_program_tensor(self._header, len(self.tensors)):
            self.tensors.append(self._describe(tensor))
        #: What training changes: the weights, buffers and counters.
        self.state_tensors = self.with_role("weight", "buffer", "counter")
        # Tensors that shared their bytes would let a small file ask for moments without end.
        if sum(tensor.nbytes() for tensor in self.state_tensors) > self.header.state.size:
            raise self.corrupt("its weights overlap")
        self.notes = self._read_notes()

    def _describe(self, tensor: Any) -> TensorInfo:
        return TensorInfo(
            name=text(lib.fstep_get_program_text(self._header, tensor.name)),
            role=_ROLES[tensor.role],
            dtype=_DTYPES[tensor.dtype],
            sizes=tuple(tensor.sizes[0 : tensor.rank]),
            per_row=bool(tensor.per_row),
            order=tuple(tensor.order[0 : tensor.rank]),
            cdata=tensor,
        )

    def _read_notes(self) -> dict[str, Any]:
        try:
            notes = dict(json.loads(self.section("notes").tobytes()))
        except (TypeError, ValueError, RecursionError):
            raise self.corrupt("its notes are no JSON object") from None
        for key, is_sound in _SOUND_NOTES.items():
            if not is_sound(notes.get(key)):
                raise self.corrupt(f"its note {key!r} makes no sense")
        return notes

    def corrupt(self, cause: str) -> InvalidExternalData:
        return InvalidExternalData(f"{self.origin} is corrupt: {cause}")

    @classmethod
    def read(cls, path: FilePath) -> "Image":
        with reading(path) as file:
            kind = kind_of(os.pread(file.fileno(), OPENING_BYTES, 0))
            if kind not in (None, PROGRAM):
                raise InvalidExternalData(f"{path} is {kind.title}, not a firmstep program")
            size = os.fstat(file.fileno()).st_size
            if kind is None or size < _MAPPED_FROM:  # the start of another file is enough to refuse
                return cls(np.fromfile(file, np.uint8, min(size, _MAPPED_FROM)), os.fspath(path))
            mapped = MappedFile(file, os.fspath(path))
        return cls(mapped.data, os.fspath(path), mapped)

    @property
    def header(self) -> Any:
        """Raises if the program's file has been written to. `Inputs.pointers` checks that too."""
        if self.mapped:
            self.mapped.check_unchanged()
        return self._header

    @property
    def work_size(self) -> int:
        """In floats. The routines take turns in one work memory."""
        return int(max(routine.work_size for routine in self.header.routines))

    def section(self, name: str) -> Array:
        section = getattr(self.header, name)
        return self.data[section.offset : section.offset + section.size]

    def with_role(self, *roles: str) -> list[TensorInfo]:
        return [tensor for tensor in self.tensors if tensor.role in roles]

    def write(self, path: FilePath, state: Array) -> None:
        """Saves the program with its notes as they are now, and `state` as its first weights."""
        check_replaceable(path, PROGRAM)
        with replacing(path) as file:
            file.writelines(self.parts(state, json.dumps(self.notes).encode()))

    def parts(self, state: Array, notes: bytes) -> list[Any]:
        """The program's bytes with another state and other notes. The notes are padded, so that
        the sections after them stay aligned."""
        old, first = self.header.notes, self.header.state.offset
        if first < old.offset + old.size:
            raise self.corrupt("its sections are out of order")
        growth = len(notes) - old.size + (old.size - len(notes)) % _LINE
        header = ffi.new("fstep_program *", self.header[0])
        sections = [header.tensors, header.text, header.state, header.constants]
        for section in sections + [routine.code for routine in header.routines]:
            section.offset += growth if section.offset > old.offset else 0
        header.notes.size, header.size = len(notes), header.size + growth
        parts: list[Any] = [
            self.data[ffi.sizeof("fstep_program") : old.offset].data,
            notes.ljust(old.size + growth, b"\0"),
            self.data[old.offset + old.size : first].data,
            state.data,
            self.data[first + state.size : self.header.size].data,
        ]
        header.checksum = zlib.crc32(bytes(ffi.buffer(header))[_CHECKED_FROM:])
        for part in parts:
            header.checksum = zlib.crc32(part, header.checksum)
        return [bytes(ffi.buffer(header)), *parts]
