"""Dropout and other noise have torch's distributions, though not its values."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import firmstep
from engine.compare import Probe, assert_trains_like_torch, randomised

SHAPE = (40, 50, 2, 5)


class Draws(nn.Module):
    """The gradient of its weight is what `function` makes of ones."""

    def __init__(self, function):
        super().__init__()
        self.function, self.weight = function, nn.Parameter(torch.ones(SHAPE))

    def forward(self, x):
        return (self.function(x) * self.weight).sum()


def draw(function):
    x = torch.ones(SHAPE)
    module = firmstep.compile(Draws(function), [x]).session().module
    return module.forward_backward(x)[1]["weight"].copy()


NOISE = {
    "dropout": lambda x: F.dropout(x, 0.3),
    "dropout in place": lambda x: F.dropout(x + 1, 0.3, inplace=True),
    "two dropouts": lambda x: F.dropout(x, 0.3) + F.dropout(x, 0.3),
    "dropout of a constant": lambda x: F.dropout(torch.ones(SHAPE), 0.3),
    "dropout2d": lambda x: F.dropout2d(x, 0.3),
    "alpha_dropout": lambda x: F.alpha_dropout(x, 0.3, training=True),
    "rand": lambda x: torch.rand(SHAPE) + torch.rand_like(x),
    "randn": lambda x: torch.randn(SHAPE) * torch.randn_like(x),
    "uniform_": lambda x: torch.empty_like(x).uniform_(-1, 3),
    "normal_": lambda x: torch.empty(SHAPE).normal_(2, 3),
    "normal": lambda x: torch.normal(x, 2.0) + torch.normal(1.0, 0.5, SHAPE),
    "bernoulli": lambda x: torch.bernoulli(x * 0.2) + x.new_empty(SHAPE).bernoulli_(0.7) * 2,
}


@pytest.mark.parametrize("function", NOISE.values(), ids=NOISE)
def test_the_distribution_is_torchs(function):
    torch.manual_seed(0)
    ours, theirs = draw(function).ravel(), function(torch.ones(SHAPE)).numpy().ravel()
    points = np.quantile(theirs, np.linspace(0, 1, 41)[1:-1])[:, None] + [[-1e-4, 1e-4]]
    shares = [(values < points.reshape(-1, 1)).mean(1) for values in (ours, theirs)]
    assert np.abs(shares[0] - shares[1]).max() < 0.03


def test_dropout2d_drops_whole_channels():
    mask = draw(nn.Dropout2d(0.5))
    assert (mask == mask[..., :1, :1]).all()
    assert len(np.unique(mask[..., 0, 0], axis=0)) == SHAPE[0]


def test_dropout_keeps_nan():
    assert np.isnan(draw(lambda x: F.dropout(x * math.nan, 0.5))).all()


@pytest.mark.parametrize(
    ("function", "layer"),
    [
        (lambda f, x: f(x)[0], nn.GRU(8, 3, 3, batch_first=True, dropout=1)),
        (lambda f, x: f(x, x, x), nn.MultiheadAttention(8, 2, 1, batch_first=True)),
        (lambda f, x: f(x, x, x, None, False)[0], nn.MultiheadAttention(8, 2, 1, batch_first=True)),
    ],
)
def test_dropout_inside_a_layer_acts_where_torchs_does(function, layer):
    """A rate of 1 leaves nothing to chance."""
    model = randomised(Probe(function, (5, 8), layer))
    assert_trains_like_torch(model, [torch.randn(4, 5, 8)])
