"""The three schedules, as functions and as they drive an optimizer."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from firmstep import SGD, ConstantSchedule, CosineSchedule, InvalidArgument, LinearSchedule
from support.optimizers import f32, ones, refused
from support.reference import rate_factor

SCHEDULES = [ConstantSchedule, LinearSchedule, CosineSchedule]


@pytest.mark.parametrize(
    ("kind", "rates"),
    [
        (ConstantSchedule, [0, 1, 2, 2, 2, 2, 2, 2]),
        (LinearSchedule, [0, 1, 2, 1.5, 1, 0.5, 0, 0]),
        (CosineSchedule, [0, 1, 2, 1 + 0.5**0.5, 1, 1 - 0.5**0.5, 0, 0]),
    ],
)
def test_each_step_uses_the_rate_that_was_shown_before_it(kind, rates):
    w = ones(1)
    opt = SGD([w], lr=2, schedule=kind(warmup_steps=2, total_steps=6))
    for rate in rates:
        assert opt.lr == pytest.approx(rate, abs=1e-15)
        w[0] = 0
        opt.step([ones(1)])
        assert -w[0] == np.float32(rate)
    assert opt.initial_lr == 2


@pytest.mark.parametrize("kind", SCHEDULES)
@given(st.integers(0, 50) | st.integers(0, 2**40), st.integers(0, 2**40), st.floats(0, 1.1))
def test_rates_follow_the_formula(kind, warmup, rest, progress):
    schedule = kind(warmup_steps=warmup, total_steps=max(warmup + rest, 1))
    tolerance = 3e-7 if kind is LinearSchedule else 2e-15
    for step in (int(progress * schedule.total_steps), warmup, warmup // 2, 2**64 - 1):
        assert schedule.lr_at(step) == pytest.approx(rate_factor(schedule, step), abs=tolerance)
        assert 0 <= schedule.lr_at(step) <= 1


def test_linear_rounds_as_onnx_runtime_does():
    schedule = LinearSchedule(warmup_steps=7, total_steps=100)
    for step in range(100):
        part, whole = f32([step, 7] if step < 7 else [100 - step, 93])
        assert schedule.lr_at(step, 3e-4) == float(np.float32(3e-4) * (part / whole))


def test_a_refused_step_does_not_advance_the_schedule():
    opt = SGD([ones(1)], lr=1, schedule=LinearSchedule(total_steps=4))
    opt.step([ones(1)])
    with refused(opt):
        opt.step([f32([np.nan])])
    assert (opt.step_count, opt.lr) == (1, 0.75)


def test_a_rate_set_by_hand_lasts_one_step_and_a_new_initial_rate_lasts():
    opt = SGD([f32([0])], lr=1, schedule=LinearSchedule(total_steps=4))
    opt.lr = 10
    opt.step([ones(1)])
    assert (opt.params["0"], opt.lr) == (-10, 0.75)
    opt.initial_lr = 2
    opt.step([ones(1)])
    assert (opt.params["0"], opt.lr) == (-12, 1)


def test_each_group_follows_its_own_schedule_and_count():
    opt = SGD([ones(1)], lr=1, schedule=LinearSchedule(total_steps=4), budget="4KiB")
    opt.step({})
    opt.add_group([ones(1)], lr=8)
    opt.add_group([ones(1)], schedule=None)
    opt.step({})
    assert [(group.step_count, group.lr) for group in opt.groups] == [(2, 0.5), (1, 6), (1, 1)]


def test_setting_the_schedule_or_the_count_sets_the_rate():
    group = SGD([ones(1)], lr=1).groups[0]
    group.step_count = 1
    group.schedule = LinearSchedule(total_steps=4)
    assert (group.schedule, group.lr) == (LinearSchedule(total_steps=4), 0.75)
    group.step_count = 3
    assert group.lr == 0.25
    group.schedule = None
    assert group.lr == 1


@pytest.mark.parametrize("kind", [LinearSchedule, CosineSchedule])
@pytest.mark.parametrize(
    ("warmup", "total"),
    [(0, 0), (100, 10), (-1, 10), (0.1, 10), (0, "10"), (0, np.inf), (0, 2**64), (0, 10**400)],
    ids=lambda value: str(value)[:20],
)
def test_a_schedule_that_makes_no_sense_is_refused(kind, warmup, total):
    with pytest.raises(InvalidArgument, match="_steps"):
        kind(warmup_steps=warmup, total_steps=total)


def test_step_counts_are_keywords_so_that_they_cannot_be_swapped():
    with pytest.raises(TypeError):
        LinearSchedule(10, 100)
    assert LinearSchedule(warmup_steps=np.int64(10), total_steps=1e2).total_steps == 100
