"""Whatever a traced graph would drop from the backward pass is refused by name."""

import random
from contextlib import ExitStack

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge, save_on_cpu, saved_tensors_hooks
from torch.nn.modules import module as every_module
from torch.utils.checkpoint import checkpoint

from firmstep import InvalidArgument
from firmstep._tracing.guard import guarded_forward
from support.layers import Apply, StraightThrough

X = torch.linspace(-2, 2, 12).view(3, 4)
KEPT_BY_NAME = StraightThrough.apply


class NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x * 2

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.mark_non_differentiable(output)


def nothing(*_):
    return None


def after(action):
    return lambda x: (action(x), x)[1]


def inside(context):
    def function(x):
        with context():
            return x.square()

    return function


def model_with(function):
    return nn.Sequential(nn.Linear(4, 4), Apply(function), nn.Linear(4, 1))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (KEPT_BY_NAME, "Function StraightThrough"),
        (lambda x: x + NoGradient.apply(x), "Function NoGradient"),
        (lambda x: checkpoint(KEPT_BY_NAME, x, use_reentrant=True), "Function StraightThrough"),
        (lambda x: checkpoint(KEPT_BY_NAME, x, use_reentrant=False), "Function StraightThrough"),
        (torch.compile(lambda x: KEPT_BY_NAME(x), backend="aot_eager"), "StraightThrough"),
        (after(lambda x: x.register_hook(nothing)), "gradient hook"),
        (after(lambda x: x.grad_fn.register_hook(nothing)), "gradient hook"),
        (after(lambda x: x.grad_fn.register_prehook(nothing)), "gradient hook"),
        (after(lambda x: torch.autograd.graph.register_multi_grad_hook([x], nothing)), "hook"),
        (inside(lambda: saved_tensors_hooks(torch.sign, lambda x: x)), "saved_tensors_hooks"),
    ],
)
def test_what_forward_adds_to_backward_is_refused_with_its_layer(function, cause):
    model = model_with(function)
    with pytest.raises(InvalidArgument, match=rf"layer '1' \(Apply\): .*{cause}"):
        guarded_forward(model, [X])
    model(X).sum().backward()  # torch is as it was


@pytest.mark.parametrize(
    ("method_of", "message"),
    [
        (lambda layer, _: layer.weight.register_hook, "'0.weight': it has a gradient hook"),
        (lambda layer, _: layer.weight.register_post_accumulate_grad_hook, "'0.weight'.* post-acc"),
        (lambda _, node: node.register_hook, "'0.bias'.* AccumulateGrad"),
        (lambda _, node: node.register_prehook, "'0.bias'.* AccumulateGrad"),
        (lambda layer, _: layer.register_backward_hook, r"'0' \(Linear\): it has a backward hook"),
        (lambda layer, _: layer.register_full_backward_hook, "'0' .* backward hook"),
        (lambda layer, _: layer.register_full_backward_pre_hook, "'0' .* backward hook"),
        (lambda *_: every_module.register_module_full_backward_hook, "global backward hook"),
        (lambda *_: every_module.register_module_full_backward_pre_hook, "global backward hook"),
    ],
)
def test_a_registered_hook_is_refused_until_it_is_removed(method_of, message):
    model = model_with(torch.tanh)
    node = get_gradient_edge(model[0].bias).node
    with method_of(model[0], node)(nothing), pytest.raises(InvalidArgument, match=message):
        guarded_forward(model, [X])
    assert torch.equal(guarded_forward(model, [X]), model(X))


def test_a_hook_that_forward_puts_on_a_layer_is_refused():
    model = model_with(after(lambda _: model[0].register_full_backward_pre_hook(nothing)))
    with pytest.raises(InvalidArgument, match=r"'0' \(Linear\): it has a backward hook"):
        guarded_forward(model, [X])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * KEPT_BY_NAME(x.detach()),
        lambda x: x * torch.no_grad()(KEPT_BY_NAME)(x),
        lambda x: checkpoint(torch.sin, x, use_reentrant=True),
        lambda x: checkpoint(torch.sin, x, use_reentrant=False),
        lambda x: nn.CrossMapLRN2d(3)(x[..., None, None]).flatten(1),
        after(lambda x: x.retain_grad()),
        inside(save_on_cpu),
    ],
)
def test_what_changes_no_gradient_passes(function):
    model = model_with(function)
    with ExitStack() as hooks:
        hooks.enter_context(model[0].register_forward_hook(lambda layer, x, y: y * 2))
        hooks.enter_context(model[2].bias.register_hook(nothing))
        model[2].bias.requires_grad_(False)
        (actual,) = torch.autograd.grad(guarded_forward(model, [X]).sum(), model[0].weight)
        model(X).sum().backward()
    torch.testing.assert_close(actual, model[0].weight.grad)


def test_the_pass_leaves_no_trace():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(4), nn.Dropout())
    x, generator = X.clone(), torch.get_rng_state()
    with torch.no_grad():
        assert guarded_forward(model, [x]).requires_grad
    assert torch.equal(x, X) and torch.equal(generator, torch.get_rng_state())
    assert not model[1].running_mean.any() and model[1].num_batches_tracked == 0


class Stateful(nn.Linear):
    def __init__(self, action):
        super().__init__(4, 4)
        self.action, self.calls, self.average = action, 0, torch.ones(4)

    def forward(self, x):
        self.action(self, x)
        return super().forward(x)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda layer, x: setattr(layer, "calls", layer.calls + 1), "'0' .* attribute 'calls'"),
        (lambda layer, x: setattr(layer, "average", layer.average + x[0]), "attribute 'average'"),
        (lambda layer, x: layer.average.mul_(0.999), "attribute 'average'.*register_buffer"),
        (lambda layer, x: layer.weight.detach().clamp_(-9, 9), "'0.weight': forward writes"),
        (lambda *_: random.random(), "Python's or NumPy's generator"),
        (lambda *_: np.random.beta(1, 1), "Python's or NumPy's generator"),
    ],
)
def test_state_outside_the_buffers_is_refused(action, message):
    with pytest.raises(InvalidArgument, match=message):
        guarded_forward(nn.Sequential(Stateful(action)), [X])


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_caches_kept_results_and_lazy_layers_are_not_state():
    model = nn.Sequential(
        nn.LazyLinear(4),
        nn.Dropout(),
        Stateful(lambda layer, x: setattr(layer, "latest", x.log())),
        Stateful(lambda layer, x: setattr(layer, "calls", len(x))),
        nn.utils.weight_norm(nn.Linear(4, 4)),
        nn.utils.spectral_norm(nn.Linear(4, 4)),
    )
    assert guarded_forward(model, [X]).shape == (3, 4)
