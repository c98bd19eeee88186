"""NaN, infinity and huge gradients never reach the weights."""

import math

import numpy as np
import pytest

import firmstep
from firmstep import SGD, Adam, AdamW, NonFiniteGradient
from support.optimizers import KINDS, STATE_DTYPES, f32, ones, refused, snapshot

FLOAT_MAX = float(np.finfo(np.float32).max)


def test_infinity_at_the_very_end_stops_the_whole_step_and_a_retry_works():
    a, b = ones(5), ones(5)
    opt = AdamW({"a": a, "b": b}, lr=0.1, weight_decay=0)
    with refused(opt, NonFiniteGradient, "gradient 'b' holds NaN or infinity"):
        opt.step({"a": ones(5), "b": f32([1, 1, 1, 1, np.inf])})
    opt.step({"a": ones(5), "b": ones(5)})
    assert [*a, *b] == pytest.approx([0.9] * 10, abs=1e-6)


@pytest.mark.parametrize("backend", firmstep.backends())
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf, 1e30])
@pytest.mark.parametrize("stride", [1, 2])
def test_a_bad_number_is_seen_at_every_position(stride, bad, backend):
    opt = AdamW({"a": ones(3), "b": ones(150)}, weight_decay=0.5, backend=backend)
    for position in range(150):
        gradient = ones(150 * stride)[::stride]
        gradient[position] = bad
        with refused(opt, NonFiniteGradient, "'b'"):
            opt.step({"a": ones(3), "b": gradient})


@pytest.mark.parametrize("position", [0, 4095, 4096, 131_072, 199_999])
def test_a_bad_number_is_seen_by_whichever_thread_reads_it(position):
    opt = SGD({"a": ones(100_000), "b": ones(200_000)}, threads=2, max_grad_norm=1)
    gradient = ones(200_000)
    gradient[position] = np.nan
    with refused(opt, NonFiniteGradient, "'b'"):
        opt.step({"a": 1e38 * ones(100_000), "b": gradient})


def test_a_gradient_that_would_overflow_a_moment_is_refused_with_advice():
    opt = AdamW({"w": ones(1)})
    with refused(opt, NonFiniteGradient, "'w' is so large .* max_grad_norm"):
        opt.step({"w": f32([1e30])})


@pytest.mark.parametrize(("a", "b"), [(1e20, 1e30), (1e30, 1e20)])
def test_the_largest_gradient_decides_and_is_named(a, b):
    opt = AdamW({"a": ones(1), "b": ones(1)}, max_grad_norm=1e25)
    with refused(opt, NonFiniteGradient, "'a'" if a > b else "'b'"):
        opt.step({"a": f32([a]), "b": f32([b])})


def test_the_limit_applies_after_clipping():
    opt = AdamW({"w": ones(1)}, lr=0.1, weight_decay=0, max_grad_norm=1e25)
    with refused(opt, NonFiniteGradient):
        opt.step({"w": f32([1e30])})
    opt.max_grad_norm = 1
    opt.step({"w": f32([1e30])})
    assert opt.params["w"] == pytest.approx(0.9, abs=1e-6)


@pytest.mark.parametrize("size", [1e18, 1e20, 1e30, FLOAT_MAX])
def test_a_norm_whose_square_overflows_float32_still_clips(size):
    w = 0 * ones(100)
    info = SGD([w], lr=1, max_grad_norm=1).step([size * ones(100)])
    assert info.grad_norm == pytest.approx(10 * size, rel=1e-6)
    assert w == pytest.approx(-0.1, abs=1e-6)


@pytest.mark.parametrize("state_dtype", STATE_DTYPES)
@pytest.mark.parametrize("lr", [1e-12, 1e-3, 1e3])
@pytest.mark.parametrize("kind", KINDS)
def test_whatever_is_accepted_leaves_everything_finite(kind, lr, state_dtype):
    applied = []
    for size in [2.0**power for power in range(59, 128, 2)] + [FLOAT_MAX]:
        options = {"weight_decay": 0, "nonfinite": "skip", "state_dtype": state_dtype}
        opt = KINDS[kind]([f32([1, -FLOAT_MAX, FLOAT_MAX])], lr=lr, **options)
        opt.bind([size * ones(3)])
        applied += [opt.step().applied for _ in range(60)]
        assert np.isfinite([opt.params["0"], *list(opt.state["0"].values())[1:]]).all()
    assert applied[0]
    assert not applied[-1]


@pytest.mark.parametrize("backend", firmstep.backends())
@pytest.mark.parametrize("state_dtype", STATE_DTYPES)
def test_adams_decay_of_a_huge_weight_overflows_no_moment(state_dtype, backend):
    w = f32([1e12, -1e25, FLOAT_MAX] * 15)
    opt = Adam([w], lr=1e9, weight_decay=1e9, state_dtype=state_dtype, backend=backend)
    opt.step([0 * w])
    assert w[::3] == pytest.approx(1e12 - 1e9)  # Adam's step does not depend on the scale
    assert np.isfinite([w, opt.state[0]["exp_avg"], opt.state[0]["exp_avg_sq"]]).all()


def test_the_most_extreme_settings_take_the_same_gradients_as_adamw():
    opt = SGD([ones(1)], lr=1e9, momentum=1 - 2**-24)
    with refused(opt, NonFiniteGradient):
        opt.step([f32([2**64])])
    opt.step([f32([2**63])])
    assert np.isfinite(opt.params["0"])


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e30])
def test_skipping_counts_the_step_and_changes_nothing_else(bad):
    schedule = firmstep.LinearSchedule(total_steps=4)
    opt = AdamW([ones(2)], nonfinite="skip", schedule=schedule, defer_state=True)
    before = snapshot(opt)
    info = opt.step([f32([1, bad])])
    assert not info.applied
    assert info.grad_norm == pytest.approx(bad, nan_ok=True)
    assert snapshot(opt) == before
    assert opt.step([f32([1, 1])]) == (pytest.approx(math.sqrt(2)), True)
    assert (opt.skipped_steps, opt.step_count) == (1, 1)


def test_skipping_hides_no_other_error():
    opt = AdamW([ones(2)], nonfinite="skip")
    with refused(opt, match="shape"):
        opt.step([ones(3)])
    assert opt.skipped_steps == 0


@pytest.mark.parametrize("kind", KINDS)
def test_gradients_are_never_written(kind):
    gradient = np.frombuffer(f32(range(40)).tobytes(), np.float32)
    KINDS[kind]([ones(40)], max_grad_norm=1).step([gradient])
    assert gradient.tolist() == list(range(40))
