"""Saving, loading and copying, to and from torch's own optimizers."""

import copy
import io
import pickle

import pytest
import torch

import firmstep
from firmstep.torch import SGD, AdamW
from torch_adapter.twins import (
    KINDS,
    STATE_DTYPES,
    Twins,
    assert_same,
    give_gradients,
    parameters,
    params_of,
    snapshot,
    train,
)

each_kind = pytest.mark.parametrize(
    ("kind", "settings"), [*KINDS, ("AdamW", {"amsgrad": True, "betas": (0.8, 0.5)})]
)
each_dtype = pytest.mark.parametrize("state_dtype", STATE_DTYPES)


def through_file(state_dict):
    file = io.BytesIO()
    torch.save(state_dict, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def fresh(kind, like, **options):
    """On a copy of the weights, with default settings, which loading must replace."""
    return kind(copy.deepcopy(params_of(like)), **options)


def channels_last(params):
    params[3].data = params[3].data.contiguous(memory_format=torch.channels_last)
    return params


@each_kind
@pytest.mark.parametrize("fused", [False, True])
def test_both_directions(kind, settings, fused):
    twins = Twins(kind, fused=fused, **settings)
    twins.train()
    ours, theirs = twins
    twins.ours, twins.theirs = fresh(type(ours), theirs), fresh(type(theirs), ours)
    twins.ours.load_state_dict(through_file(theirs.state_dict()))
    twins.theirs.load_state_dict(through_file(ours.state_dict()))
    twins.train()


@each_kind
@each_dtype
def test_resume_gives_the_same_bits(kind, settings, state_dtype):
    kind = getattr(firmstep.torch, kind)
    params = channels_last(parameters([(5, 7), (0, 3), (), (2, 3, 4, 5)]))
    opt = kind(params, state_dtype=state_dtype, **settings)
    train(opt, range(5))
    resumed = fresh(kind, opt, state_dtype=state_dtype, budget=opt.memory.used)
    resumed.load_state_dict(through_file(opt.state_dict()))
    copies = [resumed, copy.deepcopy(opt), pickle.loads(pickle.dumps(opt))]
    train(opt, range(5, 10))
    for other in copies:
        train(other, range(5, 10))
        assert_same(snapshot(other), snapshot(opt))


@pytest.mark.parametrize(
    ("state_dtype", "size"), [("float32", 8), ("bfloat16", 4), ("int8", 2.125)]
)
def test_a_file_holds_the_state_as_it_is(state_dtype, size):
    opt = AdamW(parameters([(100_000,)]), state_dtype=state_dtype, budget="64MiB")
    train(opt, [0])
    torch.save(opt.state_dict(), file := io.BytesIO())
    assert 0 < file.tell() - size * 100_000 < 4000


@pytest.mark.parametrize(("kind", "settings"), KINDS)
@pytest.mark.parametrize("source", STATE_DTYPES)
@pytest.mark.parametrize(
    ("target", "error"), [("float32", 0), ("bfloat16", 2**-8), ("int8", 2**-4)]
)
def test_conversion(kind, settings, source, target, error):
    kind = getattr(firmstep.torch, kind)
    opt = kind(channels_last(parameters()), state_dtype=source, **settings)
    train(opt, range(3))
    on_load, on_save = (fresh(kind, opt, state_dtype=target) for _ in range(2))
    on_load.load_state_dict(opt.state_dict())
    on_save.load_state_dict(through_file(opt.state_dict(state_dtype=target)))
    for p, q, r in zip(*map(params_of, (opt, on_load, on_save)), strict=True):
        for key in ["exp_avg", "exp_avg_sq"] if kind is AdamW else ["momentum_buffer"]:
            assert_same(on_load.state[q][key], on_save.state[r][key])
            got, expected = on_load.state[q][key].float(), opt.state[p][key].float()
            torch.testing.assert_close(got, expected, rtol=error, atol=0, check_stride=False)


def test_bfloat16_holds_int8_state_exactly():
    opt = AdamW(parameters(), state_dtype="int8")
    train(opt, range(5))
    resumed = fresh(AdamW, opt, state_dtype="int8")
    resumed.load_state_dict(opt.state_dict(state_dtype="bfloat16"))
    for each in (opt, resumed):
        train(each, range(5, 10))
    assert_same(snapshot(resumed), snapshot(opt))


@pytest.mark.parametrize(("kind", "settings"), KINDS)
def test_torch_takes_int8_state_only_when_converted(kind, settings):
    twins = Twins(kind, arrange=channels_last, **settings)
    small = getattr(firmstep.torch, kind)(parameters(), state_dtype="int8", **settings)
    train(small, range(3))
    twins.theirs.load_state_dict(small.state_dict())
    with pytest.raises((AttributeError, TypeError)):
        train(twins.theirs, [0])
    twins = Twins(kind, arrange=channels_last, **settings)
    for opt in twins:
        opt.load_state_dict(through_file(small.state_dict(state_dtype="float32")))
    twins.train()


@each_dtype
def test_loading_leaves_an_earlier_state_dict_intact(state_dtype):
    opt, other = (AdamW(parameters(), state_dtype=state_dtype) for _ in range(2))
    train(opt, range(2))
    train(other, range(2, 5))
    earlier, expected, given = opt.state_dict(), snapshot(opt)[1], snapshot(other)[1]
    opt.load_state_dict(other.state_dict())
    train(opt, [5])
    assert_same(snapshot(other)[1], given)
    opt.load_state_dict(earlier)
    assert_same(snapshot(opt)[1], expected)


def test_loading_its_own_entries_in_another_order():
    twins = Twins(shapes=[(8,), (8,)])
    twins.train()
    for opt in twins:
        saved = opt.state_dict()
        opt.load_state_dict({**saved, "state": {0: saved["state"][1], 1: saved["state"][0]}})
    twins.train()


@each_kind
def test_loading_an_untrained_optimizer_resets(kind, settings):
    twins = Twins(kind, **settings)
    untrained = twins.theirs.state_dict()
    twins.train()
    for opt in twins:
        opt.load_state_dict(untrained)
    twins.train()


def test_state_of_a_frozen_parameter_waits_for_it():
    twins = Twins()
    twins.train()
    params_of(twins.ours)[0].requires_grad_(False)
    twins.ours = fresh(AdamW, twins.ours)
    twins.ours.load_state_dict(through_file(twins.theirs.state_dict()))
    twins.compare()
    params_of(twins.ours)[0].requires_grad_(True)
    twins.train()


def test_deferred_state_is_reserved_only_for_what_is_loaded():
    used, unused = parameters([(8,), (99_999,)])
    opt = AdamW([used, unused], budget="4KiB", defer_state=True)
    give_gradients([used], 0)
    opt.step()
    assert_same(snapshot(copy.deepcopy(opt)), snapshot(opt))
    reference = torch.optim.AdamW([used, unused])
    train(reference, [0])
    before = snapshot(opt)
    with pytest.raises(firmstep.MemoryAllocationFailed):
        opt.load_state_dict(reference.state_dict())
    assert_same(snapshot(opt), before)


def test_step_counts_beyond_float32():
    (p,) = parameters([(3,)])
    opt = AdamW([p])
    train(opt, [0])
    opt.state[p]["step"] = 2**24 - 1  # a plain number, as in old checkpoints
    train(opt, range(3))
    assert opt.state[p]["step"] == 2**24  # where torch's stops too


DAMAGE = {
    "shape": lambda entry, group: entry.update(exp_avg=torch.ones(3)),
    "NaN": lambda entry, group: entry["exp_avg"].fill_(torch.nan),
    "negative": lambda entry, group: entry["exp_avg_sq"].fill_(-1),
    "floating-point": lambda entry, group: entry.update(exp_avg=entry["exp_avg"].long()),
    "lacks 'exp_avg_sq'": lambda entry, group: entry.pop("exp_avg_sq"),
    "lacks 'step'": lambda entry, group: entry.pop("step"),
    "whole number": lambda entry, group: entry.update(step=torch.tensor(-1.0)),
    "lr": lambda entry, group: group.update(lr=-1.0),
    "size": lambda entry, group: group["params"].pop(),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_refused_load_changes_nothing(cause):
    twins, other = Twins(), torch.optim.AdamW(parameters(), lr=0.7)
    twins.train()
    train(other, [7])
    saved, before = other.state_dict(), snapshot(twins.ours)
    DAMAGE[cause](saved["state"][3], saved["param_groups"][0])
    with pytest.raises(ValueError, match=cause):
        twins.ours.load_state_dict(saved)
    assert_same(snapshot(twins.ours), before)
    twins.train()


@pytest.mark.parametrize(("ours", "theirs"), [(AdamW, torch.optim.SGD), (SGD, torch.optim.AdamW)])
def test_the_other_algorithm_is_refused(ours, theirs):
    with pytest.raises(firmstep.InvalidArgument, match="another algorithm"):
        ours(parameters()).load_state_dict(theirs(parameters()).state_dict())


def test_a_load_that_does_not_fit_keeps_the_reservation():
    opt = AdamW(parameters(), budget=firmstep.plan(parameters()).nbytes)
    before = snapshot(opt)
    with pytest.raises(firmstep.MemoryAllocationFailed):
        opt.load_state_dict(torch.optim.AdamW(parameters(), amsgrad=True).state_dict())
    assert_same(snapshot(opt), before)


def test_adams_state_is_taken_as_torchs_adamw_takes_it():
    twins, adam = Twins(), torch.optim.Adam(parameters(), weight_decay=0.1)
    train(adam, [0])
    for opt in twins:
        opt.load_state_dict(through_file(adam.state_dict()))
    twins.train()
    assert twins.ours.param_groups[0]["decoupled_weight_decay"]


@each_dtype
def test_an_empty_tensor_converts(state_dtype):
    opt = AdamW(parameters([(0, 4)]), state_dtype=state_dtype)
    train(opt, [0])
    for target in STATE_DTYPES:
        opt.load_state_dict(through_file(opt.state_dict(state_dtype=target)))
    assert opt.state[params_of(opt)[0]]["exp_avg"].shape == (0, 4)


def test_a_copy_keeps_the_options_and_leaves_the_arena():
    opt = AdamW(parameters(), arena=bytearray(8192), nonfinite="skip")
    opt.max_grad_norm = 2.0
    other = copy.deepcopy(opt)
    give_gradients(params_of(other), 0)
    params_of(other)[0].grad.fill_(torch.nan)
    other.step()
    assert (other.memory, other.max_grad_norm, other.skipped_steps) == (opt.memory, 2.0, 1)
