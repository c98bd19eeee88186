"""firmstep.torch.Adam, beside torch's. test_torch_inputs.py runs torch's own cases."""

import copy
import inspect

import pytest
import torch

import firmstep.torch
from torch_adapter.twins import STATE_DTYPES, Twins, assert_same, parameters, snapshot, train


def test_the_signature_is_torchs():
    ours, theirs = (inspect.signature(m.Adam).parameters for m in (firmstep.torch, torch.optim))
    assert {name: ours[name].default for name in theirs} == {
        name: parameter.default for name, parameter in theirs.items()
    }
    assert list(ours)[:6] == list(theirs)[:6]  # those that may be given by position


@pytest.mark.parametrize("decoupled", [False, True])
@pytest.mark.parametrize("amsgrad", [False, True])
def test_it_trains_and_swaps_state_with_torchs(decoupled, amsgrad):
    twins = Twins("Adam", weight_decay=0.3, amsgrad=amsgrad, decoupled_weight_decay=decoupled)
    twins.train(10)
    saved = [copy.deepcopy(opt.state_dict()) for opt in twins]
    for opt, state_dict in zip(twins, reversed(saved), strict=True):
        opt.load_state_dict(state_dict)
    twins.ours = copy.deepcopy(twins.ours)
    twins.train(10)


@pytest.mark.parametrize("state_dtype", STATE_DTYPES)
def test_same_bits_as_the_numpy_optimizer(state_dtype):
    params, arrays = parameters(), [p.detach().numpy() for p in parameters()]
    options = {"weight_decay": 0.3, "state_dtype": state_dtype}
    opt, reference = firmstep.torch.Adam(params, **options), firmstep.Adam(arrays, **options)
    for step in range(5):
        train(opt, [step])
        reference.step([p.grad.numpy() for p in params])
    assert_same([p.detach() for p in params], list(map(torch.from_numpy, arrays)))


def test_decay_cannot_change_its_kind():
    refused = pytest.raises(firmstep.InvalidArgument, match="makes it AdamW; this is Adam")
    with refused:
        firmstep.torch.Adam([{"params": parameters(), "decoupled_weight_decay": True}])
    opt = firmstep.torch.Adam(parameters())
    train(opt, [0])
    before = snapshot(opt)
    with refused:
        opt.load_state_dict(torch.optim.AdamW(parameters()).state_dict())
    assert_same(snapshot(opt), before)
