"""The stored programs, and ways to look into a program or a session and to spoil one."""

import json
import zlib
from contextlib import contextmanager

import numpy as np
import pytest

import firmstep
from firmstep.lowlevel import ffi

from .native import ROOT

FOLDER = ROOT / "tests/core/programs"
NAMES = ["tagger", "functions", "wide", "sliced"]
PATHS = [FOLDER / f"{name}.fprog" for name in NAMES]


def stored(name="tagger"):
    return firmstep.load_program(FOLDER / f"{name}.fprog")


def example(name="tagger"):
    with np.load(FOLDER / f"{name}.npz") as arrays:
        return [arrays[key] for key in arrays if key.startswith("input")]


def tagger_data(rows, seed=0):
    random = np.random.default_rng(seed)
    x = random.standard_normal((rows, 3, 8), np.float32)
    return [x, random.integers(11, size=(rows, 4)), random.integers(5, size=rows)]


def snapshot(session):
    """All that a step changes."""
    optimizer, module = session.optimizer, session.module
    state = {
        (name, key): value
        for name in module.parameters
        for key, value in optimizer.state[name].items()
    }
    everything = {**module.parameters, **module.buffers, **state, "steps": optimizer.step_count}
    return {name: np.asarray(value).tobytes() for name, value in everything.items()}


@contextmanager
def refused(session, kind, match):
    before = snapshot(session)
    with pytest.raises(kind, match=match):
        yield
    assert snapshot(session) == before


class Draft:
    """A program's bytes, with its structures open to change."""

    def __init__(self, name="tagger", data=None):
        self.data = bytearray((FOLDER / f"{name}.fprog").read_bytes() if data is None else data)
        self.header = self.at("fstep_program", 0)

    def at(self, kind, offset):
        return ffi.cast(f"{kind} *", ffi.from_buffer(self.data) + offset)

    def tensor(self, role):
        table = self.at("fstep_program_tensor", self.header.tensors.offset)
        return next(table[i] for i in range(self.header.tensors.size) if table[i].role == role)

    def instructions(self):
        for routine in self.header.routines:
            offset = routine.code.offset
            while offset < routine.code.offset + routine.code.size:
                stage = self.at("fstep_stage", offset)
                offset += ffi.sizeof("fstep_stage")
                for _ in range(stage.instruction_count):
                    yield (instruction := Instruction(self, stage, offset))
                    offset = instruction.end

    @property
    def notes(self):
        return json.loads(self.data[self.header.notes.offset :][: self.header.notes.size])

    @notes.setter
    def notes(self, value):
        text, place = (
            value if isinstance(value, bytes) else json.dumps(value).encode(),
            self.header.notes,
        )
        assert len(text) <= place.size
        self.data[place.offset : place.offset + place.size] = text.ljust(place.size)

    def save(self, path, padding=0):
        """With a valid checksum, so that it reaches the verifier."""
        self.header.size += padding
        checked = self.data[ffi.offsetof("fstep_program", "size") :] + bytes(padding)
        self.header.checksum = zlib.crc32(checked)
        path.write_bytes(self.data + bytes(padding))
        return path


class Instruction:
    def __init__(self, draft, stage, offset):
        self._draft = draft  # which owns the bytes
        self.stage, self.head = stage, draft.at("fstep_instruction", offset)
        offset += ffi.sizeof("fstep_instruction")
        self.sizes, self.operands, self.strides = draft.at("uint32_t", offset), [], []
        offset += 4 * self.head.loops
        for _ in range(self.head.operands):
            self.operands.append(draft.at("fstep_operand", offset))
            self.strides.append(draft.at("int32_t", offset + ffi.sizeof("fstep_operand")))
            offset += ffi.sizeof("fstep_operand") + 4 * self.head.loops
        operations = draft.at("fstep_operation", offset)
        self.operations = [operations[i] for i in range(self.head.operations)]
        self.end = offset + -(-ffi.sizeof("fstep_operation") * self.head.operations // 4) * 4
