"""Each kernel against NumPy, on random loops, strides and types, many of which no compiler emits.

The values are small whole numbers, so every sum is exact in any order.
"""

import math

import numpy as np
import pytest

import firmstep
from support.instructions import OneInstruction, Operand, shortcuts

# Mostly small, and sometimes at or just past the length of a vector, a list or a tile.
SIZES = [*range(1, 10), *range(1, 6), 15, 16, 17, 32, 33, 48, 64, 70, 257, 300, 4200]
DTYPES = ["float32"] * 4 + ["bfloat16", "int8"] * 2 + ["int32", "int64", "uint8"]
UNTOUCHED = 1000


class Case:
    """Lays operands out at random, and gives NumPy their elements at each point of the loops."""

    def __init__(self, seed, kernel, loops=None, sizes=None):
        self.random = np.random.default_rng(seed)
        while not sizes or (loops and math.prod(sizes) > 40_000):
            sizes = self.random.choice(SIZES, loops).tolist()
        self.sizes, self.program = sizes, OneInstruction(kernel, [*sizes], [], [])

    def some(self, loops):
        return [loop for loop in loops if self.random.random() < 0.7]

    def _lay_out(self, moving, as_vector):
        """The loops that it moves along come in any order and direction, and may leave gaps."""
        tidy, last = self.random.random() < 0.5, len(self.sizes) - 1
        order = self.random.permutation(moving) if self.random.random() < 0.5 else moving
        order = sorted(order, key=lambda loop: as_vector and loop == last)
        strides, offset, span = [0] * len(self.sizes), 0, 1
        for loop in reversed(order):
            plain = tidy or (as_vector and loop == last)
            span += 0 if plain else int(self.random.integers(3))
            strides[loop] = span if plain or self.random.random() < 0.8 else -span
            offset += span * (self.sizes[loop] - 1) * (strides[loop] < 0)
            span *= self.sizes[loop]
        steps = zip(np.indices(self.sizes, sparse=True), strides, strict=True)
        return Operand(strides, offset), offset + sum(i * stride for i, stride in steps), span

    def output(self, moving, as_vector=True):
        """Its place in the output at each point."""
        operand, places, span = self._lay_out(moving, as_vector)
        first, self.program.output_size = self.program.output_size, self.program.output_size + span
        operand.offset += first
        self.program.outputs.append(operand)
        return places + first

    def input(self, moving, as_vector=False, below=None):
        """Its value at each point. With `below`, the values are indices."""
        operand, places, span = self._lay_out(moving, as_vector)
        dtypes = ["float32"] if as_vector else ["float32", "int32", "int64"] if below else DTYPES
        operand.dtype, program = str(self.random.choice(dtypes)), self.program
        values = self.random.integers(
            0 if below or operand.dtype == "uint8" else -8, below or 8, span
        )
        if operand.dtype == "bfloat16":  # which only constants can be
            operand.region, operand.offset = (
                "constant",
                operand.offset + len(program.constants) // 2,
            )
            program.constants += values.astype("<f4").view("<u2")[1::2].tobytes()
        else:
            operand.region, operand.number = "input", len(program.arrays)
            program.arrays.append(values.astype(operand.dtype))
        program.inputs.append(operand)
        return values[places]

    def cut_first_loop(self):
        program = self.program
        program.split, program.extent, program.sizes[0] = 0, self.sizes[0], 1
        program.slice = int(self.random.integers(1, 5))
        program.ordered = not program.outputs[0].strides[0]

    def blank(self):
        return np.full(self.program.output_size + 1, UNTOUCHED, np.float32)

    def check(self, expected):
        backends = firmstep.backends()
        for backend, threads in [*((each, 1) for each in backends), (backends[0], 3)]:
            found = self.program.predict(self.blank(), backend, threads)
            assert np.array_equal(found, expected), (backend, threads, self.program)


def test_a_map_copies_between_any_layouts():
    for seed in range(300):
        case = Case(seed, "map", loops := 1 + seed % 5)
        to, values = case.output(range(loops), as_vector=False), case.input(case.some(range(loops)))
        case.program.operations = [("absolute", 0, 1)]
        expected = case.blank()
        expected[to] = abs(values)
        case.check(expected)


@pytest.mark.parametrize(
    ("function", "ufunc", "start"), [("sum", np.add, 0), ("max", np.maximum, -np.inf)]
)
def test_a_map_reduces_over_any_loops(function, ufunc, start):
    for seed in range(200):
        case = Case(seed, "map", loops := 1 + seed % 5)
        to = case.output([loop for loop in range(loops) if case.random.random() < 0.5])
        values = case.input([*case.some(range(loops - 1)), loops - 1])
        case.program.operations = [(function, 0, 1)]
        if loops > 1 and seed % 3 == 0:
            case.cut_first_loop()
        expected = case.blank()
        expected[to] = start
        ufunc.at(expected, to.ravel(), values.ravel().astype(np.float32))
        case.check(expected)


FORMULAS = {
    "ADD": np.add,
    "SUBTRACT": np.subtract,
    "MULTIPLY": np.multiply,
    "FUSED": lambda a, b, c: a * b + c,
    "RELU": lambda a: np.maximum(a, 0),
    "GATE": lambda a, b: np.where(a > 0, b, 0),
}


@pytest.mark.parametrize(("outputs", "operands", "per_channel", "operations"), shortcuts())
def test_each_map_that_has_loops_of_its_own(outputs, operands, per_channel, operations):
    for seed in range(24):
        sizes = [2, 3, (1, 7, 40)[seed % 3], (5, 8, 16, 35, 70)[seed % 5]][seed % 4 // 2 :]
        case, everywhere, slots = Case(seed, "map", sizes=sizes), range(len(sizes)), {}
        for slot in range(operands):
            moving = everywhere
            if per_channel >> slot & 1 and seed % 8 != 7:
                moving = [*case.some(everywhere[:-2]), everywhere[-1]]
            if slot < outputs:
                slots[slot] = case.output(moving)
            else:
                slots[slot] = case.input(moving, as_vector=seed % 12 != 5).astype(np.float32)
        case.program.operations, case.program.temporaries = operations, 1
        expected, places = case.blank(), dict(slots)
        for function, result, *arguments in operations:
            values = [slots[slot] for slot in arguments]
            if function == "SUM":
                expected[places[result]] = 0
                np.add.at(expected, places[result].ravel(), values[0].ravel())
                continue
            slots[result] = FORMULAS[function](*values)
            if result < outputs:
                expected[places[result]] = slots[result]
        case.check(expected)


def check_product(case, kinds, depthwise):
    """`kinds` has a letter for each loop."""

    def loops(wanted):
        return [loop for loop, kind in enumerate(kinds) if kind in wanted]

    c = case.output(loops("gmn"))
    a = case.input(loops("gmkn" if depthwise else "gmk"), as_vector=True)
    b, start = case.input(loops("gkn")), case.input(case.some(loops("gn")))
    if kinds[0] != "n" and case.random.random() < 0.3:
        case.cut_first_loop()
    expected = case.blank()
    expected[c] = start
    np.add.at(expected, c.ravel(), (a * b).ravel().astype(np.float32))
    case.check(expected)


@pytest.mark.parametrize("kinds", ["n", "mn", "kn", "mkn", "gmkn", "mmkkn"])
def test_a_product_takes_any_layouts(kinds):
    for seed in range(80):
        check_product(Case(seed, "product", len(kinds)), kinds, depthwise=seed % 4 == 0)


@pytest.mark.parametrize(
    "sizes", [[11, 300, 130], [40, 16, 64], [300, 3, 48], [8, 520, 64], [1, 300, 300]], ids=str
)
def test_a_product_takes_more_than_a_panel(sizes):
    for seed in range(8):
        check_product(Case(seed, "product", sizes=sizes), "mkn", depthwise=False)


@pytest.mark.parametrize("kernel", ["take", "scatter"])
def test_an_index_points_into_a_table(kernel):
    for seed in range(100):
        case = Case(seed, kernel, loops := 2 + seed % 3)
        run, everywhere = range(1, loops), range(loops)
        to = case.output(run if kernel == "take" else [0, *case.some(run)], as_vector=False)
        values = case.input(everywhere if kernel == "take" else run)
        indices = case.input(case.some(run), below=case.sizes[0])[:1]
        expected = case.blank()
        if kernel == "take":
            expected[to[:1]] = np.take_along_axis(values, indices, 0)
        else:
            np.add.at(expected, np.take_along_axis(to, indices, 0), values[:1])
        case.check(expected)


@pytest.mark.parametrize("index", [-1, -0.5, 3, 1e30, np.nan])
@pytest.mark.parametrize("backend", firmstep.backends())
def test_an_index_outside_its_table_is_refused(index, backend):
    indices = Operand([0, 1], region="input")
    table = Operand([1, 0], region="constant")
    program = OneInstruction("take", [3, 2], [Operand([0, 1])], [table, indices], output_size=2)
    program.arrays, program.constants = [np.array([2, index], np.float32)], bytes(12)
    with pytest.raises(firmstep.InvalidArgument, match="index"):
        program.predict(np.zeros(2, np.float32), backend)


def test_pick_finds_the_first_maximum_of_each_window():
    for seed in range(100):
        case = Case(seed, "pick", 3)
        best, place = case.output([0, 2]), case.output([0, 2])
        values = case.input([0, 1, 2], as_vector=True, below=200)
        expected = case.blank()
        expected[best[:, 0]], expected[place[:, 0]] = values.max(1), values.argmax(1)
        case.check(expected)


def test_unpick_adds_each_value_at_its_place():
    for seed in range(100):
        case = Case(seed, "unpick", 3)
        to, values = case.output([0, 1, 2]), case.input([0, 2], as_vector=True)
        places = case.input([0, 2], as_vector=True, below=case.sizes[1])
        expected = case.blank()
        expected[np.take_along_axis(to, places[:, :1], 1)] += values[:, :1]
        case.check(expected)


@pytest.mark.parametrize("backend", firmstep.backends())
def test_every_kernel_reads_the_same_noise(backend):
    def run(kernel, sizes, inputs, operations=()):
        program = OneInstruction(
            kernel, sizes, [Operand([0, 1])], inputs, operations, output_size=64
        )
        program.constants = np.array([0, 1], np.float32).tobytes()
        return program.predict(np.zeros(64, np.float32), backend)

    noise, one_value = Operand([0, 1], 5, "noise"), Operand([0, 0], 5, "noise")
    zero, one = Operand([0, 0], 0, "constant"), Operand([0, 0], 1, "constant")
    expected = run("map", [1, 64], [noise], [("copy", 0, 1)])
    assert len(set(expected)) == 64
    assert (run("product", [1, 64], [one, noise, zero]) == expected).all()
    assert (run("take", [1, 64], [noise, zero]) == expected).all()
    assert (run("map", [1, 64], [one_value], [("copy", 0, 1)]) == expected[0]).all()
