"""Stepping during backward waits with a weight that backward may still read."""

from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import firmstep
from firmstep.torch import AdamW, _backward
from torch_adapter.backward import (
    WRAPPERS,
    ordinary,
    per_tensor,
    run_layers,
    with_gradients,
    with_side_use,
)
from torch_adapter.twins import assert_same, snapshot


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, get):
        ctx.factor, ctx.shape = get(), x.shape
        return x * torch.as_tensor(ctx.factor)

    @staticmethod
    def backward(ctx, gradient):
        return gradient * torch.as_tensor(ctx.factor), None


def under_no_grad(x, w):
    with torch.no_grad():
        factor = w[0] * 2
    return x * factor


def in_place_on_a_view(x, w):
    x = x + 1
    x[0].mul_(w.data[1])
    return x


SIDE_USES = {
    "detach": lambda x, w: x @ w.detach(),
    "data": lambda x, w: x @ w.data,
    "part of data": lambda x, w: x * w.data[2, 2],
    "numpy": lambda x, w: x @ torch.from_numpy(w.detach().numpy()),
    "no_grad": under_no_grad,
    "in place on a view": lambda x, w: in_place_on_a_view(x, w).sin(),
    "tensor in ctx": lambda x, w: Scale.apply(x, lambda: w.data[0]),
    "array in ctx": lambda x, w: Scale.apply(x, lambda: w.data[0].numpy()),
}


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize("use", SIDE_USES.values(), ids=SIDE_USES)
def test_a_weight_is_not_updated_while_it_may_be_read(use, wrap):
    forward = with_side_use(use, wrap)
    assert_same(run_layers(forward, per_tensor)[0], run_layers(forward, ordinary)[0])


@pytest.mark.parametrize("use", ["data", "in place on a view"])
def test_only_that_weight_waits(use):
    assert run_layers(with_side_use(SIDE_USES[use], WRAPPERS["plain"]), per_tensor)[1] == 1


def test_only_that_weight_waits_for_a_custom_function_that_is_not_waited_for():
    forward = with_side_use(SIDE_USES["tensor in ctx"], WRAPPERS["plain"])
    got, held = run_layers(forward, per_tensor, wait_for_recomputation=False)
    assert_same(got, run_layers(forward, ordinary)[0])
    assert held == 1


@pytest.mark.parametrize("part", [slice(2, 4), slice(0, 5, 4)], ids=["one", "strided"])
def test_weights_side_by_side_in_one_buffer(part):
    flat, seen = torch.arange(1.0, 7), []
    params = [torch.nn.Parameter(torch.empty(0)) for _ in range(3)]
    x = torch.ones(2, requires_grad=True)
    y = x * flat[part]
    y.register_hook(lambda _: seen.extend(with_gradients(params)))
    for p, data in zip(params, flat.split(2), strict=True):
        p.data = data
        y = y + p
    per_tensor(AdamW(params), y.sum())
    assert seen == [0, 1, 2]


def test_a_weight_and_a_constant_from_one_array():
    def run(finish):
        array = np.arange(1, 4, dtype=np.float32)
        first, last = torch.nn.Parameter(torch.ones(3)), torch.nn.Parameter(torch.from_numpy(array))
        opt = firmstep.torch.SGD([first, last], lr=0.5)
        finish(opt, (first * torch.from_numpy(array) + last).sum())
        return snapshot(opt)

    assert_same(run(per_tensor), run(ordinary))


def test_a_weight_inside_a_sparse_tensor():
    def use(x, w):
        places = torch.arange(3).expand(2, 3)
        diagonal = torch.sparse_coo_tensor(places, w.data[0], check_invariants=True)
        return torch.sparse.mm(diagonal, x.view(4, 3).T).T

    forward = with_side_use(use, WRAPPERS["plain"])
    assert_same(run_layers(forward, per_tensor)[0], run_layers(forward, ordinary)[0])


def test_waiting_weights_are_not_asked_about_at_every_layer(monkeypatch):
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(50)))
    asked, has_alias = [], _backward._has_alias
    monkeypatch.setattr(_backward, "_has_alias", lambda p: asked.append(p) or has_alias(p))
    x = WRAPPERS["checkpoint"](torch.sin, torch.ones(1, 2, requires_grad=True))
    per_tensor(AdamW(model.parameters()), model(x).sum())
    assert len(asked) == 100


def test_a_checkpoint_that_the_graph_hides_is_stopped():
    def forward(layers, x):
        hidden = partial(in_place_on_a_view, w=layers[1].weight)
        x = checkpoint(hidden, layers[0](x), use_reentrant=False)
        return layers[2](layers[1](x))

    with pytest.raises(RuntimeError, match="could not foresee"):
        run_layers(forward, per_tensor)
    run_layers(with_side_use(SIDE_USES["data"], WRAPPERS["checkpoint"]), per_tensor)  # no trace


def test_such_a_checkpoint_is_waited_for_if_it_holds_the_weight():
    def forward(layers, x):
        x = checkpoint(in_place_on_a_view, layers[0](x), layers[1].weight[:], use_reentrant=False)
        return layers[2](layers[1](x))

    expected = run_layers(forward, ordinary)[0]
    for wait in (True, False):
        assert_same(run_layers(forward, per_tensor, wait_for_recomputation=wait)[0], expected)


def test_checkpoints_need_not_be_waited_for():
    forward = with_side_use(lambda x, w: x.sin(), WRAPPERS["checkpoint"])
    got, held = run_layers(forward, per_tensor, wait_for_recomputation=False)
    assert_same(got, run_layers(forward, ordinary)[0])
    assert held == 0


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_a_layer_used_twice(wrap):
    def forward(layers, x):
        return wrap(layers[0], wrap(layers[0], x))

    assert_same(run_layers(forward, per_tensor)[0], run_layers(forward, ordinary)[0])
    if wrap is WRAPPERS["reentrant"]:
        with pytest.raises(firmstep.InvalidState, match="use_reentrant=False"):
            run_layers(forward, per_tensor, wait_for_recomputation=False)
