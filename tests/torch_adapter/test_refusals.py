"""Bad input is refused by name, and changes nothing."""

import pytest
import torch
from torch import nn

import firmstep
from firmstep.torch import AdamW, _core
from torch_adapter.twins import (
    KINDS,
    Twins,
    assert_same,
    give_gradients,
    parameters,
    params_of,
    snapshot,
    train,
)


def named(params):
    return list(zip("abcd", params, strict=True))


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [
        (torch.ones(2, dtype=torch.bfloat16), "bfloat16"),
        (torch.ones(2, dtype=torch.float64), "float64"),
        (torch.ones(2, dtype=torch.complex64), "complex64"),
        (torch.ones(2, device="meta"), "device meta"),
        (torch.eye(2).to_sparse(), "sparse"),
        (torch.ones(4)[::2], "dense|contiguous"),
        (torch.ones([1] * 9), "8"),
    ],
)
def test_unsuitable_parameter(tensor, cause):
    with pytest.raises(firmstep.InvalidArgument, match=f"'odd'.*({cause})"):
        AdamW([("fine", nn.Parameter(torch.ones(2))), ("odd", nn.Parameter(tensor))])


def test_lazy_parameter():
    with pytest.raises(firmstep.InvalidArgument, match="'weight' is not initialised"):
        AdamW(nn.LazyLinear(3).named_parameters())


def test_unnamed_parameters_go_by_their_index_in_the_state_dict():
    frozen, half = torch.ones(1), nn.Parameter(torch.ones(1).half())
    with pytest.raises(firmstep.InvalidArgument, match="parameter '5'"):
        AdamW([{"params": parameters()}, {"params": [frozen, half]}])


def test_one_name_may_serve_twice():
    Twins(arrange=lambda params: [("weight", p) for p in params]).train()


def test_parameters_that_overlap():
    memory = torch.ones(12)
    with pytest.raises(firmstep.InvalidArgument, match="'1' shares memory"):
        AdamW([nn.Parameter(memory[:8]), nn.Parameter(memory[4:])])


@pytest.mark.parametrize("keyword", ["budjet", "frozen"])
def test_unknown_keyword(keyword):
    with pytest.raises(TypeError, match=f"'{keyword}'"):
        AdamW(parameters(), **{keyword: 1})


OPTIONS = {
    "max_grad_norm": 1,
    "state_dtype": "int8",
    "budget": "1KiB",
    "arena": bytearray(9),
    "nonfinite": "skip",
    "defer_state": True,
    "threads": 1,
    "backend": "scalar",
    "process_group": object(),
}


@pytest.mark.parametrize("key", OPTIONS)
def test_an_option_in_a_group(key):
    refused = pytest.raises(firmstep.InvalidArgument, match=f"{key} belongs to the whole optimizer")
    with refused:
        AdamW([{"params": parameters(), key: OPTIONS[key]}])
    twins = Twins()
    twins.train()
    with refused:
        twins.ours.add_param_group({"params": parameters(), key: OPTIONS[key]})
    twins.ours.param_groups[0][key] = OPTIONS[key]
    with refused:
        train(twins.ours, [0])
    twins.ours.load_state_dict(twins.ours.state_dict())  # which sets no options, and so drops it
    twins.train()


def test_a_group_may_repeat_an_option():
    opt = AdamW([{"params": parameters(), "max_grad_norm": 1}], max_grad_norm=1)
    train(opt, [0])
    assert opt.last_step.applied


def set_gradient(make):
    def spoil(p, group):
        p.grad_dtype = None
        p.grad = make(p)

    return spoil


SPOILERS = {
    "NaN": lambda p, group: p.grad.view(-1)[-1:].fill_(torch.nan),
    "large": lambda p, group: p.grad.fill_(3e38),
    "sparse": set_gradient(lambda p: p.grad.to_sparse()),
    "float64": set_gradient(lambda p: p.grad.double()),
    "shares memory": set_gradient(lambda p: p.detach()),
    "shape": lambda p, group: setattr(p.grad, "data", torch.ones(3)),
}


@pytest.mark.parametrize("cause", SPOILERS)
@pytest.mark.parametrize(("kind", "settings"), KINDS)
def test_bad_gradient(kind, settings, cause):
    twins = Twins(kind, arrange=named, **settings)
    twins.train()
    opt, before = twins.ours, snapshot(twins.ours)
    versions = [p._version for p in params_of(opt)]
    give_gradients(params_of(opt), 0)
    SPOILERS[cause](params_of(opt)[3], opt.param_groups[0])
    for _ in range(2):
        with pytest.raises(firmstep.InvalidArgument, match=f"gradient 'd'.*{cause}"):
            opt.step()
    assert_same(snapshot(opt), before)
    assert [p._version for p in params_of(opt)] == versions
    twins.train()


@pytest.mark.parametrize(
    "edit",
    [
        {"lr": -1.0},
        {"lr": torch.nan},
        {"lr": "0.1"},
        {"lr": torch.ones(2)},
        {"betas": (0.9, 1.0)},
        {"eps": 0},
        {"weight_decay": torch.ones(2)},
        {"differentiable": True},
        {"decoupled_weight_decay": False},
    ],
)
def test_bad_setting(edit):
    twins = Twins()
    twins.train()
    group, before = twins.ours.param_groups[0], snapshot(twins.ours)
    good = dict(group)
    group.update(edit)
    with pytest.raises(firmstep.InvalidArgument, match=next(iter(edit))):
        train(twins.ours, [0])
    assert_same(snapshot(twins.ours), before)
    group.update(good)
    twins.train()


@pytest.mark.parametrize(
    ("replace", "cause"),
    [
        (lambda p: setattr(p, "data", p.data.double()), "float64"),
        (lambda p: setattr(p, "data", p.data.view(torch.float16)), "float16"),
        (lambda p: setattr(p, "data", p.data[:1]), "shape"),
        (lambda p: p.untyped_storage().resize_(0), "storage freed"),
        (lambda p: p.untyped_storage().resize_(p.nbytes - 4), "shrunk"),
    ],
)
def test_data_that_cannot_be_followed(replace, cause):
    opt = AdamW(named(parameters()))
    train(opt, [0])
    others = params_of(opt)[:3]
    before = [p.detach().clone() for p in others], snapshot(opt)[1]
    replace(params_of(opt)[3])
    with pytest.raises(firmstep.InvalidArgument, match=f"'d'.*{cause}"):
        opt.step()
    assert_same((others, opt.state_dict()["state"]), before)


def test_skipping():
    twins = Twins(options={"nonfinite": "skip"})
    twins.train()
    params_of(twins.ours)[1].grad[5] = torch.inf
    twins.ours.step()
    assert (twins.ours.last_step.applied, twins.ours.skipped_steps) == (False, 1)
    twins.train()


@pytest.mark.parametrize("steps_before", [0, 2])
def test_interrupt_just_after_the_update(monkeypatch, steps_before):
    """Ctrl-C during a long step is raised when C returns, and people then save a checkpoint."""
    twins, step = Twins(), _core.Core.step
    twins.train(steps_before)

    def interrupted(*arguments):
        step(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(_core.Core, "step", interrupted)
        train(twins.ours, [9])
    train(twins.theirs, [9])
    twins.compare()
    twins.train()
