"""The budget is exact, it is all the memory that is used, and it is there from the start."""

import gc
import math
import mmap
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from firmstep import SGD, AdamW, InvalidArgument, MemoryAllocationFailed, plan
from support import strategies
from support.optimizers import STATE_DTYPES, bits, ones, refused, run_python

RESIDENT = """
    def resident():
        with open("/proc/self/smaps_rollup") as file:
            return 1024 * int(file.read().split("Anonymous:")[1].split()[0])
"""


@given(st.data(), strategies.kinds, strategies.shapes_by_name, st.sampled_from(STATE_DTYPES))
def test_the_planned_size_works_and_one_byte_less_does_not(data, kind, shapes, state_dtype):
    options = data.draw(strategies.settings_for(kind)) | {"state_dtype": state_dtype}
    need = plan(shapes, kind.algorithm, **options)
    params = {name: ones(*shape) for name, shape in shapes.items()}
    assert plan(params, kind.algorithm, **options) == need
    arena = np.empty(need.nbytes + 64, np.uint8)[data.draw(st.integers(0, 63)) :]
    for way in ({"budget": need.nbytes - 1}, {"arena": arena[: need.nbytes - 1]}):
        with pytest.raises(MemoryAllocationFailed) as caught:
            kind(params, **options, **way)
        assert (caught.value.required, caught.value.available) == (need.nbytes, need.nbytes - 1)
    for way in ({}, {"budget": need.nbytes}, {"arena": arena, "budget": need.nbytes}):
        assert kind(params, **options, **way).memory == (need.nbytes, need.nbytes)


@pytest.mark.parametrize("defer_state", [False, True])
def test_a_dirty_arena_gives_the_same_bits_and_its_neighbours_stay_unwritten(defer_state):
    def train(**options):
        opt = AdamW([ones(33), ones(2, 3)], defer_state=defer_state, **options)
        opt.step([None, ones(2, 3)])
        opt.allocate_state()
        opt.step([ones(33), ones(2, 3)])
        return bits(opt)

    size = plan([(33,), (2, 3)]).nbytes
    memory = np.full(size + 200, 0xFF, np.uint8)
    assert train(arena=memory[101:], budget=size) == train()
    assert {*memory[:101], *memory[101 + size :]} == {0xFF}


@pytest.mark.parametrize("shape", [(), (1,), (7, 9), (3,) * 8, (1000, 1000)])
@pytest.mark.parametrize("tensors", [1, 1000])
def test_adamw_takes_8_bytes_a_weight_and_little_else(shape, tensors):
    names = [f"layers.{i}.weight" for i in range(tensors)]
    weights = tensors * math.prod(shape)
    need = plan(dict.fromkeys(names, shape))
    assert 8 * weights < need.nbytes <= 8 * weights + 256 * tensors + len("".join(names)) + 1024


def test_the_size_of_the_state_follows_the_number_of_moments():
    shapes = [(1024,)]
    assert plan(shapes, "sgd").state_bytes == 0
    assert plan(shapes, "SGD", momentum=0.9).state_bytes == 4096
    assert plan(shapes, amsgrad=True).state_bytes == 3 * 4096


@pytest.mark.parametrize(
    "shapes", [[(2**62,)], [(2**60,)] * 2, [(2**32, 2**32)], [(-1,)], [(1.5,)]]
)
def test_an_impossible_shape_has_no_plan(shapes):
    with pytest.raises(InvalidArgument, match=r"address space|shape"):
        plan(shapes)


def test_a_plan_that_exceeds_the_system_is_an_error_not_a_crash():
    huge = np.lib.stride_tricks.as_strided(ones(1), (2**58,), (4,))
    with pytest.raises(MemoryAllocationFailed, match="the system has no room"):
        AdamW([huge])


def test_the_table_accounts_for_every_byte():
    need = plan({f"t{i}": (i, 50) for i in range(30)})
    title, *rows, total = str(need).splitlines()
    assert title == "AdamW with float32 state: 30 tensors, 21,750 weights"
    assert rows[0].split()[:4] == ["t29", "29", "x", "50"]
    sizes = [int(row.split(" B ")[0].split()[-1].replace(",", "")) for row in (*rows, total)]
    assert sum(sizes[:-1]) == sizes[-1] == need.nbytes


def test_the_message_gives_both_sizes_and_the_choices_that_fit():
    params = [ones(640) for _ in range(4)]
    with pytest.raises(MemoryAllocationFailed) as caught:
        AdamW(params, budget="8KiB")
    message = str(caught.value)
    kib = caught.value.required / 1024
    assert f"AdamW needs {kib:.1f} KiB for 4 tensors but the budget is 8 KiB" in message
    assert 'fits: state_dtype="int8"' in message
    assert "SGD without momentum" in message
    assert AdamW(params, budget="8KiB", state_dtype="int8").memory.used <= 8192
    required = caught.value.required
    with pytest.raises(MemoryAllocationFailed, match=f"{required:,} bytes .* {required - 1:,} b"):
        AdamW(params, budget=required - 1)


def test_deferred_state_is_reserved_for_all_of_a_step_or_for_none():
    params, gradients = ({"a": ones(100), "b": ones(100)} for _ in range(2))
    need = plan(params).nbytes
    opt = AdamW(params, lr=0.1, weight_decay=0.5, defer_state=True, budget=need - 1)
    assert opt.memory.used == need - plan(params).state_bytes
    for attempt in (lambda: opt.step(gradients), opt.allocate_state) * 2:
        with refused(opt, MemoryAllocationFailed) as caught:
            attempt()
        assert (caught.value.required, caught.value.available) == (need, need - 1)
    opt.step({"a": ones(100)})
    assert params["a"] == pytest.approx(0.85, abs=1e-6)
    assert opt.state["b"] == {"step": 0}


def test_a_group_is_added_whole_inside_the_budget_or_not_at_all():
    first, second = {"a": ones(10)}, {"b": ones(20), "c": ones(30)}
    need = plan([{"params": first}, {"params": second}]).nbytes
    opt = AdamW(first, budget=need - 1)
    with refused(opt, MemoryAllocationFailed, "raise the budget"):
        opt.add_group(second)
    opt = AdamW(first, budget=need)
    opt.add_group(second)
    assert opt.memory == (need, need)


@pytest.mark.parametrize(
    "arena", [bytes(4096), 4096, np.zeros(8192, np.uint8)[::2], np.zeros(999, object)], ids=type
)
def test_an_arena_must_be_a_plain_writable_buffer(arena):
    with pytest.raises(InvalidArgument, match="arena must be"):
        AdamW([ones(1)], arena=arena)


def test_an_arena_serves_one_optimizer_at_a_time():
    arena = memoryview(mmap.mmap(-1, 8192))
    opt = AdamW([ones(1)], arena=arena[:4096])
    with refused(opt, match="another optimizer"):
        AdamW([ones(1)], arena=arena[4095:])
    assert AdamW([ones(1)], arena=arena[4096:]).memory.budget == 4096
    del opt
    gc.collect()  # the traceback of the refusal held it
    assert AdamW([ones(1)], arena=arena).memory.budget == 8192


@pytest.mark.parametrize("options", ["", "defer_state=True", "defer_state=True, arena=fresh"])
def test_the_pages_of_the_plan_are_touched_at_once_and_the_rest_of_the_budget_never(options):
    output = run_python(f"""{RESIDENT}
    import mmap
    fresh = mmap.mmap(-1, 256 << 20, mmap.MAP_PRIVATE)
    a, b, g = (np.ones(2 << 20, np.float32) for _ in range(3))
    start = resident()
    opt = firmstep.AdamW([a], budget="256MiB", threads=1, {options})
    built = resident()
    opt.add_group([b])
    grown = resident()
    opt.step([g, g])
    print(*(size / 2**20 for size in (built - start, grown - start, resident() - grown)))
    """)
    built, grown, stepped = map(float, output.split())
    assert 15.5 < built < 22
    assert 31.5 < grown < 38
    assert stepped < 0.5


def test_turning_momentum_on_touches_the_pages_of_its_deferred_state():
    output = run_python(f"""{RESIDENT}
    opt = firmstep.SGD([np.ones(4 << 20, np.float32)], budget="64MiB", defer_state=True)
    start = resident()
    opt.groups[0].momentum = 0.9
    print((resident() - start) / 2**20)
    """)
    assert 13 < float(output) < 20


@pytest.mark.parametrize("state_dtype", STATE_DTYPES)
def test_a_step_allocates_nothing_that_grows_with_the_tensors(state_dtype):
    opt = AdamW([ones(500, 500).T, ones(250_000)], state_dtype=state_dtype, max_grad_norm=1)
    gradients = [ones(500, 500), ones(500_000)[::-2]]
    tracemalloc.start()
    opt.step(gradients)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 16_000


def test_a_million_steps_take_no_more_memory_than_the_first_thousand():
    output = run_python(f"""{RESIDENT}
    opt = firmstep.AdamW({{"w": np.ones(8, np.float32)}}, nonfinite="skip")
    for step in range(1_010_000):
        opt.step({{"w": np.full(8, step % 3 - 1 if step % 101 else np.nan, np.float32)}})
        if step == 1000:
            start = resident()
    print(opt.step_count, resident() - start, np.abs(opt.params["w"]).max())
    """)
    steps, growth, weight = map(float, output.split())
    assert steps == 1_000_000
    assert growth < 256 * 1024
    assert weight < 1


def test_100000_tensors_with_few_comparisons_of_names():
    class Name(str):
        comparisons = 0
        __hash__ = str.__hash__

        def __eq__(self, other):
            Name.comparisons += 1
            assert Name.comparisons < 2_000_000
            return str.__eq__(self, other)

    weights, slopes = np.zeros((100_000, 2), np.float32), np.arange(200_000, dtype=np.float32)
    opt = SGD({Name(i): row for i, row in enumerate(weights)}, lr=1, momentum=0.5)
    opt.step({Name(i): slopes[2 * i : 2 * i + 2] for i in reversed(range(100_000))})
    assert (weights.ravel() == -slopes).all()
