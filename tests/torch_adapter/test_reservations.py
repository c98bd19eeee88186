"""A refused call gives back all that it had reserved, and can be tried again."""

import copy
import itertools
import sys

import pytest
import torch

import firmstep
from firmstep.torch import AdamW
from torch_adapter.twins import Twins, assert_same, give_gradients, params_of, snapshot, train

SHAPES = [(4, 4), (33,), (2, 3, 4, 5)]
OPTIONS = {
    "uncapped": dict,
    "budget": lambda: {"budget": "64KiB"},
    "deferred": lambda: {"budget": "64KiB", "defer_state": True},
    "arena": lambda: {"arena": bytearray(8192)},
}
each_option = pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)


def last_is_frozen(params):
    return [{"params": params[:2]}, {"params": params[2].requires_grad_(False)}]


def unfreeze(opt):
    params_of(opt)[2].requires_grad_(True)


def unfreeze_and_rearrange(opt):
    """Which takes a new arena."""
    unfreeze(opt)
    params_of(opt)[0].data = params_of(opt)[0].data.T.contiguous().T


def turn_momentum_on(opt):
    opt.param_groups[0]["momentum"] = 0.9


def nan_gradient(opt):
    params_of(opt)[1].grad[0] = torch.nan


def huge_gradient(opt):
    params_of(opt)[1].grad[0] = 3e38


def double_gradient(opt):
    p = params_of(opt)[1]
    p.grad_dtype = None
    p.grad = p.grad.double()


def bad_rate(opt):
    opt.param_groups[1]["lr"] = -1.0


def bad_state(opt):
    params_of(opt)[2].requires_grad_(True)  # or nobody would look at its state
    opt.state[params_of(opt)[2]] = {"momentum_buffer": torch.ones(1), "exp_avg": torch.ones(1)}


def refuse_a_step_then_go_on(twins, edit, spoil):
    ours = twins.ours
    before = snapshot(ours)
    for opt in twins:
        edit(opt)
    give_gradients(params_of(ours), 0)
    spoil(ours)
    for _ in range(2):
        with pytest.raises(firmstep.InvalidArgument):
            ours.step()
        assert ours.memory.used == before[2]
    ours.param_groups[1]["lr"] = twins.theirs.param_groups[1]["lr"]
    params_of(ours)[2].requires_grad_(params_of(twins.theirs)[2].requires_grad)
    ours.state.pop(params_of(ours)[2], None)
    assert_same(snapshot(ours), before)
    twins.train()
    assert ours.memory.used > before[2]


@each_option
@pytest.mark.parametrize("steps_before", [0, 2])
@pytest.mark.parametrize(
    "spoil", [nan_gradient, huge_gradient, double_gradient, bad_rate, bad_state]
)
@pytest.mark.parametrize(("kind", "edit"), [("AdamW", unfreeze), ("SGD", turn_momentum_on)])
def test_a_refused_step(kind, edit, spoil, steps_before, options):
    twins = Twins(kind, SHAPES, last_is_frozen, options())
    twins.train(steps_before)
    refuse_a_step_then_go_on(twins, edit, spoil)


@pytest.mark.parametrize(
    ("options", "steps_before"), [*((name, 0) for name in OPTIONS), ("uncapped", 2), ("budget", 2)]
)
def test_a_refused_step_that_took_a_new_arena(options, steps_before):
    twins = Twins("AdamW", SHAPES, last_is_frozen, OPTIONS[options]())
    twins.train(steps_before)
    refuse_a_step_then_go_on(twins, unfreeze_and_rearrange, nan_gradient)


def test_state_reserved_on_request_outlasts_such_a_step():
    twins = Twins("AdamW", SHAPES, last_is_frozen, OPTIONS["deferred"]())
    twins.ours.allocate_state()
    refuse_a_step_then_go_on(twins, unfreeze_and_rearrange, nan_gradient)


@pytest.mark.parametrize("options", ["budget", "arena"])
@pytest.mark.parametrize(("before", "after"), [(0, 0.9), (0.9, 0)])
def test_such_a_step_after_momentum_was_switched(options, before, after):
    twins = Twins("SGD", SHAPES, last_is_frozen, OPTIONS[options](), momentum=before)
    used = twins.ours.memory.used
    for edit in (lambda opt: opt.param_groups[0].update(momentum=after), unfreeze_and_rearrange):
        for opt in twins:
            edit(opt)
        give_gradients(params_of(twins.ours), 0)
        nan_gradient(twins.ours)
        with pytest.raises(firmstep.NonFiniteGradient):
            twins.ours.step()
        assert twins.ours.memory.used == used
    twins.train()


def test_momentum_is_still_reserved_for_all_after_a_refusal():
    opt = Twins("SGD", SHAPES).ours
    turn_momentum_on(opt)
    params_of(opt)[0].grad = torch.full(SHAPES[0], torch.nan)
    with pytest.raises(firmstep.NonFiniteGradient):
        opt.step()
    opt.zero_grad()
    opt.step()
    assert opt.memory.used == firmstep.plan(SHAPES, "sgd", momentum=0.9).nbytes


@pytest.mark.parametrize("during_backward", [False, True])
def test_a_skipped_step(during_backward):
    twins = Twins("AdamW", SHAPES, last_is_frozen, {"nonfinite": "skip"})
    twins.train()
    ours, before = twins.ours, snapshot(twins.ours)
    for opt in twins:
        unfreeze(opt)
    loss = sum(p.sum() for p in params_of(ours)) * torch.nan
    if during_backward:
        ours.backward_and_step_per_tensor(loss)
    else:
        loss.backward()
        ours.step()
    assert_same(snapshot(ours), before)
    twins.train()


@each_option
@pytest.mark.parametrize("amsgrad", [False, True])
def test_a_refused_load(options, amsgrad):
    twins = Twins("AdamW", SHAPES, last_is_frozen, options())
    before = snapshot(twins.ours)
    for opt in twins:
        unfreeze(opt)
    other = torch.optim.AdamW(copy.deepcopy(twins.theirs.param_groups))
    other.param_groups[0]["amsgrad"] = amsgrad
    train(other, [0])
    other.state[params_of(other)[2]]["exp_avg_sq"].fill_(-1)
    with pytest.raises(firmstep.InvalidArgument, match="negative"):
        twins.ours.load_state_dict(other.state_dict())
    assert_same(snapshot(twins.ours), before)
    twins.train()


def test_state_that_is_refused_on_request():
    small, large = torch.ones(9, requires_grad=True), torch.ones(9999)
    opt = AdamW([small, large], budget="4KiB", defer_state=True)
    before = opt.memory
    large.requires_grad_(True)
    with pytest.raises(firmstep.MemoryAllocationFailed):
        opt.allocate_state()
    assert opt.memory == before


def test_a_step_count_that_is_held_goes_on_counting():
    twins = Twins("AdamW", SHAPES, last_is_frozen)
    twins.train(2)
    count = twins.ours.state[params_of(twins.ours)[0]]["step"]
    for opt in twins:
        unfreeze(opt)
    twins.train(2)
    assert count == 4


def step_until_call(opt, number):
    """Presses Ctrl-C as firmstep enters its nth function. Returns whether it got that far."""
    calls = itertools.count()

    def profile(frame, event, _):
        ours = frame.f_globals["__name__"].startswith("firmstep.torch")
        if event == "call" and ours and frame.f_code.co_name[0] != "<" and next(calls) == number:
            raise KeyboardInterrupt

    try:
        sys.setprofile(profile)
        opt.step()
    except KeyboardInterrupt:
        return True
    finally:
        sys.setprofile(None)
    return False


def test_an_interrupt_anywhere_in_a_step_that_follows_an_edit():
    for number in itertools.count():
        twins = Twins("AdamW", [(2,), (3,)], lambda p: [p[0], p[1].requires_grad_(False)])
        twins.train(1)
        for opt in twins:
            params_of(opt)[1].requires_grad_(True)
        before = params_of(twins.ours)[0].detach().clone()
        give_gradients(params_of(twins.ours), 9)
        if not step_until_call(twins.ours, number):
            break
        if not torch.equal(params_of(twins.ours)[0], before):
            train(twins.theirs, [9])
        twins.train(1)
    assert number > 100
