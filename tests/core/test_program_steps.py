"""The promises over a whole step, with the stored programs and without torch."""

import gc
import signal
import sys
import tracemalloc

import numpy as np
import pytest

import firmstep
from firmstep import InvalidArgument, MemoryAllocationFailed, NonFiniteGradient
from support.programs import FOLDER, NAMES, example, refused, snapshot, stored, tagger_data


def trained(steps=2, **settings):
    session = stored().session(**settings)
    for step in range(steps):
        session.train_step(*tagger_data(8, step))
    return session


@pytest.mark.parametrize("name", NAMES)
def test_a_stored_program_gives_what_float64_torch_gave(name):
    session, batch, expected = (
        stored(name).session(),
        example(name),
        np.load(FOLDER / f"{name}.npz"),
    )
    assert session.eval_step(*batch) == pytest.approx(expected["evaluation"], rel=1e-5)
    output = session.predict(*(batch if name == "functions" else batch[:-1]))
    np.testing.assert_allclose(output, expected["output"], atol=1e-5)
    _, gradients = session.module.forward_backward(*batch)
    for key in (key for key in expected if key.startswith("gradient ")):
        np.testing.assert_allclose(gradients[key.split()[1]], expected[key], atol=2e-6, rtol=1e-4)


# ---- Fixed memory ----


@pytest.mark.parametrize("shift", [0, 1, 2, 31, 32, 63])
def test_the_planned_size_works_at_any_alignment_and_one_byte_less_fails(shift):
    program = stored()
    size = program.plan.nbytes
    memory = np.full(size + 192, 0xFF, np.uint8)  # NaN throughout
    start = -memory.ctypes.data % 64 + 64 + shift
    with pytest.raises(MemoryAllocationFailed) as failure:
        program.session(arena=memory[start : start + size - 1])
    assert (failure.value.required, failure.value.available) == (size, size - 1)
    assert (memory == 0xFF).all()

    session = trained(arena=memory[start : start + size])
    assert snapshot(session) == snapshot(trained())
    assert (memory[:start] == 0xFF).all() and (memory[start + size :] == 0xFF).all()
    module = session.module
    moments = session.optimizer.state["head.weight"]["exp_avg"]
    arrays = *module.parameters.values(), *module.gradients.values(), *module.buffers.values()
    assert all(np.shares_memory(array, memory) for array in (*arrays, moments))


@pytest.mark.parametrize(
    "settings",
    [{}, {"state_dtype": "int8"}, {"amsgrad": True}, {"accumulate": 2}, {"optimizer": "sgd"}],
    ids=str,
)
def test_the_budget_that_a_refusal_asks_for_is_exact(settings):
    with pytest.raises(MemoryAllocationFailed) as failure:
        stored().session(budget=1, **settings)
    required = failure.value.required
    assert trained(budget=required, **settings).footprint.total == required
    with pytest.raises(MemoryAllocationFailed):
        stored().session(budget=required - 1, **settings)


def test_the_parts_of_the_plan_add_up():
    plan = stored().plan
    assert sum(plan.parts.values()) == plan.nbytes and min(plan.parts.values()) > 0
    assert f"{plan.nbytes:,} B" in str(plan)


def test_an_arena_has_one_session_at_a_time():
    arena = bytearray(stored().plan.nbytes)
    with pytest.raises(InvalidArgument, match="lr"):
        stored().session(arena=arena, lr=-1)
    first = trained(arena=arena)
    with refused(first, InvalidArgument, "lives in this arena"):
        stored().session(arena=arena)
    del first
    gc.collect()
    assert snapshot(trained(arena=arena)) == snapshot(trained())


def test_a_step_allocates_no_array_and_keeps_nothing():
    session, batch = stored("wide").session(), example("wide")
    session.train_step(*batch)
    tracemalloc.start()
    for _ in range(100):
        session.train_step(*batch)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 6000 < batch[0].nbytes  # Python's spare small objects, which carry the arguments


def test_a_step_is_one_call_into_the_core():
    session, batch, calls = trained(), tagger_data(8), []
    sys.setprofile(lambda _, event, what: event == "c_call" and calls.append(what.__name__))
    session.train_step(*batch)
    sys.setprofile(None)
    assert len([name for name in calls if name.startswith("fstep_")]) == 1


# ---- All or nothing ----

FAULTS = {
    "NaN": (0, np.nan, NonFiniteGradient, "NaN or infinity"),
    "infinity": (0, -np.inf, NonFiniteGradient, "NaN or infinity"),
    "a variance that overflows": (0, 1e30, NonFiniteGradient, "NaN or infinity"),
    "a large index": (
        1,
        11,
        InvalidArgument,
        "words.* 11, but takes 0 to 10: see row 5 of input 1",
    ),
    "a negative index": (1, -1, InvalidArgument, "-1, but takes 0 to 10: see row 5 of input 1"),
    "an index that wraps in 32 bits": (1, 1 << 32, InvalidArgument, r"input 1 .* beyond 2\^24"),
    "a large label": (2, 5, InvalidArgument, "5, but takes 0 to 4: see row 5 of input 2"),
    "a negative label": (2, -2, InvalidArgument, "-2, but takes 0 to 4: see row 5 of input 2"),
}


def spoiled(number, value):
    batch = tagger_data(8, 9)
    batch[number].reshape(8, -1)[5, -1] = value
    return batch


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("nonfinite", ["raise", "skip"])
def test_a_bad_batch_leaves_no_trace(fault, nonfinite):
    number, value, kind, message = FAULTS[fault]
    session = trained(nonfinite=nonfinite)
    if nonfinite == "skip" and kind is NonFiniteGradient:
        session.train_step(*spoiled(number, value))
        assert session.optimizer.skipped_steps == 1
    else:
        with refused(session, kind, message):
            session.train_step(*spoiled(number, value))
    session.train_step(*tagger_data(8, 2))
    assert snapshot(session) == snapshot(trained(3))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_batch_changes_nothing_while_accumulating(fault):
    number, value, kind, message = FAULTS[fault]
    session = trained(3, accumulate=2)
    assert session.pending_batches == 1
    with refused(session, kind, message):
        session.train_step(*spoiled(number, value))
    session.train_step(*tagger_data(8, 3))
    assert snapshot(session) == snapshot(trained(4, accumulate=2))


def test_accumulating_applies_the_mean_gradient():
    module = stored().session().module
    sums = {name: np.zeros(value.shape) for name, value in module.parameters.items()}
    for step in range(3):
        for name, gradient in module.forward_backward(*tagger_data(8, step))[1].items():
            sums[name] += gradient
    session = trained(3, accumulate=3, optimizer="sgd", lr=0.5)
    for name, value in session.module.parameters.items():
        np.testing.assert_allclose(value, module.parameters[name] - sums[name] / 6, atol=1e-6)
    np.testing.assert_equal(dict(session.module.buffers), dict(module.buffers))


def test_a_step_that_only_the_optimizer_refuses_leaves_the_buffers_alone():
    session = trained()
    session.module.parameters["head.weight"][...] *= 1e25
    with refused(session, NonFiniteGradient, "gradient"):
        session.train_step(*tagger_data(8))


@pytest.mark.parametrize("accumulate", [1, 2])
def test_an_infinite_gradient_behind_a_finite_loss_is_named(accumulate):
    session = trained(accumulate=accumulate)
    weights = session.module.parameters
    for name in ("words.weight", "norm.weight", "norm.bias", "last_norm.bias"):
        weights[name][...] = 0
    for name in ("last_norm.weight", "head.weight"):
        weights[name][...] *= 1e25
    with refused(session, NonFiniteGradient, r"gradient.*'\w+\.weight'"):
        session.train_step(*tagger_data(8))


def test_forward_backward_moves_the_buffers_only_if_all_is_finite():
    session = trained()
    before = snapshot(session)
    assert np.isnan(session.module.forward_backward(*spoiled(0, np.nan))[0])
    assert snapshot(session) == before
    session.module.forward_backward(*tagger_data(8))
    changed = {name for name, value in snapshot(session).items() if value != before[name]}
    assert changed == session.module.buffers.keys()


def test_evaluating_and_predicting_change_nothing():
    session = trained()
    session.eval_step(*tagger_data(8))
    session.predict(*tagger_data(30)[:2])
    session.train_step(*tagger_data(8, 2))
    assert snapshot(session) == snapshot(trained(3))


@pytest.mark.parametrize("accumulate", [1, 2])
def test_ctrl_c_falls_between_steps(accumulate):
    session, unbroken = (stored("wide").session(threads=1, accumulate=accumulate) for _ in "ab")
    batch = example("wide")
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for attempt in range(20):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 1e-4 * (attempt + 1))
                while True:
                    session.train_step(*batch)
            if session.pending_batches == accumulate:
                session.flush()
    finally:
        signal.signal(signal.SIGALRM, previous)
    for _ in range(session.optimizer.step_count * accumulate + session.pending_batches):
        unbroken.train_step(*batch)
    assert snapshot(session) == snapshot(unbroken)


# ---- The same bits ----


@pytest.mark.parametrize("name", NAMES)
def test_every_backend_and_number_of_threads_gives_the_same_run(name):
    def run(**choice):
        session, batch = stored(name).session(lr=0.01, max_grad_norm=1, **choice), example(name)
        losses = [session.train_step(*(x[:rows] for x in batch)) for rows in (None, 2, 3, None)]
        return losses, session.eval_step(*batch), snapshot(session)

    expected = run(threads=1)
    for backend in firmstep.backends():
        assert run(backend=backend, threads=2) == expected
    for threads in (3, 5, 100):
        assert run(threads=threads) == expected
