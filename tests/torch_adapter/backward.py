"""Runs that end in the ordinary step, or step during backward."""

from functools import partial

import torch
from torch.utils.checkpoint import checkpoint

import firmstep
from torch_adapter.twins import snapshot

per_tensor = firmstep.torch.Optimizer.backward_and_step_per_tensor


def ordinary(opt, loss):
    loss.backward()
    opt.step()
    opt.zero_grad()


def with_gradients(params):
    """Their indices. It looks behind the lock on those that are updated."""
    with torch._C.DisableTorchFunctionSubclass():
        return [index for index, p in enumerate(params) if p.grad is not None]


def run_layers(forward, finish, **keywords):
    """Also gives the most gradients that were waiting when another arrived."""
    torch.manual_seed(0)
    layers = torch.nn.ModuleList(torch.nn.Linear(3, 3) for _ in range(4))
    params, held = list(layers.parameters()), []
    opt = firmstep.torch.SGD(params, lr=0.5, momentum=0.9)
    for p in params:
        p.register_hook(lambda _: held.append(len(with_gradients(params))))
    for _ in range(2):
        finish(opt, forward(layers, torch.randn(2, 2, 3, requires_grad=True)).sum(), **keywords)
    return snapshot(opt), max(held)


WRAPPERS = {
    "plain": lambda f, x: f(x),
    "checkpoint": partial(checkpoint, use_reentrant=False),
    "reentrant": partial(checkpoint, use_reentrant=True),
}


def with_side_use(use, wrap):
    def forward(layers, x):
        x = wrap(lambda x: use(x, layers[2].weight), layers[0](x))
        for layer in layers[1:]:
            x = wrap(layer, x.tanh())
        return x

    return forward
