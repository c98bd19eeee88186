"""No accepted settings and gradients, in any order, make a finite weight or moment infinite."""

import contextlib
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import firmstep
from firmstep import SGD, AdamW, ConstantSchedule, InvalidArgument, NonFiniteGradient
from support import strategies
from support.optimizers import STATE_DTYPES, bits, f32, ones, refused

FLOAT_MAX = float(np.finfo(np.float32).max)
TOO_MUCH_DECAY = "lr times weight_decay must be at most 2"
each_decaying_kind = pytest.mark.parametrize("kind", [AdamW, SGD])


def assert_finite(opt):
    for name, w in opt.params.items():
        moments = [moment for key, moment in opt.state[name].items() if key != "step"]
        assert np.isfinite([w, *moments]).all()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (AdamW, {"lr": 1e3}),
        (AdamW, {"lr": 1, "weight_decay": 10}),
        (AdamW, {"lr": 1, "weight_decay": 2.0000001, "variant": "huggingface"}),
        (AdamW, {"lr": 1e3, "schedule": ConstantSchedule(warmup_steps=10**6)}),
        (SGD, {"lr": 1, "weight_decay": 10}),
        (SGD, {"lr": 1, "weight_decay": 1.4, "momentum": 0.9, "nesterov": True}),
    ],
)
def test_decay_that_blows_weights_up_is_refused_wherever_it_is_set(kind, options):
    with pytest.raises(InvalidArgument, match=TOO_MUCH_DECAY):
        kind([ones(1)], **options)
    with pytest.raises(InvalidArgument, match=TOO_MUCH_DECAY):
        kind([{"params": [ones(1)], **options}])
    opt = kind([ones(1)], budget="8KiB")
    with refused(opt, match=TOO_MUCH_DECAY):
        opt.add_group([ones(1)], **options)
    with refused(opt, match=TOO_MUCH_DECAY):
        opt.groups[0].update(**options, initial_lr=options["lr"])


@each_decaying_kind
@pytest.mark.parametrize("name", ["lr", "initial_lr"])
def test_a_rate_that_one_group_refuses_is_set_in_none(kind, name):
    opt = kind([{"params": [ones(1)], "weight_decay": decay} for decay in (0, 0.1)])
    with refused(opt, match=TOO_MUCH_DECAY):
        setattr(opt, name, 100)


@each_decaying_kind
def test_decay_is_checked_against_the_peak_of_a_schedule_but_not_against_a_past_rate(kind):
    opt = kind([ones(1)], lr=1, weight_decay=0, schedule=ConstantSchedule(warmup_steps=100))
    with refused(opt, match=TOO_MUCH_DECAY):
        opt.groups[0].weight_decay = 3
    opt.groups[0].update(schedule=None, lr=0.1, weight_decay=3)
    with refused(opt, match=TOO_MUCH_DECAY):
        opt.groups[0].schedule = ConstantSchedule(warmup_steps=100)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (AdamW, {"weight_decay": 2}),
        (SGD, {"weight_decay": 2}),
        (SGD, {"weight_decay": 2, "momentum": 0.9}),
        (SGD, {"weight_decay": 4 / 3, "momentum": 0.99, "nesterov": True}),
    ],
)
def test_the_most_decay_that_is_taken_does_not_blow_weights_up(kind, options):
    w = ones(1)
    opt = kind([w], lr=1, **options)
    for _ in range(1000):
        opt.step([0 * w])
        assert abs(w[0]) < 2.5


def test_adam_takes_any_decay_since_its_step_does_not_grow_with_the_weight():
    w = ones(1)
    opt = firmstep.Adam([w], lr=1, weight_decay=10)
    for _ in range(500):
        opt.step([0 * w])
    assert abs(w[0]) < 1e-3


@each_decaying_kind
@pytest.mark.parametrize("warmup_steps", [0, 4])
def test_a_checkpoint_with_too_much_decay_loads_but_no_step_uses_it(kind, warmup_steps, tmp_path):
    schedule = ConstantSchedule(warmup_steps=warmup_steps)
    checkpoint = kind({"w": ones(3)}, lr=1, schedule=schedule).checkpoint()
    checkpoint.groups[0].settings["weight_decay"] = 3
    firmstep.save_checkpoint(checkpoint, tmp_path / "run")
    assert firmstep.load_checkpoint(tmp_path / "run").groups[0].settings["weight_decay"] == 3
    opt = kind({"w": 0 * ones(3)}, nonfinite="skip")
    opt.load(tmp_path / "run")
    assert opt.params["w"].tolist() == [1, 1, 1]
    while opt.lr * 3 <= 2:
        opt.step({"w": ones(3)})
    with refused(opt, match=TOO_MUCH_DECAY):
        opt.step({"w": ones(3)})
    opt.initial_lr = 0.1
    assert opt.step({"w": ones(3)}).applied


@pytest.mark.parametrize("by_hand", [False, True])
def test_momentum_is_bound_by_the_rate_at_the_end_of_a_warm_up(by_hand):
    schedule = None if by_hand else ConstantSchedule(warmup_steps=1)
    opt = SGD([ones(1)], lr=10, momentum=0.9, schedule=schedule)
    opt.lr = 0
    with refused(opt, NonFiniteGradient, "so large"):
        opt.step([f32([8e36])])
    assert opt.step([f32([4e28])]).applied


def raised_rate(**options):
    opt = SGD([ones(37)], lr=1e-9, momentum=0.9, **options)
    opt.step([8e36 * ones(37)])
    opt.lr = 10
    return opt


def vanished_second_moment(**options):
    opt = AdamW([ones(37)], betas=(0.9, 0), eps=1e-30, **options)
    opt.step([1e13 * ones(37)])
    return opt


def lowered_epsilon(**options):
    opt = AdamW([ones(37)], betas=(0.9, 0), weight_decay=0, **options)
    opt.step([1e13 * ones(37)])
    opt.step([0 * ones(37)])
    opt.groups[0].update(betas=(0.9, 0.999), eps=1e-36)
    return opt


def huge_weight(**options):
    return SGD([1e38 * ones(37)], lr=0.1, weight_decay=10, momentum=0.9, **options)


@pytest.mark.parametrize("state_dtype", STATE_DTYPES)
@pytest.mark.parametrize(
    "start", [raised_rate, vanished_second_moment, lowered_epsilon, huge_weight]
)
def test_what_no_gradient_shows_is_capped_alike_on_every_backend(start, state_dtype):
    runs = [start(state_dtype=state_dtype, backend=backend) for backend in firmstep.backends()]
    for opt, _ in itertools.product(runs, range(20)):
        before = opt.params["0"].copy()
        opt.step([0 * before])
        assert_finite(opt)
        assert np.abs(opt.params["0"] - before).max() <= 1e31 + 1e-5 * np.abs(before).max()
    assert all(bits(opt) == bits(runs[-1]) for opt in runs)


def test_a_change_just_under_the_cap_is_exact():
    w = 0 * ones(37)
    opt = AdamW([w], lr=1, betas=(0.5, 0), eps=1e-30, weight_decay=0, correct_bias=False)
    opt.step([16 * ones(37)])
    opt.step([0 * w])
    assert w == pytest.approx(-4e30)


rates = st.sampled_from([0, 1e-9, 1e-3, 1, 2, 10, 1e3, 1e9])
factors = st.sampled_from([0, 0.5, 0.9, 0.999, 1 - 1.49 * 2**-24, 1 - 2**-24])
sizes = st.sampled_from([0, 2**-70, 2**-55, 1, 1e13, 2.0**63, 1e21, 1e28, 1e30, 8e36, FLOAT_MAX])
SHARED = {"lr": rates, "weight_decay": rates, "schedule": strategies.schedules}
ADAM = SHARED | {
    "betas": st.tuples(factors, factors),
    "eps": st.sampled_from([1.2e-38, 1e-30, 1e-15, 1e-8, 1e9]),
    "variant": st.sampled_from(["torch", "huggingface"]),
    "correct_bias": st.booleans(),
}
EXTREMES = {
    "adam": ADAM,
    "adamw": ADAM,
    "sgd": SHARED
    | {"momentum": factors, "dampening": st.sampled_from([0, 0, 1]), "nesterov": st.booleans()},
}


@settings(max_examples=300)
@given(st.data(), strategies.kinds, st.sampled_from(STATE_DTYPES), strategies.seeds)
def test_extreme_settings_and_gradients_in_any_order(data, kind, state_dtype, seed):
    rng = np.random.default_rng(seed)
    w = f32([0, 1, -1, 1e20, -1e30, FLOAT_MAX, -FLOAT_MAX] * 5)
    options = {"amsgrad": data.draw(st.booleans())} if kind is not SGD else {}
    options["max_grad_norm"] = data.draw(st.sampled_from([None, None, 1e19, 1e30]))
    opt = kind([w], **options, state_dtype=state_dtype, nonfinite="skip", budget="8KiB")
    for _ in range(4):
        for name, values in EXTREMES[kind.algorithm].items():
            with contextlib.suppress(InvalidArgument):
                setattr(opt.groups[0], "initial_lr" if name == "lr" else name, data.draw(values))
        gradient = f32(data.draw(sizes) * rng.choice([1, -1, 0], w.size))
        for factor in data.draw(st.sampled_from([[1] * 30, [1, -1] * 15, [1] + [0] * 29])):
            opt.step([factor * gradient])
        assert_finite(opt)
