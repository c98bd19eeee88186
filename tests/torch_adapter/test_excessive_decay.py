"""A rate at which decay would blow the weights up never reaches them, however it arrives."""

import pytest
import torch

import firmstep.torch
from firmstep import InvalidArgument

TOO_MUCH_DECAY = "lr times weight_decay must be at most 2"
pytestmark = pytest.mark.parametrize("kind", ["AdamW", "SGD"])


@pytest.fixture
def w():
    w = torch.ones(3, requires_grad=True)
    w.grad = torch.ones(3)
    return w


def test_at_construction(kind, w):
    with pytest.raises(InvalidArgument, match=TOO_MUCH_DECAY):
        getattr(firmstep.torch, kind)([w], lr=1e3, weight_decay=0.01)


@pytest.mark.parametrize("by_loading", [False, True])
def test_later_the_step_is_refused_until_the_rate_is_lowered(kind, w, by_loading):
    opt = getattr(firmstep.torch, kind)([w], weight_decay=0.01)
    if by_loading:
        opt.load_state_dict(getattr(torch.optim, kind)([w], lr=1e3, weight_decay=0.01).state_dict())
    else:
        torch.optim.lr_scheduler.LambdaLR(opt, lambda _: 1e6)
    with pytest.raises(InvalidArgument, match=TOO_MUCH_DECAY):
        opt.step()
    assert w.tolist() == [1, 1, 1]
    opt.param_groups[0]["lr"] = 0.1
    opt.step()
    assert w.tolist() == pytest.approx([0.899] * 3)
