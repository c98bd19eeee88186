"""`schedule=`, with state dicts, torch's schedulers and edits of the groups."""

import copy

import pytest
import torch
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.optim import lr_scheduler

import firmstep
from firmstep.torch import SGD, AdamW
from torch_adapter.twins import assert_close, assert_same, parameters, params_of, snapshot, train

SCHEDULE = firmstep.CosineSchedule(warmup_steps=10, total_steps=100)


def scheduled(kind=AdamW, **settings):
    return kind(parameters(), lr=0.1, schedule=SCHEDULE, **settings)


def rate(opt):
    return opt.param_groups[0]["lr"]


def test_a_state_dict_needs_its_schedule():
    train(opt := scheduled(), range(3))
    other, saved = AdamW(parameters()), opt.state_dict()
    with pytest.raises(firmstep.InvalidArgument, match="saved with schedule="):
        other.load_state_dict(saved)
    assert not other.state and rate(other) == 1e-3
    del saved["param_groups"][0]["schedule_step"]
    other.load_state_dict(saved)
    assert rate(other) == rate(opt)


def test_a_schedule_that_was_removed_is_not_asked_for():
    train(opt := scheduled(), range(3))
    del opt.param_groups[0]["schedule"]
    (other := AdamW(parameters())).load_state_dict(opt.state_dict())
    assert rate(other) == SCHEDULE.lr_at(3, 0.1)


@pytest.mark.parametrize("kind", [torch.optim.AdamW, AdamW])
def test_it_goes_on_from_a_state_dict_without_one(kind):
    theirs = kind(parameters(), lr=0.1)
    scheduler = lr_scheduler.LambdaLR(theirs, SCHEDULE.lr_at)
    for step in range(85):
        if step == 80:
            ours = AdamW(copy.deepcopy(params_of(theirs)), schedule=SCHEDULE)
            ours.load_state_dict(theirs.state_dict())
            train(ours, range(80, 85))
        train(theirs, [step])
        scheduler.step()
    assert rate(ours) == pytest.approx(rate(theirs))
    assert_close(params_of(ours), params_of(theirs))


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_torchs_sgd_does_not_say_where_it_is(momentum):
    train(theirs := torch.optim.SGD(parameters(), momentum=momentum), range(3))
    ours, saved = scheduled(SGD), theirs.state_dict()
    with pytest.raises(firmstep.InvalidArgument, match="schedule_step"):
        ours.load_state_dict(saved)
    saved["param_groups"][0]["schedule_step"] = 3
    ours.load_state_dict(saved)
    assert rate(ours) == SCHEDULE.lr_at(3, 0.1)


def test_a_longer_schedule_takes_over_at_once():
    short = AdamW(parameters(), lr=0.1, schedule=firmstep.LinearSchedule(total_steps=2))
    train(short, range(4))
    (opt := scheduled()).load_state_dict(short.state_dict())
    assert rate(opt) == SCHEDULE.lr_at(4, 0.1)


def plateau(opt):
    scheduler = lr_scheduler.ReduceLROnPlateau(opt, patience=0)
    for loss in (1, 2):
        scheduler.step(loss)


@pytest.mark.filterwarnings("ignore:Detected call")
@pytest.mark.parametrize(
    "edit",
    [
        plateau,
        lambda opt: lr_scheduler.ExponentialLR(opt, 0.5).step(),
        lambda opt: lr_scheduler.LambdaLR(opt, lambda _: 1),
        lambda opt: opt.param_groups[0].update(lr=0.5),
        lambda opt: opt.param_groups[0].update(lr=0),
        lambda opt: opt.param_groups[0].update(lr=torch.tensor(0.5)),
    ],
)
def test_another_hand_on_the_rate_is_refused(edit):
    opt, untouched = scheduled(), scheduled()
    train(opt, range(3))
    before, lr = snapshot(opt), rate(opt)
    edit(opt)
    for step in (opt.step, lambda: opt.backward_and_step_per_tensor(params_of(opt)[0].sum())):
        with pytest.raises(firmstep.InvalidArgument, match="schedule= sets it"):
            step()
    assert_same(snapshot(opt), before)
    opt.param_groups[0]["lr"] = lr
    train(opt, range(3, 5))
    train(untouched, range(5))
    assert_same(snapshot(opt), snapshot(untouched))


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        ({"initial_lr": 0.2}, SCHEDULE.lr_at(3, 0.2)),
        ({"schedule_step": 50}, SCHEDULE.lr_at(50, 0.1)),
        ({"schedule": firmstep.ConstantSchedule()}, 0.1),
    ],
)
def test_other_edits_take_effect_at_the_next_step(edit, expected):
    train(opt := scheduled(SGD), range(3))
    opt.param_groups[0].update(edit)
    before = (p := params_of(opt)[0]).detach().clone()
    train(opt, [3])
    assert_close(p.detach(), before - expected * p.grad)


@pytest.mark.parametrize("warmup_steps", [0, 2])
def test_the_step_with_which_distributed_checkpoints_make_state_does_not_count(warmup_steps):
    model = torch.nn.Linear(2, 2)
    schedule = firmstep.CosineSchedule(warmup_steps=warmup_steps, total_steps=9)
    opt = AdamW(model.parameters(), lr=0.1, schedule=schedule)
    get_optimizer_state_dict(model, opt)
    train(opt, range(3))
    assert rate(opt) == schedule.lr_at(3, 0.1)


def test_a_warm_up_does_not_hide_the_peak_rate_from_the_check():
    weights = torch.zeros(2, requires_grad=True)
    opt = SGD([weights], lr=10, momentum=0.9, schedule=firmstep.ConstantSchedule(warmup_steps=1))
    weights.grad = torch.full((2,), 8e36)
    for each in (opt, copy.deepcopy(opt)):
        params_of(each)[0].grad = weights.grad
        with pytest.raises(firmstep.NonFiniteGradient):
            each.step()
