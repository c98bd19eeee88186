"""Edits of the parameters, the groups and the state between steps."""

import copy
from collections import defaultdict

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import firmstep
from firmstep.torch import SGD, AdamW
from torch_adapter.twins import (
    KINDS,
    Twins,
    assert_close,
    assert_same,
    give_gradients,
    parameters,
    params_of,
    snapshot,
    train,
)

each_kind = pytest.mark.parametrize(("kind", "settings"), KINDS)


def two_groups(params):
    return [{"params": params[:2]}, {"params": params[2:], "lr": 0.01}]


def new_parameter(size=9):
    return nn.Parameter(torch.linspace(-1, 1, size))


def add_group(opt):
    opt.add_param_group({"params": new_parameter(), "lr": 0.2})


def append_parameter(opt):
    opt.param_groups[1]["params"].append(new_parameter())


def remove_parameter(opt):
    opt.state.pop(opt.param_groups[0]["params"].pop(0), None)


def move_to_other_group(opt):
    opt.param_groups[1]["params"].append(opt.param_groups[0]["params"].pop())


def merge_groups(opt):
    opt.param_groups[0]["params"] += opt.param_groups.pop()["params"]


def reverse_groups(opt):
    opt.param_groups = [dict(group) for group in reversed(opt.param_groups)]


def change_settings(opt):
    opt.param_groups[1].update(weight_decay=0.5, maximize=True, eps=0.1, dampening=0.5)


def grow_parameter_and_state(opt):
    """As Gaussian splatting does when it adds points."""
    old = opt.param_groups[0]["params"][1]
    new = opt.param_groups[0]["params"][1] = nn.Parameter(old.detach().repeat(2))
    entry = opt.state.pop(old, {})
    opt.state[new] = {key: t.repeat(2) if t.dim() else t for key, t in entry.items()}


def replace_data(opt):
    vector = nn.utils.parameters_to_vector(params_of(opt)).detach()
    nn.utils.vector_to_parameters(vector * 2, params_of(opt))


def share_memory(opt):
    for p in params_of(opt):
        p.share_memory_()
        for tensor in opt.state[p].values():
            tensor.share_memory_()


def go_channels_last(opt):
    p = params_of(opt)[3]
    p.data = p.data.contiguous(memory_format=torch.channels_last)


def transpose_in_place(opt):
    """The same address and shape, with other strides."""
    p = params_of(opt)[0]
    p.data = p.data.view(7, 5).T


def clear_state(opt):
    opt.state.clear()


def rebind_state(opt):
    opt.state = defaultdict(dict)


def delete_one_entry(opt):
    opt.state.pop(params_of(opt)[1], None)


def scale_state_in_place(opt):
    for entry in opt.state.values():
        for tensor in entry.values():
            tensor.mul_(2)


def assign_state(opt):
    for entry in opt.state.values():
        for key in entry:
            entry[key] = entry[key] * 2


def replace_state_data(opt):
    for entry in opt.state.values():
        for tensor in entry.values():
            tensor.data = tensor.data * 2


def keep_own_key(opt):
    for entry in opt.state.values():
        entry["own"] = torch.ones(2)


EDITS = [
    *(add_group, append_parameter, remove_parameter, move_to_other_group, merge_groups),
    *(reverse_groups, change_settings, grow_parameter_and_state, replace_data, share_memory),
    *(go_channels_last, clear_state, rebind_state, delete_one_entry, scale_state_in_place),
    *(assign_state, replace_state_data, keep_own_key, transpose_in_place),
]


@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("steps_before", [0, 3])
@pytest.mark.parametrize("options", [{}, {"budget": "64KiB", "defer_state": True}])
@each_kind
def test_edit_means_what_it_does_in_torch(kind, settings, options, steps_before, edit):
    twins = Twins(kind, arrange=two_groups, options=options, **settings)
    twins.train(steps_before)
    for opt in twins:
        edit(opt)
    twins.train()


def test_momentum_turned_on_off_and_on():
    twins = Twins("SGD", dampening=0.3)
    for momentum in (0, 0.9, 0, 0.5):
        for opt in twins:
            opt.param_groups[0]["momentum"] = momentum
        twins.train()


def test_amsgrad_turned_on_before_the_first_step():
    twins = Twins(betas=(0.9, 0.5))
    for opt in twins:
        opt.param_groups[0]["amsgrad"] = True
    twins.train(9)


def test_replaced_data_is_not_written_again():
    (p,) = parameters([(100,)])
    opt, old = SGD([p]), p.data
    before, p.data = old.clone(), torch.zeros(100)
    train(opt, [0])
    assert_same(old, before)
    assert_same(p.detach(), -1e-3 * p.grad)


def test_parameters_that_swap_memory():
    twins = Twins(shapes=[(8,), (8,)], options={"budget": firmstep.plan([(8,), (8,)]).nbytes})
    twins.train()
    for first, second in map(params_of, twins):
        first.data, second.data = second.data, first.data
    twins.train()


def test_moments_made_of_views_of_each_other():
    twins = Twins(shapes=[(4, 4), (4, 4)])
    twins.train()
    for first, second in (opt.state.values() for opt in twins):
        first["exp_avg"], second["exp_avg"] = second["exp_avg"].detach(), first["exp_avg"].T
    twins.train()


def test_a_held_state_dict_keeps_counting_steps():
    twins = Twins()
    twins.train()
    held = [opt.state_dict()["state"] for opt in twins]
    for opt in twins:
        add_group(opt)
    twins.train()
    assert_close(*held)


def test_without_a_budget_any_group_finds_room():
    twins = Twins(shapes=[(3,)])
    twins.train()
    for opt in twins:
        opt.add_param_group({"params": new_parameter(9_000_000)})
    twins.train(1)
    assert twins.ours.memory.used == twins.ours.memory.budget > 72_000_000


# ---- Frozen parameters and budgets ----


def test_frozen_parameters_cost_nothing_whatever_they_are():
    frozen = [torch.ones(999, dtype=dtype) for dtype in (torch.bfloat16, torch.int8, torch.float32)]
    frozen += [torch.ones(9, device="meta"), torch.eye(3).to_sparse()]
    need = firmstep.plan([(9,)]).nbytes
    opt = AdamW([p := new_parameter(), *frozen], budget=need)
    give_gradients([p], 0)
    opt.step()
    assert opt.memory == (need, need)
    assert list(opt.state) == [p]


@each_kind
def test_freezing_and_unfreezing(kind, settings):
    def last_is_frozen(params):
        params[-1].requires_grad_(False)
        return params

    twins = Twins(kind, arrange=last_is_frozen, **settings)
    for trainable in (False, True, False, True):
        for opt in twins:
            params_of(opt)[-1].requires_grad_(trainable)
        twins.train()


def test_memory_that_a_frozen_parameter_has_left_is_free_for_other_uses():
    twins = Twins(shapes=[(8,), (8,)])
    twins.train()
    for opt in twins:
        frozen, other = params_of(opt)
        frozen.requires_grad_(False).grad = None
        opt.step()
        other.grad, frozen.data = frozen.data, frozen.data.clone()
        opt.step()
        frozen.requires_grad_(True)
    twins.train()


def test_a_frozen_parameter_that_is_cast_leaves_no_copy():
    opt = AdamW(params := parameters())
    train(opt, [0])
    old = StorageWeakRef(params[0].untyped_storage())
    params[0].requires_grad_(False).data = params[0].data.bfloat16()
    train(opt, [1])
    assert old.expired()


def test_unfreezing_is_all_or_nothing():
    first, small, large = new_parameter(), new_parameter(), new_parameter(9999)
    late = nn.ParameterList([small, large]).requires_grad_(False)
    opt = AdamW({"first": first, "small": small, "large": large}.items(), budget="4KiB")
    train(opt, [0])
    before = snapshot(opt)
    late.requires_grad_(True)
    for _ in range(2):
        with pytest.raises(firmstep.MemoryAllocationFailed, match="'small' and 1 more"):
            train(opt, [1])
        assert_same(snapshot(opt), before)
    large.requires_grad_(False)
    train(opt, [1])
    assert [int(entry["step"]) for entry in opt.state.values()] == [2, 1]


def test_a_parameter_replaced_before_the_first_step_gives_up_its_share():
    need = firmstep.plan(parameters()).nbytes
    opt = AdamW(parameters(), budget=need + 1000, defer_state=True)
    opt.param_groups[0]["params"] = parameters()
    train(opt, [0])
    assert opt.memory.used == need


def test_the_planned_budget_is_exact():
    named = list(nn.Linear(30, 20).named_parameters())
    need = firmstep.plan(named).nbytes
    assert AdamW(named, budget=need).memory == (need, need)
    with pytest.raises(firmstep.MemoryAllocationFailed, match='state_dtype="int8"'):
        AdamW(named, budget=need - 1)


def test_a_group_that_does_not_fit_is_not_added():
    opt = AdamW(parameters(), budget="4KiB")
    train(opt, [0])
    before = snapshot(opt)
    with pytest.raises(firmstep.MemoryAllocationFailed):
        opt.add_param_group({"params": new_parameter(9999)})
    assert_same(snapshot(opt), before)
    add_group(opt)


def test_momentum_that_does_not_fit_refuses_the_step():
    opt = SGD([new_parameter(9999)], budget="4KiB")
    opt.param_groups[0]["momentum"] = 0.9
    before = snapshot(opt)
    with pytest.raises(firmstep.MemoryAllocationFailed):
        train(opt, [0])
    assert_same(snapshot(opt), before)


def test_deferred_state_is_reserved_on_request():
    opt = AdamW([new_parameter(1024)], defer_state=True)
    used = opt.memory.used
    opt.allocate_state()
    assert opt.memory.used == used + 8192


@pytest.mark.parametrize("cap", ["budget", "arena"])
def test_rearranging_respects_the_cap(cap):
    need = firmstep.plan(two_groups(parameters())).nbytes
    options = {cap: need if cap == "budget" else bytearray(need)}
    twins = Twins(arrange=two_groups, options=options)
    for opt in twins:
        go_channels_last(opt)  # free while there is no state to copy
    twins.train()
    groups = [dict(g, params=list(g["params"])) for g in twins.ours.param_groups]
    move_to_other_group(twins.ours)
    with pytest.raises(firmstep.Error, match="moved to another group"):
        train(twins.ours, [0])
    twins.ours.param_groups = groups
    twins.train()


def test_a_kept_error_does_not_block_the_arena():
    twins = Twins(options={"arena": bytearray(8192)})
    params_of(twins.ours)[2].grad = torch.tensor(torch.nan)
    with pytest.raises(firmstep.NonFiniteGradient) as _kept:
        twins.ours.step()
    for opt in twins:
        go_channels_last(opt)
    twins.train()


def test_a_state_dict_keeps_its_arena_from_being_reused():
    arena = bytearray(8192)
    opt = AdamW(parameters(), arena=arena)
    train(opt, [0])
    saved = opt.state_dict()
    del opt
    with pytest.raises(firmstep.InvalidArgument, match="lives in this arena"):
        AdamW(parameters(), arena=arena)
    saved = copy.deepcopy(saved)
    AdamW(parameters(), arena=arena).load_state_dict(saved)


def test_state_made_in_inference_mode_can_be_edited():
    twins = Twins()
    with torch.inference_mode():
        train(twins.ours, [0])
    train(twins.theirs, [0])
    for opt in twins:
        scale_state_in_place(opt)
    twins.train()
