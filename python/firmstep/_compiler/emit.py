"""Writes a program's bytes. firmstep_program.h has the structures, and cffi lays them out."""

import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._base.errors import InvalidArgument
from .._base.tensors import encode_name
from ..lowlevel import ffi, lib
from .memory import Layout, LocalMemory, localised
from .operations import map_code
from .shapes import Ints, Rows, Shape, Size, most
from .stages import Member, Stage
from .steps import Access, Buffer, Step

_MAGIC = b"\x89FPROG\r\n"
_LINE = 64
_WIDTHS = {"float32": 4, "bfloat16": 2, "int8": 1, "int64": 8}


class Tensor(NamedTuple):
    """A row of the program's table. `update` is a gradient, a next value or a counter's step."""

    name: str
    role: str
    dtype: str
    shape: Shape
    order: Ints
    buffer: Buffer | None = None
    update: Buffer | int = 0


class Routine(NamedTuple):
    layout: Layout
    loss: Buffer | None
    fewest_rows: int
    threaded: bool


def _struct(kind: str, **fields: Any) -> bytes:
    return bytes(ffi.buffer(ffi.new(f"fstep_{kind} *", fields)))


def _code_of(prefix: str, name: str) -> int:
    return int(getattr(lib, f"FSTEP_{prefix}{name.upper()}"))


class _Pool:
    """The state or the constants: buffers with values, one after another."""

    def __init__(self) -> None:
        self.offsets: dict[Buffer, int] = {}  # in bytes
        self.size = 0

    def add(self, buffer: Buffer) -> int:
        if buffer not in self.offsets:
            width = _WIDTHS[buffer.dtype]
            nbytes = buffer.size * width
            self.size += -self.size % (_LINE if nbytes >= 4 * _LINE else max(width, 4))
            self.offsets[buffer] = self.size
            self.size += nbytes
        return self.offsets[buffer]

    def write(self, section: "np.ndarray[Any, Any]") -> None:
        for buffer, offset in self.offsets.items():
            values = np.asarray(buffer.values)
            section[offset : offset + values.nbytes].view(values.dtype).reshape(values.shape)[
                ...
            ] = values


class Writer:
    """The last tensor must be the counter that noise depends on."""

    def __init__(self, rows: int, tensors: Sequence[Tensor], routines: Sequence[Routine]) -> None:
        self._text: dict[str, int] = {}
        self._text_size = 0
        self._state, self._constants = _Pool(), _Pool()
        self._table = b"".join(self._tensor(tensor, routines[0].layout) for tensor in tensors)
        self._code = [self._routine(routine) for routine in routines]
        self._routines = routines
        noise_count = tensors[-1].buffer
        assert noise_count
        self._facts = {
            "most_rows": rows,
            "input_count": sum(tensor.role == "input" for tensor in tensors),
            "noise_count": self._state.offsets[noise_count],
        }

    def finish(self, notes: Mapping[str, Any]) -> "np.ndarray[Any, np.dtype[np.uint8]]":
        text = b"".join(encode_name(name) + b"\0" for name in self._text)
        small = [self._table, text, json.dumps(notes).encode(), *self._code]
        sections, size = [], ffi.sizeof("fstep_program")
        for length in (*map(len, small), self._state.size, self._constants.size):
            size += -size % _LINE
            sections.append((size, length))
            size += length
        if size >= 1 << 32:
            raise InvalidArgument("a program holds at most 4 GiB of weights")

        spare = np.zeros(size + _LINE, np.uint8)
        data = spare[-spare.ctypes.data % _LINE :][:size]
        for (offset, length), content in zip(sections, small, strict=False):
            data[offset : offset + length] = np.frombuffer(content, np.uint8)
        self._state.write(data[sections[-2][0] :])
        self._constants.write(data[sections[-1][0] :])
        names = "tensors", "text", "notes", "state", "constants"
        header = _struct(
            "program",
            magic=list(_MAGIC),
            version=lib.FSTEP_PROGRAM_VERSION,
            size=size,
            routines=list(map(_routine_header, self._routines, sections[3:-2])),
            **dict(zip(names, (*sections[:3], *sections[-2:]), strict=True)),
            **self._facts,
        )
        data[: len(header)] = np.frombuffer(header, np.uint8)
        checked = ffi.offsetof("fstep_program", "size")
        data[checked - 4 : checked].view("<u4")[0] = zlib.crc32(data[checked:].data)
        return data

    def _name(self, name: str) -> int:
        if name not in self._text:
            self._text[name] = self._text_size
            self._text_size += len(encode_name(name)) + 1
        return self._text[name]

    def _tensor(self, tensor: Tensor, training: Layout) -> bytes:
        if len(tensor.shape) > lib.FSTEP_MAX_RANK:
            raise InvalidArgument(f"{tensor.name} has more than {lib.FSTEP_MAX_RANK} dimensions")
        update = tensor.update
        return _struct(
            "program_tensor",
            name=self._name(tensor.name),
            role=_code_of("ROLE_", tensor.role),
            dtype=_code_of("", tensor.dtype),
            rank=len(tensor.shape),
            per_row=any(isinstance(size, Rows) for size in tensor.shape),
            offset=self._state.add(tensor.buffer) if tensor.buffer else 0,
            update=update if isinstance(update, int) else training.offsets[update],
            sizes=list(map(_per_row, tensor.shape)),
            order=list(tensor.order),
        )

    def _routine(self, routine: Routine) -> bytes:
        """Unsliced steps in a row share a stage, since that is quicker to run."""
        layout = routine.layout
        groups: list[tuple[int, list[bytes]]] = []
        for number, stage in enumerate(layout.stages):
            if not (groups and stage.extent == 1 == layout.stages[groups[-1][0]].extent):
                groups.append((number, []))
            for member in stage.members:
                groups[-1][1].append(self._instruction(member, number, layout))
        return b"".join(
            _stage_header(routine, number, len(code)) + b"".join(code) for number, code in groups
        )

    def _instruction(self, member: Member, number: int, layout: Layout) -> bytes:
        local = layout.local_memory[number]
        step, split = _with_fewest_loops(localised(member, layout.stages[number], local.offsets))
        if len(step.shape) > lib.FSTEP_MAX_LOOPS:
            raise InvalidArgument(f"cannot compile {step.layer}: it has too many dimensions")
        sizes = [_per_row(size) for size in step.shape]
        if split is not None:
            sizes[split] = most(step.shape[split]) // most(layout.stages[number].extent)
        operations, temporaries = map_code(step) if step.kernel == "map" else ([], 0)
        count = len(step.outputs) + len(step.inputs)
        operands = step.operands if step.kernel == "map" else list(map(step.operand, range(count)))
        header = _struct(
            "instruction",
            kernel=_code_of("KERNEL_", step.kernel),
            loops=len(sizes),
            outputs=len(step.writes),
            operands=len(operands),
            temporaries=temporaries,
            operations=len(operations),
            split=len(sizes) if split is None else split,
            ordered=member.ordered,
            per_row=sum(
                1 << i for i, n in enumerate(step.shape) if isinstance(n, Rows) and i != split
            ),
            layer=self._name(step.layer),
        )
        code = bytes(
            byte
            for function, result, arguments in operations
            for byte in (
                _code_of("FUNCTION_", function),
                result,
                *(arguments + 2 * arguments[:1])[:3],
            )
        )
        encoded = (self._operand(access, local, layout) for access in operands)
        return b"".join([header, _words(sizes), *encoded, code, bytes(-len(code) % 4)])

    def _operand(self, access: Access, local: LocalMemory, layout: Layout) -> bytes:
        buffer = access.buffer
        region, number, offset = buffer.region, buffer.number, access.offset
        if buffer in local.offsets:
            region, number = "local", local.offsets[buffer]
        elif region == "work":
            offset += layout.offsets[buffer]
        elif region in ("state", "constant"):
            pool = self._state if region == "state" else self._constants
            offset += pool.add(buffer) // _WIDTHS[buffer.dtype]
        head = _struct(
            "operand",
            region=_code_of("REGION_", region),
            dtype=_code_of("", buffer.dtype),
            number=number,
            offset=offset,
        )
        return head + _words(access.strides)


def _words(values: Sequence[int]) -> bytes:
    return np.array(values, "<i4").tobytes()


def _per_row(size: Size) -> int:
    return size.each if isinstance(size, Rows) else size


def _with_fewest_loops(member: Member) -> tuple[Step, int | None]:
    step, split = member.step, member.split
    end = len(step.shape) - (2 if step.sums_lanes or step.shape[-1] == 1 else 1)
    for loop in reversed(range(step.first_loop, end)):
        if loop + 1 != split and step.joins(loop):
            step = step.joined(loop)
            split = split - 1 if split is not None and split > loop else split
    return step, split


def _stage_header(routine: Routine, number: int, instructions: int) -> bytes:
    layout = routine.layout
    stage: Stage = layout.stages[number]
    local = layout.local_memory[number]
    return _struct(
        "stage",
        instruction_count=instructions,
        extent=_per_row(stage.extent),
        per_row=isinstance(stage.extent, Rows),
        threaded=routine.threaded and stage.is_worth_threads,
        ordered=any(member.ordered for member in stage.members),
        heavy=stage.is_heavy,
        slice=local.slice,
        capacity=local.capacity if local.size else most(stage.extent) + 1,
        local_offset=layout.offsets.get(number, 0),
        local_size=local.size,
    )


def _routine_header(routine: Routine, code: tuple[int, int]) -> dict[str, Any]:
    steps = (member.step for stage in routine.layout.stages for member in stage.members)
    inputs = {a.buffer.number for step in steps for a in step.reads if a.buffer.region == "input"}
    return {
        "code": code,
        "work_size": routine.layout.size,
        "loss": routine.layout.offsets[routine.loss] if routine.loss else 0,
        "inputs": sum(1 << number for number in inputs),
        "fewest_rows": routine.fewest_rows,
    }
