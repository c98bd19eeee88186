"""The maths: values worked out by hand, then random runs against a float64 reference."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import firmstep
from firmstep import SGD, Adam, AdamW
from support import strategies
from support.optimizers import KINDS, STATE_DTYPES, bits, f32, normal, ones
from support.reference import Reference

HUGGINGFACE = {"variant": "huggingface"}


@pytest.mark.parametrize("backend", firmstep.backends())
@pytest.mark.parametrize(
    ("kind", "options", "gradients", "expected"),
    [
        (AdamW, {}, [-1] * 10, 2.0000002),
        (AdamW, {"weight_decay": 0.5}, [0], 0.95),
        (AdamW, {}, [1], 0.9),
        (AdamW, {}, [1, -1], 0.9052632),
        (Adam, {"weight_decay": 0.5}, [0], 0.9),
        (Adam, {"weight_decay": 2}, [-1], 0.9),
        (Adam, {"weight_decay": 0.5, "maximize": True}, [1], 1.1),
        (Adam, {"weight_decay": 0.5, "max_grad_norm": 1}, [-100], 0.9),
        (SGD, {"momentum": 0.9, "dampening": 0.5}, [1], 0.9),
        (SGD, {"momentum": 0.9, "dampening": 0.5}, [1, 1], 0.76),
        (AdamW, {"eps": 1e-6}, [1e-5], 0.9090909),
        (AdamW, {"eps": 1e-6, **HUGGINGFACE}, [1e-5], 0.9759747),
        (AdamW, {"weight_decay": 0.5}, [1], 0.85),
        (AdamW, {"weight_decay": 0.5, **HUGGINGFACE}, [1], 0.855),
        (AdamW, {"weight_decay": 0.1}, [1, None], 0.89),
        (AdamW, {"weight_decay": 0.1}, [1, 0], 0.8140942),
    ],
)
def test_worked_examples(kind, options, gradients, expected, backend):
    w = ones(19)
    opt = kind({"w": w}, **{"lr": 0.1, "weight_decay": 0, **options}, backend=backend)
    for g in gradients:
        opt.step({"w": None if g is None else g * ones(19)})
    assert w == pytest.approx(expected, abs=1e-6)


def test_decay_does_not_enter_adamws_moments():
    opt = AdamW({"w": ones(3)}, lr=0.1, weight_decay=0.5)
    opt.step({"w": 0 * ones(3)})
    assert not opt.state["w"]["exp_avg"].any()
    assert not opt.state["w"]["exp_avg_sq"].any()


def test_decay_enters_adams_moments():
    opt = Adam({"w": 2 * ones(3)}, weight_decay=0.5)
    opt.step({"w": 3 * ones(3)})
    assert opt.state["w"]["exp_avg"] == pytest.approx(0.1 * 4)
    assert opt.state["w"]["exp_avg_sq"] == pytest.approx(0.001 * 16)


@pytest.mark.parametrize("state_dtype", STATE_DTYPES)
def test_adam_by_default_gives_the_bits_of_adamw_without_decay(state_dtype):
    rng = np.random.default_rng(0)
    adam = Adam([ones(70)], state_dtype=state_dtype)
    adamw = AdamW([ones(70)], weight_decay=0, state_dtype=state_dtype)
    for gradient in normal(rng, (5, 70)):
        adam.step([gradient])
        adamw.step([gradient])
    assert bits(adam) == bits(adamw)


def test_tensors_keep_separate_moments():
    a, b = f32([1]), f32([2])
    opt = AdamW({"a": a, "b": b}, lr=0.1, weight_decay=0)
    for _ in range(5):
        opt.step({"b": f32([1]), "a": f32([-1])})
    assert (a[0], b[0]) == pytest.approx((1.5000001, 1.4999999), abs=1e-6)


@settings(max_examples=200)
@given(st.data(), strategies.kinds, strategies.shapes_by_name, strategies.seeds)
def test_random_runs_follow_the_reference(data, kind, shapes, seed):
    rng = np.random.default_rng(seed)
    params = {k: strategies.any_dense_layout(rng, normal(rng, s)) for k, s in shapes.items()}
    late = {"late": normal(rng, 21)}
    first, second = (data.draw(strategies.settings_for(kind)) for _ in range(2))
    first["max_grad_norm"] = data.draw(strategies.max_grad_norms)
    reference = Reference(kind, params, **first)
    opt = kind(params, **first, budget="64KiB", defer_state=data.draw(st.booleans()))
    for step in range(8):
        if step == 2:
            opt.add_group(late, **second)
            reference.add_group(late, **second)
        gradients = {
            name: strategies.any_layout(rng, normal(rng, w.shape))
            for name, w in opt.params.items()
            if rng.random() < 0.8
        }
        assert opt.step(gradients).grad_norm == pytest.approx(reference.step(gradients), rel=1e-6)
    reference.assert_matches(opt)


@pytest.mark.parametrize("kind", [Adam, AdamW, SGD])
def test_a_long_run_with_the_defaults_follows_the_reference(kind):
    rng = np.random.default_rng(0)
    params = {"w": normal(rng, 50)}
    reference, opt = Reference(kind, params), kind(params)
    for step in range(2000):
        gradients = {"w": normal(rng, 50) * (1 + step % 7)}
        opt.step(gradients)
        reference.step(gradients)
    reference.assert_matches(opt, 6e-5)  # 1 - lr * weight_decay is rounded the same way each time


@pytest.mark.parametrize("steps_taken", [999, 40_000, 2**32 + 5, 2**63])
def test_bias_correction_late_in_a_run(steps_taken):
    params, gradients = {"w": ones(1)}, {"w": f32([0.5])}
    reference, opt = Reference(AdamW, params, lr=0.1), AdamW(params, lr=0.1)
    reference.state["w"]["step"] = steps_taken
    set_history = firmstep.lowlevel.lib.fstep_set_slot_history
    slot = firmstep.lowlevel.lib.fstep_find_slot(opt._handle.cdata, b"w")
    opt._handle.call(set_history, slot, steps_taken, True)
    opt.step(gradients)
    reference.step(gradients)
    reference.assert_matches(opt, 2e-7)


def test_a_large_step_on_threads_follows_the_reference():
    rng = np.random.default_rng(1)
    params = {"a": normal(rng, (300, 501)), "b": normal(rng, 7), "c": normal(rng, (33, 4097)).T}
    options = {"lr": 0.1, "max_grad_norm": 100.0}
    reference, opt = Reference(AdamW, params, **options), AdamW(params, **options, threads=3)
    for _ in range(3):
        gradients = {name: normal(rng, w.shape) for name, w in params.items()}
        assert opt.step(gradients).grad_norm == pytest.approx(reference.step(gradients), rel=2e-7)
    reference.assert_matches(opt)


@pytest.mark.parametrize("state_dtype", STATE_DTYPES)
@pytest.mark.parametrize("kind", ["adamw", "amsgrad", "momentum"])
def test_a_decaying_moment_is_never_subnormal(kind, state_dtype):
    opt = KINDS[kind]({"w": ones(35)}, state_dtype=state_dtype)
    opt.step({"w": ones(35)})
    opt.bind({"w": 0 * ones(35)})
    for _ in range(2000):
        opt.step()
        moments = np.abs(list(opt.state["w"].values())[1:])
        assert ((moments == 0) | (moments >= np.finfo(np.float32).tiny)).all()
    assert not moments[0].any()


def test_the_smallest_epsilon_does_not_turn_zero_gradients_into_nan():
    w = ones(3)
    AdamW([w], betas=(0.9, 1 - 2**-24), eps=1.2e-38, weight_decay=0).step([0 * w])
    assert w.tolist() == [1, 1, 1]
