"""Two copies of some parameters: one for firmstep, one for torch's own optimizer."""

import copy

import torch
from torch import nn

import firmstep.torch

SHAPES = [(5, 7), (33,), (), (2, 3, 4, 5)]
KINDS = [("AdamW", {}), ("SGD", {"momentum": 0.9})]
STATE_DTYPES = ["float32", "bfloat16", "int8"]


def parameters(shapes=SHAPES):
    generator = torch.Generator().manual_seed(0)
    return [nn.Parameter(torch.randn(shape, generator=generator)) for shape in shapes]


def give_gradients(params, seed):
    generator = torch.Generator().manual_seed(seed)
    for p in params:
        gradient = torch.randn(p.shape, generator=generator)
        p.grad = gradient if p.requires_grad else None


def train(optimizer, seeds):
    for seed in seeds:
        give_gradients(params_of(optimizer), seed)
        optimizer.step()


def params_of(optimizer):
    return [p for group in optimizer.param_groups for p in group["params"]]


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=2e-6, atol=1e-6, check_stride=False)


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def snapshot(optimizer):
    """Everything that a refused call must leave alone."""
    entries = copy.deepcopy(optimizer.state_dict()["state"])
    state = {i: {k: v for k, v in e.items() if torch.is_tensor(v)} for i, e in entries.items()}
    return [p.detach().clone() for p in params_of(optimizer)], state, optimizer.memory.used


class Twins:
    def __init__(self, kind="AdamW", shapes=SHAPES, arrange=list, options=(), **settings):
        settings.setdefault("lr", 0.05)
        self.ours = getattr(firmstep.torch, kind)(
            arrange(parameters(shapes)), **copy.deepcopy(settings), **dict(options)
        )
        self.theirs = getattr(torch.optim, kind)(arrange(parameters(shapes)), **settings)
        self.steps = 0

    def __iter__(self):
        return iter((self.ours, self.theirs))

    def train(self, steps=3):
        """Steps both on the same gradients, and compares them."""
        for optimizer in self:
            train(optimizer, range(self.steps, self.steps + steps))
        self.steps += steps
        self.compare()

    def compare(self):
        assert_close(params_of(self.ours), params_of(self.theirs))
        assert_close(*([opt.state.get(p) or {} for p in params_of(opt)] for opt in self))


class TiedModel(nn.Module):
    """A tiny language model whose embedding is also its output layer."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = nn.Embedding(21, 8)
        self.body = nn.Sequential(nn.Linear(8, 13), nn.Tanh(), nn.Linear(13, 8), nn.LayerNorm(8))
        self.head = nn.Linear(8, 21, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        logits = self.head(self.body(self.embedding(tokens[:, 0])))
        return nn.functional.cross_entropy(logits, tokens[:, 1])


def tokens(seed):
    return torch.randint(21, (16, 2), generator=torch.Generator().manual_seed(seed))
