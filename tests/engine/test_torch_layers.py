"""Layers and losses train as they do in torch."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.utils.checkpoint import checkpoint

from engine.compare import Probe, assert_trains_like_torch, randomised

ROWS = 5
VECTOR, SIGNAL, IMAGE, VOLUME = (6,), (6, 11), (6, 7, 9), (2, 4, 5, 6)
SEQUENCE = (5, 8)


def check(function, shape, *layers, others=(), x=None, **options):
    model = randomised(Probe(function, shape, *layers))
    x = torch.randn(ROWS, *shape) if x is None else x
    assert_trains_like_torch(model, (x, *others), **options)


def cases(names, table):
    return pytest.mark.parametrize(names, table.values(), ids=table)


def call(layer, x):
    return layer(x)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


torch.manual_seed(0)

POOLS = [
    (SIGNAL, nn.MaxPool1d(3, 2, 1)),
    (IMAGE, nn.MaxPool2d(2)),
    (IMAGE, nn.MaxPool2d(3, 2, 1, ceil_mode=True)),
    (IMAGE, nn.MaxPool2d((2, 3), (3, 1), dilation=(1, 2))),
    (IMAGE, nn.MaxPool2d(2, 3, 1, ceil_mode=True)),
    (VOLUME, nn.MaxPool3d(2)),
    (SIGNAL, nn.AdaptiveMaxPool1d(1)),
    (IMAGE, nn.AdaptiveMaxPool2d((3, 4))),
]
LAYERS = [
    *POOLS,
    (VECTOR, nn.Linear(6, 3)),
    (SIGNAL, nn.Linear(11, 1, bias=False)),
    (SIGNAL, nn.Conv1d(6, 4, 3, stride=3)),
    (SIGNAL, nn.Conv1d(6, 4, 4, padding="same", dilation=3, groups=2)),
    (SIGNAL, nn.Conv1d(6, 4, 3, padding=2, padding_mode="circular")),
    (IMAGE, nn.Conv2d(6, 1, 1)),
    (IMAGE, nn.Conv2d(6, 9, (2, 3), (2, 3), (1, 2), (2, 1), groups=3)),
    (IMAGE, nn.Conv2d(6, 12, 5, padding=2, groups=6, bias=False)),
    (IMAGE, nn.Conv2d(6, 3, 3, padding=1, padding_mode="reflect")),
    (IMAGE, nn.Conv2d(6, 3, 3).to(memory_format=torch.channels_last)),
    (VOLUME, nn.Conv3d(2, 3, 2, padding=(1, 0, 1))),
    (SIGNAL, nn.ConvTranspose1d(6, 4, 4, 2, 1)),
    (IMAGE, nn.ConvTranspose2d(6, 4, 3, (2, 3), 1, (1, 2), groups=2, dilation=(1, 2))),
    (SIGNAL, nn.AvgPool1d(3, 2, 1, count_include_pad=False)),
    (IMAGE, nn.AvgPool2d(2)),
    (IMAGE, nn.AvgPool2d((4, 3), 3, 1, ceil_mode=True)),
    (IMAGE, nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False)),
    (IMAGE, nn.AvgPool2d(3, divisor_override=2)),
    (VOLUME, nn.AvgPool3d(2)),
    (SIGNAL, nn.AdaptiveAvgPool1d(4)),
    (IMAGE, nn.AdaptiveAvgPool2d(1)),
    (IMAGE, nn.AdaptiveAvgPool2d((None, 3))),
    (IMAGE, nn.AdaptiveAvgPool2d((10, 4))),
    (IMAGE, nn.LPPool2d(2, 2)),
    (SIGNAL, nn.Upsample(scale_factor=3)),
    (IMAGE, nn.Upsample(scale_factor=2)),
    (IMAGE, nn.Upsample(scale_factor=(1.7, 0.6))),
    (IMAGE, nn.Upsample(scale_factor=(1.1, 2.1))),
    (IMAGE, nn.Upsample((10, 4), mode="nearest-exact")),
    (SIGNAL, nn.Upsample(17, mode="linear")),
    (IMAGE, nn.Upsample(scale_factor=2, mode="bilinear")),
    (IMAGE, nn.Upsample(scale_factor=(1.1, 1.7), mode="bilinear")),
    (IMAGE, nn.Upsample((1, 20), mode="bilinear", align_corners=True)),
    (VOLUME, nn.Upsample(scale_factor=1.5, mode="trilinear")),
    (IMAGE, nn.Upsample((3, 4), mode="area")),
    (IMAGE, nn.Upsample((8, 12), mode="bicubic")),
    (IMAGE, nn.ZeroPad2d((1, 0, 2, 3))),
    (SIGNAL, nn.ReplicationPad1d(2)),
    (VECTOR, nn.BatchNorm1d(6)),
    (SIGNAL, nn.BatchNorm1d(6, affine=False, momentum=0.3)),
    (IMAGE, nn.BatchNorm2d(6, track_running_stats=False)),
    (IMAGE, nn.Sequential(nn.BatchNorm2d(6).eval(), nn.Tanh(), nn.BatchNorm2d(6))),
    (SIGNAL, nn.Sequential(*[nn.BatchNorm1d(6), nn.Tanh()] * 2)),
    (SIGNAL, nn.InstanceNorm1d(6)),
    (IMAGE, nn.InstanceNorm2d(6, affine=True, track_running_stats=True)),
    (SIGNAL, nn.LayerNorm(11)),
    (IMAGE, nn.LayerNorm((7, 9), bias=False)),
    (VECTOR, nn.LayerNorm(6, elementwise_affine=False)),
    (IMAGE, nn.GroupNorm(2, 6)),
    (VECTOR, nn.GroupNorm(1, 6, affine=False)),
    (SIGNAL, nn.RMSNorm(11)),
    (IMAGE, nn.RMSNorm((7, 9), 0.1, elementwise_affine=False)),
    (IMAGE, nn.LocalResponseNorm(3, alpha=1)),
    (VECTOR, nn.PReLU()),
    (IMAGE, nn.PReLU(6)),
    (IMAGE, nn.Sequential(nn.Dropout(0), nn.Dropout2d(0.5).eval(), nn.AlphaDropout().eval())),
    (VECTOR, parametrizations.weight_norm(nn.Linear(6, 3))),
    (VECTOR, parametrizations.spectral_norm(nn.Linear(6, 3))),
    (SEQUENCE, nn.TransformerEncoderLayer(8, 2, 12, 0, batch_first=True)),
    (SEQUENCE, nn.TransformerEncoderLayer(8, 4, 12, 0, "gelu", batch_first=True, norm_first=True)),
]


def layer_cases(layers):
    names = [type(layer).__name__ for _, layer in layers]
    return pytest.mark.parametrize(("shape", "layer"), layers, ids=names)


@layer_cases(LAYERS)
def test_layer(shape, layer):
    check(call, shape, layer)


@layer_cases(POOLS)
def test_a_tie_in_pooling_goes_to_the_first(shape, layer):
    check(call, shape, layer, x=torch.randint(-3, 0, (ROWS, *shape)).float())


@layer_cases(
    [(SIGNAL, nn.BatchNorm1d(6)), (SIGNAL, nn.LayerNorm(11)), (SIGNAL, nn.GroupNorm(2, 6))]
)
def test_norms_keep_their_digits_far_from_zero(shape, layer):
    class Far(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = layer

        def forward(self, x):
            y = self.layer(x)
            return (y * torch.arange(11).cos()).square().mean(), y

    assert_trains_like_torch(randomised(Far()), [torch.randn(ROWS, *shape) + 1013], tolerance=5e-4)


def test_embedding():
    check(
        lambda f, x, i: f(i) * x,
        (3, 4),
        nn.Embedding(5, 4, 1),
        others=[torch.randint(5, (ROWS, 3))],
    )


def test_bilinear():
    check(lambda layer, x: layer(x, x[:, :4].sin()), VECTOR, nn.Bilinear(6, 4, 3))


def test_a_layer_used_twice_and_a_tied_weight():
    first, second = nn.Linear(6, 6), nn.Linear(6, 6)
    second.weight = first.weight
    check(lambda a, b, x: a(b(a(x).tanh()).tanh()) @ a.weight, VECTOR, first, second)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_are_traced_through(reentrant):
    check(lambda f, x: checkpoint(f, x, use_reentrant=reentrant), VECTOR, nn.Linear(6, 3))


def test_buffers_that_the_model_updates_itself():
    class Averages(nn.Module):
        def __init__(self):
            super().__init__()
            for name in ("in_place", "assigned", "through_data", "in_part", "untouched"):
                self.register_buffer(name, torch.zeros(6))
            self.register_buffer("calls", torch.tensor(7))

        def forward(self, x):
            if self.training:
                with torch.no_grad():
                    self.in_place.lerp_(x.mean(0), 0.1)
                    self.in_part[2:4] += 1
                self.assigned = 0.9 * self.assigned + 0.1 * x.detach().var(0)
                self.through_data.data.mul_(0.5).add_(x.amax(0))
                self.calls += 2
            return x * sum(b for b in self.buffers() if b.is_floating_point())

    check(call, VECTOR, Averages())


# ---- Sequences ----


def run_recurrent(layer, x):
    output, final = layer(x if layer.batch_first else x.transpose(0, 1))
    finals = [part.transpose(0, 1) for part in (final if isinstance(final, tuple) else [final])]
    return output if layer.batch_first else output.transpose(0, 1), *finals


RECURRENT = [
    nn.GRU(8, 3, batch_first=True),
    nn.GRU(8, 3, 2, bias=False, bidirectional=True),
    nn.LSTM(8, 3),
    nn.LSTM(8, 3, 2, batch_first=True, bidirectional=True),
    nn.LSTM(8, 4, 2, proj_size=2),
    nn.LSTM(8, 4, bias=False, proj_size=2),
    nn.LSTM(8, 3, 2, dropout=0.5).eval(),
    nn.RNN(8, 3, 2),
    nn.RNN(8, 3, nonlinearity="relu", bidirectional=True),
]


@layer_cases([(SEQUENCE, layer) for layer in RECURRENT])
def test_recurrent_layer(shape, layer):
    check(run_recurrent, shape, layer)


def test_recurrent_layer_from_a_given_state():
    def run(layer, x):
        return layer(x, (x[:, :2, :3].transpose(0, 1), x[:, 2:4, :3].transpose(0, 1)))[0]

    check(run, SEQUENCE, nn.LSTM(8, 3, 2, batch_first=True))


CELLS = [nn.GRUCell(8, 3), nn.LSTMCell(8, 3), nn.RNNCell(8, 3), nn.RNNCell(8, 3, False, "relu")]


@layer_cases([(SEQUENCE, cell) for cell in CELLS])
def test_recurrent_cell(shape, layer):
    def run(cell, x):
        state = None
        for step in x.unbind(1):
            state = cell(step, state)
        return state

    check(run, shape, layer)


def attend(x, key_heads=4, **options):
    q = x.unflatten(2, (4, 2)).transpose(1, 2)
    return F.scaled_dot_product_attention(q, q[:, :key_heads].sin(), q[:, -key_heads:], **options)


# `keep` is (rows, 5), and all false in one row.
ATTENTION = {
    "plain": lambda x, keep: attend(x, scale=0.3),
    "causal": lambda x, keep: attend(x, is_causal=True),
    "masked": lambda x, keep: attend(x, attn_mask=keep[:, None, None]),
    "trained bias": lambda x, keep: attend(x, attn_mask=x[:, None, :, :5]),
    "grouped": lambda x, keep: attend(x, 2, enable_gqa=True, attn_mask=keep[:, None, None]),
    "grouped and causal": lambda x, keep: attend(x, 2, enable_gqa=True, is_causal=True),
    "one key head": lambda x, keep: attend(x, 1, enable_gqa=True),
    "bias for each head": lambda x, keep: attend(
        x, 2, enable_gqa=True, attn_mask=x[:, :4, None, :5]
    ),
    "no heads": lambda x, keep: F.scaled_dot_product_attention(
        x[:, :3], x, x[..., :2], is_causal=True
    ),
}


@cases("function", ATTENTION)
def test_attention(function):
    keep = torch.rand(ROWS, 5) < 0.7
    keep[1] = False
    check(function, SEQUENCE, others=[keep])


def later():
    return torch.ones(5, 5, dtype=torch.bool).triu(1)


def time_first(layer, x, padding):
    x = x.transpose(0, 1)
    output, weights = layer(x[:3], x[..., :4], x[..., :6], key_padding_mask=padding)
    return output.transpose(0, 1), weights


TRANSFORMERS = {
    "self attention": (
        lambda f, x, padding: f(x, x, x, padding, attn_mask=later(), average_attn_weights=False),
        nn.MultiheadAttention(8, 2, batch_first=True),
    ),
    "cross attention": (
        time_first,
        nn.MultiheadAttention(8, 2, add_bias_kv=True, add_zero_attn=True, kdim=4, vdim=6),
    ),
    "encoder": (
        lambda f, x, padding: f(x, later(), padding),
        nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 12, 0, batch_first=True), 2),
    ),
    "encoder and decoder": (
        lambda f, x, padding: f(x, x.sin(), tgt_mask=later(), src_key_padding_mask=padding),
        nn.Transformer(8, 2, 1, 1, 12, 0, batch_first=True),
    ),
}


@cases(("function", "layer"), TRANSFORMERS)
def test_transformer(function, layer):
    padding = torch.arange(5) >= torch.tensor([5, 2, 4, 1, 3])[:, None]
    check(function, SEQUENCE, layer, others=[padding])


# ---- Losses ----


def weights(x):
    return torch.linspace(0.5, 2, 6, dtype=x.dtype)


# `x` and the probabilities `p` are (rows, 6, 3). The labels `y` are (rows, 3).
LOSSES = {
    "cross_entropy": lambda x, y, p, **how: F.cross_entropy(x[..., 0], y[:, 0], **how),
    "per pixel": lambda x, y, p, **how: F.cross_entropy(x * 30, y, **how),
    "ignored": lambda x, y, p, **how: F.cross_entropy(x, y.masked_fill(y < 2, -100), **how),
    "weights, smoothing and ignored": lambda x, y, p, **how: F.cross_entropy(
        x, y, weights(x), ignore_index=1, label_smoothing=0.2, **how
    ),
    "a masked class": lambda x, y, p, **how: F.cross_entropy(
        F.pad(x, (0, 0, 0, 1), value=-math.inf), y, **how
    ),
    "probabilities": lambda x, y, p, **how: F.cross_entropy(
        x, p, weights(x), label_smoothing=0.1, **how
    ),
    "nll_loss": lambda x, y, p, **how: F.nll_loss(x, y, weights(x), ignore_index=2, **how),
    "kl_div": lambda x, y, p, **how: F.kl_div(x, p * (p > 0.3), **how),
    "kl_div of logarithms": lambda x, y, p, **how: F.kl_div(x, x.flip(1), log_target=True, **how),
    "binary": lambda x, y, p, **how: F.binary_cross_entropy(x.sigmoid(), x.cos().abs(), p, **how),
    "binary at the bounds": lambda x, y, p, **how: F.binary_cross_entropy(x.clamp(0, 1), p, **how),
    "binary of logits": lambda x, y, p, **how: F.binary_cross_entropy_with_logits(x * 30, p, **how),
    "pos_weight": lambda x, y, p, **how: F.binary_cross_entropy_with_logits(
        x.relu(), p, p + 1, pos_weight=weights(x)[:3], **how
    ),
    "mse": lambda x, y, p, **how: F.mse_loss(x, x.flip(1) * p, **how),
    "l1": lambda x, y, p, **how: F.l1_loss(x, p, **how),
    "smooth_l1": lambda x, y, p, **how: F.smooth_l1_loss(x, p, beta=0.7, **how),
    "huber": lambda x, y, p, **how: F.huber_loss(x, p, delta=1.5, **how),
    "poisson": lambda x, y, p, **how: F.poisson_nll_loss(x, p, **how),
    "margin ranking": lambda x, y, p, **how: F.margin_ranking_loss(x, p, (p - 0.5).sign(), **how),
    "triplet": lambda x, y, p, **how: F.triplet_margin_loss(*x.unbind(2), **how),
    "cosine embedding": lambda x, y, p, **how: F.cosine_embedding_loss(
        x[..., 0], x[..., 1], y[:, 0] % 2 * 2 - 1, **how
    ),
}


@pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@cases("loss", LOSSES)
def test_loss(loss, reduction):
    def function(x, y, p):
        return x, loss(x, y, p, reduction=reduction)

    check(function, (6, 3), others=[torch.randint(6, (ROWS, 3)), torch.rand(ROWS, 6, 3)])
