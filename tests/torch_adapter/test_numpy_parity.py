"""The NumPy API beside the real torch.optim, with foreach=False."""

import inspect

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import firmstep
from support import strategies
from support.optimizers import normal, ones
from support.reference import assert_close

OURS_ONLY = ("schedule", "variant", "correct_bias")


def compare(kind, shapes, settings, steps, tolerance, seed=0, max_grad_norm=None):
    rng = np.random.default_rng(seed)
    params = {k: strategies.any_dense_layout(rng, normal(rng, s)) for k, s in shapes.items()}
    tensors = {name: torch.tensor(w.copy(), requires_grad=True) for name, w in params.items()}
    ours = kind(params, **settings, max_grad_norm=max_grad_norm)
    theirs = getattr(torch.optim, kind.__name__)(tensors.values(), **settings, foreach=False)
    for _ in range(steps):
        gradients = {k: normal(rng, s) for k, s in shapes.items() if rng.random() < 0.9}
        for name, tensor in tensors.items():
            tensor.grad = torch.tensor(gradients[name]) if name in gradients else None
        norm = torch.nn.utils.clip_grad_norm_(tensors.values(), max_grad_norm or np.inf)
        theirs.step()
        assert ours.step(gradients).grad_norm == pytest.approx(float(norm), rel=1e-6)
    for name, tensor in tensors.items():
        assert_close(params[name], tensor.detach().numpy(), tolerance)
        for key, value in theirs.state[tensor].items() if tensor.numel() else ():
            assert_close(ours.state[name][key], value.numpy(), 5 * tolerance, key, 0.05)


@given(st.data(), strategies.kinds, strategies.shapes_by_name, strategies.seeds)
def test_random_runs_agree(data, kind, shapes, seed):
    settings = {
        k: v for k, v in data.draw(strategies.settings_for(kind)).items() if k not in OURS_ONLY
    }
    settings |= {"betas": tuple(map(float, settings["betas"]))} if "betas" in settings else {}
    compare(kind, shapes, settings, 10, 2e-6, seed, data.draw(strategies.max_grad_norms))


@pytest.mark.parametrize("kind", [firmstep.Adam, firmstep.AdamW, firmstep.SGD])
def test_a_long_run_with_the_defaults_agrees(kind):
    compare(kind, {"w": (10, 33)}, {}, 2000, 2e-6)


@pytest.mark.parametrize("kind", [firmstep.Adam, firmstep.AdamW, firmstep.SGD])
def test_defaults_and_the_order_of_arguments_agree(kind):
    ours, theirs = (
        inspect.signature(optimizer).parameters
        for optimizer in (kind, getattr(torch.optim, kind.__name__))
    )
    positional = [name for name, p in ours.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert positional == list(theirs)[: len(positional)]
    assert all(ours[name].default == theirs[name].default for name in ours.keys() & theirs.keys())


def test_torch_tensors_are_updated_in_place_through_dlpack():
    w = torch.nn.Parameter(torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last))
    gradient = torch.arange(120.0).reshape(2, 3, 4, 5)
    firmstep.SGD({"w": w}, lr=1).step({"w": gradient})
    assert torch.equal(w, 1 - gradient)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(3, dtype=torch.bfloat16),
        lambda: torch.ones(3, dtype=torch.float64),
        lambda: torch.ones(3, device="meta"),
        lambda: torch.ones(3).to_sparse(),
    ],
)
def test_other_torch_tensors_are_refused_by_name(make):
    with pytest.raises(firmstep.InvalidArgument, match="parameter 'w'"):
        firmstep.SGD({"w": make()})
    with pytest.raises(firmstep.InvalidArgument, match="gradient 'w'"):
        firmstep.SGD({"w": ones(3)}).step({"w": make()})


def test_torchs_flush_to_zero_mode_is_left_alone_and_makes_no_nan():
    w = ones(200_000)
    opt = firmstep.AdamW([w], eps=1.2e-38, weight_decay=0, threads=2)
    assert torch.set_flush_denormal(True)
    try:
        opt.step([0 * w])
        assert np.float32(2e-38) / np.float32(4) == 0
    finally:
        torch.set_flush_denormal(False)
    assert (w == 1).all()
