"""Builds a program of one instruction, whose outputs lie in the caller's array, and runs it."""

import re
import zlib
from dataclasses import dataclass, field

import numpy as np

from firmstep._base.cpu import BACKENDS
from firmstep._base.errors import call
from firmstep._base.threads import thread_pool
from firmstep.lowlevel import ffi, lib

from .native import ROOT


@dataclass
class Operand:
    strides: list
    offset: int = 0
    region: str = "output"
    dtype: str = "float32"
    number: int = 0


@dataclass
class OneInstruction:
    """`split` is the loop that the stage cuts up, which has `extent` times its own size."""

    kernel: str
    sizes: list
    outputs: list
    inputs: list
    operations: list = ()  # each is a function, and the slots of its result and its arguments
    temporaries: int = 0
    split: int | None = None
    extent: int = 1
    slice: int = 1
    ordered: bool = False
    repeats: int = 1  # of the whole stage
    output_size: int = 1
    arrays: list = field(default_factory=list)  # the batch
    constants: bytes = bytes(4)

    def predict(self, output, backend, threads=1):
        """Changes `output`, and returns it."""
        program, data = self.open()
        arena = ffi.new("char[]", lib.fstep_predictor_bytes(program))
        made = ffi.new("fstep_engine **")
        call(lib.fstep_create_predictor, program, BACKENDS[backend], arena, len(arena), made)
        pool = thread_pool(threads)
        lib.fstep_set_engine_threads(made[0], pool.parallel_for, pool.context, pool.size)
        lib.fstep_set_engine_yield(made[0], ffi.addressof(lib, "fstep_pool_yield"))
        batch = [*map(ffi.from_buffer, self.arrays), ffi.NULL]
        call(lib.fstep_predict, made[0], batch, 1, ffi.from_buffer("float[]", output))
        del data
        return output

    def open(self):
        """The program, and the bytes that it lies in."""
        data, opened = np.frombuffer(self.file(), np.uint8).copy(), ffi.new("fstep_program **")
        call(lib.fstep_open_program, ffi.from_buffer(data), data.size, opened)
        return opened[0], data

    def file(self):
        tensors = [_tensor("input", x.dtype.name, x.size) for x in self.arrays]
        tensors.append(_tensor("output", "float32", self.output_size))
        parts = [
            b"".join(tensors),
            b"one\0",
            self._stage() * self.repeats,
            bytes(8),
            self.constants,
        ]
        starts = np.cumsum([ffi.sizeof("fstep_program"), *map(len, parts)]).tolist()
        table, text, code, state, constants = zip(starts, map(len, parts), strict=False)
        empty = {"code": (code[0], 0), "work_size": 64, "fewest_rows": 1}
        header = _struct(
            "program",
            magic=list(b"\x89FPROG\r\n"),
            version=1,
            size=starts[-1],
            most_rows=1,
            input_count=len(self.arrays),
            tensors=table,
            text=text,
            notes=text,
            state=state,
            constants=constants,
            routines=[empty, empty, {**empty, "code": code, "inputs": 0xFFFFFFFF}],
        )
        checked = header[16:] + b"".join(parts)
        return header[:12] + zlib.crc32(checked).to_bytes(4, "little") + checked

    def _stage(self):
        operands = [*self.outputs, *self.inputs]
        stage = _struct(
            "stage",
            instruction_count=1,
            extent=self.extent,
            threaded=True,
            heavy=True,
            ordered=self.ordered,
            slice=self.slice,
            capacity=self.slice,
            local_size=64 // self.slice,
        )
        head = _struct(
            "instruction",
            kernel=_code("KERNEL_" + self.kernel),
            loops=len(self.sizes),
            outputs=len(self.outputs),
            operands=len(operands),
            temporaries=self.temporaries,
            operations=len(self.operations),
            split=len(self.sizes) if self.split is None else self.split,
            ordered=self.ordered,
        )
        operations = b"".join(
            bytes([_code("FUNCTION_" + function), result, *(arguments + arguments[:1] * 2)[:3]])
            for function, result, *arguments in self.operations
        )
        parts = stage, head, _words(self.sizes), *map(_operand, operands), operations
        return b"".join(parts) + bytes(-len(operations) % 4)


def _code(name):
    return getattr(lib, f"FSTEP_{name.upper()}")


def _struct(kind, **fields):
    return bytes(ffi.buffer(ffi.new(f"fstep_{kind} *", fields)))


def _words(values):
    return np.array(values, "<i4").tobytes()


def _tensor(role, dtype, size):
    codes = {"role": _code("ROLE_" + role), "dtype": _code(dtype)}
    return _struct("program_tensor", rank=1, sizes=[size], **codes)


def _operand(operand):
    codes = {"region": _code("REGION_" + operand.region), "dtype": _code(operand.dtype)}
    head = _struct("operand", number=operand.number, offset=operand.offset, **codes)
    return head + _words(operand.strides)


def shortcuts():
    """The C list of maps with loops of their own: (outputs, operands, per_channel, operations)."""
    source = (ROOT / "runtime/src/engine/kernels/shortcuts.inc").read_text()
    found = []
    for *numbers, text in re.findall(r"\{(\d), (\d), \d, (0x\w+), \{(.*?)\}\}", source, re.DOTALL):
        calls = re.findall(r"(\w+)\((?:([A-Z]+), )?(.*?)\)", text)
        operations = [(name or macro, *map(int, slots.split(","))) for macro, name, slots in calls]
        found.append((*(int(number, 0) for number in numbers), operations))
    assert found
    return found
