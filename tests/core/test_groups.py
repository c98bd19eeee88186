"""Hyperparameters and groups: read, changed between steps, and checked whenever they are set."""

import math

import numpy as np
import pytest

import firmstep
from firmstep import SGD, AdamW, InvalidArgument, MemoryAllocationFailed
from support.optimizers import normal, ones, refused
from support.reference import Reference

BAD_RATES = [-1e-9, math.nan, math.inf, 1e39, "0.1", None, 10**400, [0.1, 0.2]]
BAD_FACTORS = [1, -0.1, math.nan, 1 - 1e-12]
BAD_SETTINGS = [
    *[(kind, "lr", value) for kind in (AdamW, SGD) for value in BAD_RATES],
    *[(kind, "weight_decay", value) for kind in (AdamW, SGD) for value in BAD_RATES],
    *[(AdamW, "betas", (value, 0.5)) for value in BAD_FACTORS],
    *[(AdamW, "betas", (0.5, value)) for value in BAD_FACTORS],
    *[(AdamW, "betas", value) for value in (0.9, (0.9,), (0.9, 0.9, 0.9))],
    *[(AdamW, "eps", value) for value in (0, 1e-50, -1e-8, math.nan, math.inf)],
    *[(SGD, "momentum", value) for value in BAD_FACTORS],
    *[(SGD, "dampening", value) for value in (-0.1, 1.1, math.nan)],
    (AdamW, "variant", "keras"),
    (AdamW, "maximize", "false"),
    (AdamW, "schedule", "cosine"),
    (SGD, "nesterov", True),
]


@pytest.mark.parametrize(("kind", "name", "value"), BAD_SETTINGS, ids=lambda v: str(v)[:30])
def test_a_bad_setting_is_refused_wherever_it_is_set(kind, name, value):
    with pytest.raises(InvalidArgument, match=name):
        kind([ones(1)], **{name: value})
    with pytest.raises(InvalidArgument, match=name):
        kind([{"params": [ones(1)], name: value}])
    opt = kind([ones(1)], budget="4KiB")
    with refused(opt, match=name):
        opt.add_group([ones(1)], **{name: value})
    with refused(opt, match=name):
        opt.groups[0].update(**{"weight_decay": 0.3, "lr": 0.3, name: value})


@pytest.mark.parametrize("value", BAD_RATES, ids=lambda v: str(v)[:30])
@pytest.mark.parametrize("name", ["lr", "initial_lr"])
def test_a_bad_rate_is_refused_on_the_optimizer(name, value):
    opt = SGD([{"params": [ones(1)]}, {"params": [ones(1)]}])
    with refused(opt, match="lr"):
        setattr(opt, name, value)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("max_grad_norm", value) for value in (0, -1, math.nan, "1")],
        *[("threads", value) for value in (0, -1, 1.5)],
        ("nonfinite", "ignore"),
        ("backend", "cuda"),
        ("state_dtype", "float16"),
        ("defer_state", "no"),
    ],
)
def test_a_bad_option_is_refused(name, value):
    with pytest.raises(InvalidArgument, match=name):
        AdamW([ones(1)], **{name: value})


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (AdamW, {"amsgrad": True}, "amsgrad cannot change"),
        (AdamW, {"momentum": 0.9}, "no setting 'momentum'"),
        (AdamW, {"weight_decy": 0.1}, "no setting 'weight_decy'"),
        (SGD, {"momentum": 0.9, "nesterov": True, "dampening": 0.1}, "no dampening"),
        (SGD, {"step_count": -1}, "whole number"),
        (SGD, {"step_count": 1.5}, "whole number"),
    ],
)
def test_other_bad_changes_are_refused(kind, settings, message):
    opt = kind([ones(1)], budget="4KiB")
    with refused(opt, match=message):
        opt.groups[0].update(**settings)


def test_groups_override_the_defaults_and_number_their_tensors_in_one_run():
    groups = [{"params": [ones(1), ones(2)]}, {"params": ones(3), "lr": 0.5, "amsgrad": True}]
    opt = AdamW(groups, lr=np.float32(0.25), eps=1e-3, budget="8KiB")
    added = opt.add_group([ones(4)], betas=[0.5, 0.75])
    assert [group.names for group in opt.groups] == [["0", "1"], ["2"], ["3"]]
    assert [group.lr for group in opt.groups] == [0.25, 0.5, 0.25]
    assert (added.betas, added.eps, added.variant) == ((0.5, 0.75), 1e-3, "torch")
    assert ["max_exp_avg_sq" in opt.state[i] for i in range(4)] == [False, False, True, False]


def test_lr_sets_the_next_rate_and_initial_lr_sets_both():
    opt = SGD([{"params": [ones(1)], "lr": 0.1}, {"params": [ones(1)], "lr": 0.2}])
    opt.lr = 0.3
    assert [(group.lr, group.initial_lr) for group in opt.groups] == [(0.3, 0.1), (0.3, 0.2)]
    opt.step({})
    assert (opt.lr, opt.initial_lr, opt.step_count) == (0.3, 0.1, 1)
    opt.initial_lr = 0.4
    assert [(group.lr, group.initial_lr) for group in opt.groups] == [(0.4, 0.4)] * 2


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        (AdamW, [{"lr": 0.1}, {"betas": (0.5, 0.6)}, {"eps": 0.1}, {"weight_decay": 0.5}]),
        (AdamW, [{"lr": 0}, {"lr": 0.1}, {"variant": "huggingface"}, {"correct_bias": False}]),
        (SGD, [{"lr": 0.1, "dampening": 0.5}, {"momentum": 0.9}, {"maximize": True}]),
        (SGD, [{"lr": 0.1, "momentum": 0.9, "dampening": 0.5}, {"momentum": 0}, {"momentum": 0.5}]),
    ],
)
@pytest.mark.parametrize("defer_state", [False, True])
def test_a_change_applies_from_the_next_step(kind, changes, defer_state):
    rng = np.random.default_rng(0)
    params = {"w": normal(rng, 20)}
    reference, opt = Reference(kind, params), kind(params, budget="4KiB", defer_state=defer_state)
    for change in changes:
        reference.groups[0].update(change)
        for name, value in change.items():
            setattr(opt.groups[0], name, value)
        for gradient in normal(rng, (2, 20)):
            opt.step({"w": gradient})
            reference.step({"w": gradient})
        reference.assert_matches(opt)


def test_tensors_of_equal_age_may_differ_in_whether_their_momentum_has_begun():
    params = {"a": ones(1), "b": ones(1)}
    reference = Reference(SGD, params, lr=0.1, dampening=0.5)
    opt = SGD(params, lr=0.1, dampening=0.5, budget="4KiB")
    for momentum, names in [(0, "a"), (0.9, "b"), (0.9, "ab")]:
        opt.groups[0].momentum = reference.groups[0]["momentum"] = momentum
        opt.step({name: ones(1) for name in names})
        reference.step({name: ones(1) for name in names})
    reference.assert_matches(opt)


def test_turning_momentum_on_needs_room_at_once():
    opt = SGD([ones(100)])
    assert opt.state[0] == {"step": 0}
    with refused(opt, MemoryAllocationFailed) as caught:
        opt.groups[0].update(momentum=0.9, lr=0.5)
    assert caught.value.required == firmstep.plan([(100,)], "sgd", momentum=0.9).nbytes


def test_clipping_can_be_changed_between_steps():
    w = 0 * ones(4)
    opt = SGD([w], lr=1)
    for norm, expected in [(None, -1), (1, -1.5), (math.inf, -2.5), (None, -3.5)]:
        opt.max_grad_norm = norm
        assert opt.step([ones(4)]).grad_norm == 2
        assert (opt.max_grad_norm, w[0]) == (norm, pytest.approx(expected, abs=1e-6))
    with refused(opt, match="max_grad_norm"):
        opt.max_grad_norm = -1


def test_clipping_pads_the_norm_as_pytorch_does():
    w = 0 * ones(1)
    SGD([w], lr=1, max_grad_norm=1e-6).step([3e-6 * ones(1)])
    assert w == pytest.approx(-0.75e-6, rel=1e-6)
