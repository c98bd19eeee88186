"""The executor without Python, under sanitizers; and the verifier, which lets it check nothing."""

from dataclasses import replace

import pytest

import firmstep
from firmstep.lowlevel import ffi, lib
from support.instructions import OneInstruction, Operand
from support.native import CORE, ENGINE, POOL, SANITIZERS, build, run
from support.programs import FOLDER, NAMES, PATHS, Draft

SOURCES = FOLDER / "run.c", POOL, *CORE, *ENGINE


def test_the_stored_programs_use_all_that_the_executor_has():
    code = [instruction for name in NAMES for instruction in Draft(name).instructions()]
    assert {i.head.kernel for i in code} == {*range(lib.FSTEP_KERNELS)}
    assert {o.function for i in code for o in i.operations} == {*range(lib.FSTEP_FUNCTIONS)}
    assert {o.region for i in code for o in i.operands} == {*range(lib.FSTEP_REGIONS)}
    assert {i.stage.ordered for i in code if i.stage.threaded and i.stage.capacity > 1} == {0, 1}


def with_frozen_weights_read_as(dtype, width):
    draft = Draft("functions")
    for instruction in draft.instructions():
        b = instruction.operands[-2]
        if instruction.head.kernel == PRODUCT and b.region == lib.FSTEP_REGION_CONSTANT:
            b.dtype, b.offset = dtype, b.offset * 4 // width
    return draft


def with_heavy_stages(name, folder):
    """Threads then share each instruction of a single row."""
    draft = Draft(name)
    assert draft.header.routines[lib.FSTEP_TRAINING].fewest_rows == 1
    for instruction in draft.instructions():
        instruction.stage.heavy = True
    return draft.save(folder / f"heavy {name}.fprog")


def test_no_access_strays_and_nothing_is_undefined(tmp_path):
    small = [
        with_frozen_weights_read_as(dtype, width).save(tmp_path / f"{width}.fprog")
        for dtype, width in ((lib.FSTEP_BFLOAT16, 2), (lib.FSTEP_INT8, 1))
    ]
    harness = build(tmp_path / "run", *SANITIZERS, "-Og", "-g1", *SOURCES, "-pthread", "-lm")
    *digests, heavy = run(harness, *small, *PATHS, with_heavy_stages("sliced", tmp_path)).split()
    assert len(set(digests)) == len(PATHS) + len(small) and heavy == digests[-1]


def test_threads_do_not_race(tmp_path):
    options = "-Og", "-fsanitize=thread", "-DREAL_THREADS", "-pthread", "-lm"
    harness = build(tmp_path / "run", *SOURCES, *options)
    fixed_addresses = "setarch", "-R"  # which an older ThreadSanitizer needs
    paths = [with_heavy_stages(name, tmp_path) for name in NAMES[2:]]
    assert len(run(*fixed_addresses, harness, *paths).splitlines()) == 2


# ---- The verifier ----

MAP, PRODUCT, TAKE = lib.FSTEP_KERNEL_MAP, lib.FSTEP_KERNEL_PRODUCT, lib.FSTEP_KERNEL_TAKE
SCATTER, PICK, UNPICK = lib.FSTEP_KERNEL_SCATTER, lib.FSTEP_KERNEL_PICK, lib.FSTEP_KERNEL_UNPICK
HUGE = 0xFFFFFFFF


class Parts:
    """The first of each kind of structure in a draft."""

    def __init__(self, draft):
        self.draft, self.header, self.code = draft, draft.header, list(draft.instructions())
        self.training, _, self.prediction = draft.header.routines
        self.input, self.output, self.weight, self.buffer, self.counter = map(
            draft.tensor, range(5)
        )
        self.stage = self.code[0].stage

    def kernel(self, kind):
        return next(i for i in self.code if i.head.kernel == kind)

    def operand(self, region):
        return next(o for i in self.code for o in i.operands if o.region == region)

    def last_stride(self, kind, operand, stride):
        instruction = self.kernel(kind)
        instruction.strides[operand][instruction.head.loops - 1] = stride


# Each is a statement about `p`, the Parts of a sound program.
DAMAGE = """
p.header.tensors.size = 0
p.header.tensors.offset += 2
p.header.tensors.offset = 0
p.header.text.size = 0
p.header.text.size -= 1
p.header.text.size = HUGE
p.header.notes.offset = p.header.constants.offset
p.header.state.size = p.header.size
p.header.constants.size += 1
p.header.most_rows += 1
p.header.most_rows = HUGE
p.header.input_count += 1
p.header.input_count -= 1
p.header.input_count = 33
p.header.noise_count = p.header.state.size - 7
p.input.name = p.header.text.size
p.input.rank = 9
p.input.rank = 0
p.input.order[0] = 1
p.input.order[0] = 200
p.input.sizes[1] = 0
p.input.sizes[1] -= 1
p.input.sizes[1] = HUGE
p.input.dtype = 200
p.input.dtype = lib.FSTEP_BFLOAT16
p.input.dtype = lib.FSTEP_UINT8
p.input.role = lib.FSTEP_ROLE_WEIGHT
p.output.dtype = lib.FSTEP_INT32
p.output.sizes[1] -= 1
p.weight.per_row = 1
p.weight.offset += 1
p.weight.offset = p.header.state.size
p.weight.update = p.training.work_size - 1
p.weight.dtype = lib.FSTEP_INT32
p.weight.role = lib.FSTEP_ROLE_INPUT
p.buffer.update = HUGE
p.counter.dtype = lib.FSTEP_INT32
p.counter.rank, p.counter.sizes[0] = 1, 2
p.training.fewest_rows = 0
p.training.fewest_rows = p.header.most_rows + 1
p.training.work_size = HUGE
p.training.loss = p.training.work_size
p.training.inputs = 0
p.training.code.size -= 4
p.training.code.size += 4
p.training.code.offset = p.header.state.offset
p.training.code = p.prediction.code
p.prediction.work_size = 0
p.stage.instruction_count = HUGE
p.stage.extent = 0
p.stage.extent = HUGE
p.stage.slice = 0
p.stage.capacity = 0
p.stage.local_offset = HUGE
p.stage.local_size = HUGE
p.kernel(MAP).head.kernel = lib.FSTEP_KERNELS
p.kernel(MAP).head.loops = 0
p.kernel(MAP).head.loops = 13
p.kernel(MAP).head.outputs = 0
p.kernel(MAP).head.outputs = 40
p.kernel(MAP).head.temporaries = 24
p.kernel(MAP).head.split = 13
p.kernel(MAP).head.layer = p.header.text.size
p.kernel(MAP).sizes[0] = 0
p.kernel(MAP).sizes[0] = HUGE
p.kernel(MAP).operands[0].offset = p.training.work_size
p.kernel(MAP).operands[0].region = lib.FSTEP_REGION_NOISE
p.kernel(MAP).operands[0].region = lib.FSTEP_REGION_LOCAL
p.kernel(MAP).operands[0].region = lib.FSTEP_REGIONS
p.kernel(MAP).operands[0].dtype = lib.FSTEP_INT64
p.last_stride(MAP, 0, -(1 << 31))
p.operand(lib.FSTEP_REGION_INPUT).number = 32
p.operand(lib.FSTEP_REGION_INPUT).offset += 1
p.operand(lib.FSTEP_REGION_STATE).dtype = 200
p.operand(lib.FSTEP_REGION_STATE).offset = p.header.state.size // 4
p.operand(lib.FSTEP_REGION_CONSTANT).dtype = 200
p.operand(lib.FSTEP_REGION_CONSTANT).dtype = lib.FSTEP_INT64
p.operand(lib.FSTEP_REGION_CONSTANT).offset = p.header.constants.size // 4
p.operand(lib.FSTEP_REGION_OUTPUT).offset += 1
p.operand(lib.FSTEP_REGION_NOISE).offset = HUGE
p.kernel(MAP).operations[0].function = lib.FSTEP_FUNCTIONS
p.kernel(MAP).operations[0].result = 24
p.kernel(MAP).operations[0].result = p.kernel(MAP).head.outputs
p.kernel(MAP).operations[0].arguments[2] = 0
p.kernel(MAP).operations[0].arguments[1] = 255
p.kernel(MAP).head.kernel = PRODUCT
p.kernel(PRODUCT).head.kernel = MAP
p.kernel(PRODUCT).head.kernel = TAKE
p.kernel(PRODUCT).head.kernel = PICK
p.kernel(PRODUCT).operands[1].region = lib.FSTEP_REGION_NOISE
p.last_stride(PRODUCT, 0, 0)
p.kernel(TAKE).head.split = 0
p.kernel(TAKE).sizes[0] += 1000
p.kernel(SCATTER).sizes[0] += 100000
p.kernel(PICK).head.kernel = UNPICK
p.kernel(UNPICK).head.kernel = PICK
p.last_stride(PICK, 0, 0)
p.last_stride(PICK, 1, 0)
p.last_stride(UNPICK, 2, 0)
"""
DAMAGE_TO_SLICES = """
p.operand(lib.FSTEP_REGION_LOCAL).number = HUGE
p.operand(lib.FSTEP_REGION_LOCAL).offset += 1 << 20
next(i.stage for i in p.code if i.stage.local_size).local_size = 1
next(i.stage for i in p.code if i.stage.local_size).capacity += 1000
next(i.stage for i in p.code if i.stage.per_row).extent += 1
"""
CASES = [
    (name, line)
    for name, lines in (("tagger", DAMAGE), ("sliced", DAMAGE_TO_SLICES))
    for line in lines.strip().splitlines()
]


@pytest.mark.parametrize(("name", "damage"), CASES)
def test_an_unsound_program_is_refused_although_its_checksum_is_right(tmp_path, name, damage):
    parts = Parts(Draft(name))
    exec(damage, {**globals(), "p": parts})
    with pytest.raises(firmstep.InvalidExternalData, match="would reach outside its memory"):
        firmstep.load_program(parts.draft.save(tmp_path / "net.fprog"))


def one_sum(results=1, **changes):
    """Sums of four constants, each into a float of the output."""
    outputs = [Operand([0], offset) for offset in range(results)]
    sums = [("sum", slot, results) for slot in range(results)]
    program = OneInstruction("map", [4], outputs, [Operand([1], region="constant")], sums)
    return replace(program, output_size=8, constants=bytes(16), **changes)


def one_take(sizes):
    still = [0] * len(sizes)
    inputs = [Operand(still, region="constant")] * 2
    return OneInstruction("take", sizes, [Operand(still)], inputs)


def one_product(a):
    zero = Operand([0], region="constant")
    return OneInstruction("product", [1], [Operand([1])], [a, zero, zero])


def reading(operand, **changes):
    return one_sum(inputs=[operand], **changes)


@pytest.mark.parametrize(
    ("sound", "unsound"),
    [
        (one_sum(4), one_sum(5)),
        (
            one_sum(temporaries=1, operations=[("copy", 2, 1), ("sum", 0, 2)]),
            one_sum(temporaries=1, operations=[("sum", 2, 1), ("sum", 0, 1)]),
        ),
        (one_sum(outputs=[Operand([1])]), one_sum(outputs=[Operand([2])])),
        (reading(Operand([1], region="constant")), reading(Operand([0], region="constant"))),
        (reading(Operand([-1], 3, "constant")), reading(Operand([-1], 2, "constant"))),
        (
            reading(Operand([1], 0, "local"), split=0),
            reading(Operand([-1], 3, "local"), split=0),
        ),
        (one_take([1, 1]), one_take([1])),
        (one_take([1 << 24, 1]), one_take([(1 << 24) + 1, 1])),
        (
            one_product(Operand([0], 0, "constant")),
            one_product(Operand([0], 0, "constant", "int8")),
        ),
    ],
    ids=range(9),
)
def test_what_a_kernel_assumes_is_checked_to_the_edge(sound, unsound):
    sound.open()
    with pytest.raises(firmstep.InvalidExternalData, match="would reach outside its memory"):
        unsound.open()


def test_the_c_api_refuses_bad_pointers_and_rows():
    image = firmstep.load_program(PATHS[0]).image
    error, opened = ffi.new("fstep_error *"), ffi.new("fstep_program **")
    data, null = ffi.from_buffer(image.data), ffi.NULL

    def reason(function, *arguments):
        return error.reason if function(*arguments, error) else None

    assert reason(lib.fstep_open_program, data, len(data), null) == lib.FSTEP_NULL_ARGUMENT
    for pointer in (null, data + 1):
        assert reason(lib.fstep_open_program, pointer, 200, opened) == lib.FSTEP_BAD_POINTER

    arena, made = (
        ffi.new("char[]", lib.fstep_engine_bytes(image.header)),
        ffi.new("fstep_engine **"),
    )
    good = [image.header, lib.FSTEP_FASTEST, arena, len(arena), made]
    for place in (0, 2, 4):
        arguments = *good[:place], null, *good[place + 1 :]
        assert reason(lib.fstep_create_engine, *arguments) == lib.FSTEP_NULL_ARGUMENT
    assert reason(lib.fstep_create_engine, good[0], 99, *good[2:]) == lib.FSTEP_BAD_BACKEND
    assert reason(lib.fstep_create_engine, *good) is None

    zeros, out = ffi.new("int64_t[]", 999), ffi.new("float[]", 99)
    odd, batch = ffi.cast("float *", ffi.cast("char *", zeros) + 1), [zeros] * 3
    for arguments, expected in [
        ((made[0], batch, 8, out), None),
        ((null, batch, 8, out), lib.FSTEP_NULL_ARGUMENT),
        ((made[0], null, 8, out), lib.FSTEP_NULL_ARGUMENT),
        ((made[0], batch, 8, null), lib.FSTEP_NULL_ARGUMENT),
        ((made[0], batch, 0, out), lib.FSTEP_BAD_ROWS),
        ((made[0], batch, 9, out), lib.FSTEP_BAD_ROWS),
        ((made[0], [zeros, zeros, null], 8, out), lib.FSTEP_BAD_POINTER),
        ((made[0], [odd, zeros, zeros], 8, out), lib.FSTEP_BAD_POINTER),
    ]:
        assert reason(lib.fstep_evaluate, *arguments) == expected
    assert reason(lib.fstep_predict, made[0], [zeros, zeros, null], 8, out) is None
    for output in (null, odd):
        assert reason(lib.fstep_predict, made[0], batch, 8, output) == lib.FSTEP_BAD_POINTER
    assert reason(lib.fstep_train, made[0], null, batch, 8, out, null) == lib.FSTEP_NULL_ARGUMENT
    assert reason(lib.fstep_train, null, null, batch, 8, out, null) == lib.FSTEP_NULL_ARGUMENT
    assert reason(lib.fstep_accumulate, made[0], null, batch, 8, out) == lib.FSTEP_NULL_ARGUMENT
    for whole, expected in (
        (-(1 << 24), lib.FSTEP_BAD_INDEX),
        (-(1 << 24) - 1, lib.FSTEP_INEXACT_INPUT),
    ):
        words = ffi.new("int64_t[]", [whole] * 99)
        assert reason(lib.fstep_predict, made[0], [zeros, words, null], 8, out) == expected
    image.header.routines[lib.FSTEP_PREDICTION].code.size = 0
    assert reason(lib.fstep_predict, made[0], batch, 8, out) == lib.FSTEP_NO_ROUTINE


def test_the_c_api_of_trainers_and_stores_refuses_what_is_missing_or_foreign():
    program, error, null = firmstep.load_program(PATHS[0]), ffi.new("fstep_error *"), ffi.NULL
    session = program.session()
    engine, optimizer = session.module.cdata, session.optimizer.handle
    hyper = lib.fstep_get_hyper(optimizer.groups()[0])
    made = ffi.new("fstep_engine **"), ffi.new("fstep_optimizer **")
    good = [program.image.header, optimizer.config, hyper, null, 0, *made]
    calls = [
        *((lib.fstep_create_trainer, *good[:i], null, *good[i + 1 :]) for i in (0, 1, 2, 5, 6)),
        (lib.fstep_flush, null, optimizer.cdata, null),
        (lib.fstep_save_engine, null, optimizer.cdata, null, 0, null),
        (lib.fstep_load_engine, null, optimizer.cdata, null, 0, null),
    ]
    for function, *arguments in calls:
        assert function(*arguments, error) and error.reason == lib.FSTEP_NULL_ARGUMENT

    bad = ffi.new("fstep_hyper *", hyper[0])
    bad.lr = -1
    assert lib.fstep_create_trainer(*good[:2], bad, *good[3:], error)
    assert error.reason == lib.FSTEP_BAD_RATE

    other, batch = firmstep.load_program(PATHS[1]).session(), [ffi.new("int64_t[]", 999)] * 3
    assert lib.fstep_accumulate(
        engine, other.optimizer.handle.cdata, batch, 8, ffi.new("float *"), error
    )
    assert error.reason == lib.FSTEP_OUTSIDE_SUM
