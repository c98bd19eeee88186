"""Checks a finished program from its bytes alone, sharing no code with the compiler.

It runs the program on fingerprints in place of floats. Each element's is a hash of the whole
formula behind it, down to the order of its sums. So if a program's results have the fingerprints of
a plan that reuses no memory, nothing that they need was overwritten, whatever the data.
"""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from firmstep.lowlevel import ffi, lib
from support.programs import Draft, Instruction

_ODD = np.uint64(0x9E3779B97F4A7C15)
_NOBODY = -1


def mix(*values):
    total = np.zeros(1, np.uint64)
    for value in values:
        total = (total + np.asarray(value, np.uint64) + _ODD) * _ODD
        total ^= total >> np.uint64(29)
    return total


def chain(start, terms, axes):
    """Adds terms along `axes`, in a way that tells every order from every other."""
    shape = [n if axis in axes else 1 for axis, n in enumerate(terms.shape)]
    powers = _ODD ** np.arange(np.prod(shape) + 1, dtype=np.uint64)
    return start * powers[-1:] + (terms * powers[-2::-1].reshape(shape)).sum(axes, keepdims=True)


def strided(memory, first, sizes, strides):
    """The core has verified that it stays inside."""
    return as_strided(memory[first:], sizes, [stride * memory.itemsize for stride in strides])


def still_axes(view):
    return tuple(axis for axis, stride in enumerate(view.strides) if not stride)


def once(view):
    """Without its repeats."""
    return view[tuple(slice(None if stride else 1) for stride in view.strides)]


class Slice(NamedTuple):
    begin: int
    count: int
    worker: int = 0
    room: int = 0  # the length that local memory is laid out for


class Checker(Draft):
    """`seen` counts the mechanisms that the program turned out to use."""

    def __init__(self, data):
        super().__init__(data=data)
        self.seen = Counter()

    def stages(self, kind):
        code = self.header.routines[kind].code
        offset = code.offset
        while offset < code.offset + code.size:
            stage, instructions = self.at("fstep_stage", offset), []
            offset += ffi.sizeof("fstep_stage")
            for _ in range(stage.instruction_count):
                instructions.append(Instruction(self, stage, offset))
                offset = instructions[-1].end
            yield stage, instructions

    def run(self, kind, rows, threads=1):
        """The fingerprints of a routine's results. It fails on a race, or on reading a blank."""
        routine = self.header.routines[kind]
        table = self.at("fstep_program_tensor", self.header.tensors.offset)
        tensors = [table[i] for i in range(self.header.tensors.size // ffi.sizeof(table[0]))]
        sizes = [math.prod(t.sizes[0 : t.rank]) for t in tensors]
        output = self.header.input_count
        self.rows, self.output = rows, routine.work_size  # the output lies behind the work memory
        length = sizes[output] * (rows if tensors[output].per_row else 1)
        self.memory = np.zeros(routine.work_size + length, np.uint64)
        self.written = np.zeros(self.memory.shape, bool)
        for stage, instructions in self.stages(kind):
            self._run_stage(stage, instructions, threads)

        spans = [(routine.loss, 1)]
        if kind == lib.FSTEP_PREDICTION:
            spans = [(self.output, length if routine.code.size else 0)]
        elif kind == lib.FSTEP_TRAINING:
            updated = lib.FSTEP_ROLE_WEIGHT, lib.FSTEP_ROLE_BUFFER
            spans += [
                (t.update, n) for t, n in zip(tensors, sizes, strict=True) if t.role in updated
            ]
        places = np.concatenate([np.arange(first, first + n) for first, n in spans])
        assert self.written[places].all(), "a result is never written"
        return self.memory[places]

    def _run_stage(self, stage, instructions, threads):
        extent = stage.extent * (self.rows if stage.per_row else 1)
        local = slice(stage.local_offset, stage.local_offset + stage.capacity * stage.local_size)
        assert bool(stage.ordered) == any(i.head.ordered for i in instructions)
        self._check_races(stage, instructions, extent, local)
        workers = min(threads, stage.capacity, extent) if stage.threaded else 1
        room = min(stage.slice, -(-extent // workers), stage.capacity // workers)
        for number, begin in enumerate(range(0, extent, room)):
            self.written[local] = False  # a slice can count on nothing that another has left
            part = Slice(begin, min(room, extent - begin), number % workers, room)
            for instruction in instructions:
                self._run_instruction(instruction, part)
        self.written[local] = False
        if room < extent:
            self.seen["slices"] += 1
            self.seen["threads"] += workers > 1
            self.seen["local memory"] += stage.local_size > 0
            self.seen["turns"] += stage.ordered
            self.seen["parts of rows"] += stage.per_row and stage.extent > 1

    def _check_races(self, stage, instructions, extent, local):
        """Any slice is made of whole units of the extent, so this holds for any count of threads.

        What a unit writes, no other may touch. An ordered instruction has its results to itself.
        """
        touches = []
        owners = np.full(self.memory.shape, _NOBODY)
        owners[local] = _NOBODY - 1
        for number, instruction in enumerate(instructions):
            head, whole = instruction.head, Slice(0, extent)
            assert extent == 1 or head.split < head.loops
            for index, operand in enumerate(instruction.operands):
                if operand.region in (lib.FSTEP_REGION_WORK, lib.FSTEP_REGION_OUTPUT):
                    view = strided(owners, *self._place(instruction, index, whole))
                    assert (once(view) == _NOBODY).all(), "local memory lies on something in use"
                    writes, unit = index < head.outputs, np.array(extent + number)
                    if extent > 1 and not (writes and head.ordered):
                        unit = np.repeat(np.arange(extent), instruction.sizes[head.split])
                        unit = unit.reshape(-1, *[1] * (head.loops - head.split - 1))
                    # An axis along which neither moves tells nothing new.
                    moves = np.broadcast_to(unit, view.shape)
                    pairs = zip(view.strides, moves.strides, strict=True)
                    needed = tuple(slice(None if a or b else 1) for a, b in pairs)
                    touches.append((view[needed], moves[needed], writes))
        if stage.threaded and extent > 1:
            for view, unit, writes in touches:
                if writes:
                    view[...] = unit
            for view, unit, _ in touches:
                assert ((view == unit) | (view == _NOBODY)).all(), "two slices race"

    def _place(self, instruction, index, part):
        """The first element, the sizes and the strides of an operand."""
        head, operand, stage = instruction.head, instruction.operands[index], instruction.stage
        sizes, strides = (
            list(x[0 : head.loops]) for x in (instruction.sizes, instruction.strides[index])
        )
        first = operand.offset + self.output * (operand.region == lib.FSTEP_REGION_OUTPUT)
        if operand.region == lib.FSTEP_REGION_LOCAL:
            share = part.worker * stage.local_size + operand.number
            first += stage.local_offset + share * part.room
        elif head.split < head.loops:
            first += part.begin * sizes[head.split] * strides[head.split]
        for loop in range(head.loops):
            times = self.rows if head.per_row >> loop & 1 else 1
            sizes[loop] *= part.count if loop == head.split else times
        return first, sizes, strides

    def _read_only(self, operand, first, sizes, strides):
        """A constant is known by its value, since plans store them in different orders."""
        loops = np.ix_(*(np.arange(n if s else 1) * s for n, s in zip(sizes, strides, strict=True)))
        names = sum(loops, first)
        if operand.region == lib.FSTEP_REGION_CONSTANT:
            kind = {lib.FSTEP_FLOAT32: "<u4", lib.FSTEP_BFLOAT16: "<u2"}.get(operand.dtype, "u1")
            pool = self.header.constants
            values = np.frombuffer(self.data, "u1", pool.size, pool.offset)
            names = np.ndarray(pool.size // np.dtype(kind).itemsize, kind, values)[names]
        return np.broadcast_to(mix(operand.region, operand.number, operand.dtype, names), sizes)

    def _run_instruction(self, instruction, part):
        head, views, marks = instruction.head, [], []
        for index, operand in enumerate(instruction.operands):
            place = self._place(instruction, index, part)
            if operand.region >= lib.FSTEP_REGION_STATE:
                views.append(self._read_only(operand, *place))
                continue
            views.append(strided(self.memory, *place))
            mark = once(strided(self.written, *place))
            continues = head.ordered and part.begin
            adds = continues or head.kernel in (lib.FSTEP_KERNEL_SCATTER, lib.FSTEP_KERNEL_UNPICK)
            assert mark.all() or (index < head.outputs and not adds), "it reads a blank"
            marks += [mark] * (index < head.outputs)
        for index, output in enumerate(views[: head.outputs]):
            for other, view in enumerate(views[index + 1 :], index + 1):
                if np.shares_memory(output, view):
                    # Only a map goes element by element. `_map` sees if it reads one too late.
                    assert head.kernel == lib.FSTEP_KERNEL_MAP and other >= head.outputs
                    assert output.__array_interface__ == view.__array_interface__
                    self.seen["in place"] += 1
        if head.kernel == lib.FSTEP_KERNEL_MAP:
            _map(instruction.operations, views, head.ordered and part.begin)
        else:
            _KERNELS[head.kernel](*views, continues=head.ordered and part.begin)
        for mark in marks:
            mark[...] = True


def _map(operations, views, continues):
    slots = dict(enumerate(views))
    for operation in operations:
        function, arguments = operation.function, [slots[a] for a in operation.arguments]
        if function > lib.FSTEP_FUNCTION_MAX:
            copies = function == lib.FSTEP_FUNCTION_COPY
            value = arguments[0].copy() if copies else mix(function, *arguments)
            if operation.result < len(views):
                views[operation.result][...] = value
            else:
                slots[operation.result] = value
            continue
        output, terms = views[operation.result], mix(function, arguments[0])
        start, axes = once(output) if continues else np.uint64(0), still_axes(output)
        if function == lib.FSTEP_FUNCTION_MAX:
            output[...] = start + terms.sum(axes, keepdims=True)
            continue
        if not output.strides[-1]:  # the last loop is summed by itself, in lanes
            terms = mix(chain(np.uint64(0), terms, axes[-1:]))
        output[...] = chain(start, terms, axes)


def _product(result, a, b, start, continues):
    axes = still_axes(result)
    first = tuple(slice(1 if axis in axes else None) for axis in range(result.ndim))
    once(result)[...] = chain((result if continues else start)[first], a * b, axes)


def _positions(table):
    return np.arange(len(table)).reshape(-1, *[1] * (table.ndim - 1))


def _take(result, table, indices, continues):
    """Any row of the table may be the one."""
    result[0] = mix(table, indices, _positions(table)).sum(0)


def _scatter(table, values, indices, continues):
    terms = mix(values, indices, _positions(table))
    once(table)[...] = chain(once(table), terms, still_axes(table))


def _taps(places):
    """Numbers the points of a window, whose loops come just before the last."""
    shape = [1] * places.ndim
    for axis in reversed(range(places.ndim - 1)):
        if places.strides[axis]:
            break
        shape[axis] = places.shape[axis]
    return np.arange(np.prod(shape)).reshape(shape)


def _pick(values, places, seen, continues):
    window = mix(seen, _taps(places)).sum(still_axes(places), keepdims=True)
    once(values)[...], once(places)[...] = mix(window, 0), mix(window, 1)


def _unpick(seen, values, places, continues):
    terms, taps = mix(values, places, _taps(places)), _taps(places)
    for tap in np.ndindex(taps.shape):  # windows may overlap, but not at the same tap
        at = tuple(i if n > 1 else slice(None) for i, n in zip(tap, taps.shape, strict=True))
        seen[at] += terms[at]


_KERNELS = {
    lib.FSTEP_KERNEL_PRODUCT: _product,
    lib.FSTEP_KERNEL_TAKE: _take,
    lib.FSTEP_KERNEL_SCATTER: _scatter,
    lib.FSTEP_KERNEL_PICK: _pick,
    lib.FSTEP_KERNEL_UNPICK: _unpick,
}
