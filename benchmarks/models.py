"""The models whose whole training steps are measured. Each returns its loss, then its output."""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional as F


class Workload(NamedTuple):
    model: nn.Module
    batch: tuple[torch.Tensor, ...]


class Classifier(nn.Module):
    def __init__(self, *layers: nn.Module) -> None:
        super().__init__()
        self.net = nn.Sequential(*layers)

    def forward(self, x, labels):
        logits = self.net(x)
        return F.cross_entropy(logits.flatten(0, -2), labels.flatten()), logits


class Reconstructor(Classifier):
    def forward(self, x):
        y = self.net(x)
        return F.mse_loss(y, x), y


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.body = nn.Sequential(*conv(inputs, outputs, 3, stride), *conv(outputs, outputs)[:-1])
        self.skip = nn.Identity() if stride == 1 else nn.Conv2d(inputs, outputs, 1, stride)

    def forward(self, x):
        return F.relu(self.body(x) + self.skip(x))


class LastState(nn.Module):
    def __init__(self, rnn: nn.RNNBase) -> None:
        super().__init__()
        self.rnn = rnn

    def forward(self, x):
        return self.rnn(x)[0][:, -1]


class TransformerBlock(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


class UNetLevel(nn.Module):
    """Halves the image, runs `inner`, doubles it again, and mixes that with what came in."""

    def __init__(self, width: int, *inner: nn.Module) -> None:
        super().__init__()
        up = nn.ConvTranspose2d(2 * width, width, 2, 2)
        self.below = nn.Sequential(nn.MaxPool2d(2), *conv(width, 2 * width), *inner, up)
        self.mix = nn.Sequential(*conv(2 * width, width))

    def forward(self, x):
        return self.mix(torch.cat([x, self.below(x)], 1))


def classifier(layers: list[nn.Module], *shape: int) -> Workload:
    labels = torch.randint(layers[-1].out_features, shape[:1])
    return Workload(Classifier(*layers), (torch.randn(shape), labels))


def conv(inputs, outputs, size=3, stride=1, padding=1, groups=1, activation=nn.ReLU):
    layer = nn.Conv2d(inputs, outputs, size, stride, padding, groups=groups, bias=False)
    return [layer, nn.BatchNorm2d(outputs), activation()]


def separable(inputs, outputs, stride=1, size=3, activation=nn.ReLU):
    depthwise = conv(inputs, inputs, size, stride, size // 2, inputs, activation)
    return depthwise + conv(inputs, outputs, 1, padding=0, activation=activation)


def head(width, classes, pool=nn.AdaptiveAvgPool2d):
    return [pool(1), nn.Flatten(), nn.Linear(width, classes)]


def mlp(batch=16):
    return classifier([nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10)], batch, 64)


def convnet(batch=32):
    layers = []
    for inputs, outputs in pairwise([1, 8, 16]):
        layers += [nn.Conv2d(inputs, outputs, 3), nn.ReLU(), nn.MaxPool2d(2)]
    return classifier([*layers, nn.Flatten(), nn.Linear(400, 10)], batch, 1, 28, 28)


def motion(batch=16):
    """Tells gestures apart, from a six-axis motion sensor."""
    layers = []
    for inputs, outputs in pairwise([6, 16, 32, 32]):
        layers += [nn.Conv1d(inputs, outputs, 5, padding=2), nn.BatchNorm1d(outputs)]
        layers += [nn.ReLU(), nn.MaxPool1d(2)]
    return classifier(layers + head(32, 4, nn.AdaptiveAvgPool1d), batch, 6, 100)


def autoencoder(batch=32):
    """The shapes of MLPerf Tiny's anomaly detector."""
    layers = []
    for inputs, outputs in pairwise([640, *[128] * 4, 8, *[128] * 4]):
        layers += [nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs), nn.ReLU()]
    return Workload(Reconstructor(*layers, nn.Linear(128, 640)), (torch.randn(batch, 640),))


def ds_cnn(batch=16):
    """The shapes of MLPerf Tiny's keyword spotter."""
    layers = conv(1, 64, (10, 4), 2, (5, 1))
    for _ in range(4):
        layers += separable(64, 64)
    return classifier(layers + head(64, 12), batch, 1, 49, 10)


def resnet_8(batch=16):
    """The shapes of MLPerf Tiny's image classifier."""
    blocks = [Residual(16, 16, 1), Residual(16, 32, 2), Residual(32, 64, 2)]
    return classifier(conv(3, 16) + blocks + head(64, 10), batch, 3, 32, 32)


def mobilenet(batch=8):
    """The shapes of MLPerf Tiny's person detector: MobileNetV1 at a quarter of its width."""
    widths = [8, 16, 32, 32, 64, 64, *[128] * 6, 256, 256]
    strides = [1, 2, 1, 2, 1, 2, 1, 1, 1, 1, 1, 2, 1]
    layers = conv(3, 8, 3, 2)
    for (inputs, outputs), stride in zip(pairwise(widths), strides, strict=True):
        layers += separable(inputs, outputs, stride)
    return classifier(layers + head(256, 2), batch, 3, 96, 96)


def gru(batch=16):
    layers = [LastState(nn.GRU(12, 64, batch_first=True)), nn.Linear(64, 6)]
    return classifier(layers, batch, 40, 12)


def transformer(batch=8):
    blocks = [TransformerBlock(128, 4) for _ in range(4)]
    model = Classifier(nn.Embedding(256, 128), *blocks, nn.LayerNorm(128), nn.Linear(128, 256))
    return Workload(model, (torch.randint(256, (batch, 64)), torch.randint(256, (batch, 64))))


def odd_channels(batch=11):
    layers = conv(3, 13) + conv(13, 27, 3, 2) + conv(27, 37, 3, 2)
    return classifier(layers + head(37, 7), batch, 3, 29, 31)


def one_image(batch=1):
    layers = []
    for inputs, outputs in pairwise([3, 12, 24, 48]):
        layers += [nn.Conv2d(inputs, outputs, 3, padding=1), nn.GroupNorm(4, outputs)]
        layers += [nn.ReLU(), nn.AvgPool2d(2)]
    return classifier([*layers, nn.Flatten(), nn.Linear(48 * 6 * 6, 5)], batch, 3, 48, 48)


def depthwise_5x5(batch=8):
    layers = conv(3, 24, 3, 2, activation=nn.Hardswish)
    for inputs, outputs, stride in (24, 40, 1), (40, 72, 2), (72, 72, 1):
        layers += separable(inputs, outputs, stride, 5, nn.Hardswish)
    return classifier(layers + head(72, 10), batch, 3, 40, 40)


def dilated(batch=12):
    layers = []
    for level, (inputs, outputs) in enumerate(pairwise([9, *[40] * 5])):
        layers += [nn.Conv1d(inputs, outputs, 3, padding=2**level, dilation=2**level)]
        layers += [nn.LeakyReLU(0.1)]
    return classifier(layers + head(40, 6, nn.AdaptiveAvgPool1d), batch, 9, 128)


def smooth(batch=48):
    layers, activations = [], [nn.GELU, nn.SiLU, nn.Tanh, nn.Softplus]
    for widths, activation in zip(pairwise([50, 200, 150, 100, 100]), activations, strict=True):
        layers += [nn.Linear(*widths), nn.LayerNorm(widths[1]), activation()]
    return classifier([*layers, nn.Linear(100, 9)], batch, 50)


def lstm(batch=12):
    layers = [LastState(nn.LSTM(20, 48, num_layers=2, batch_first=True)), nn.Linear(48, 5)]
    return classifier(layers, batch, 30, 20)


def unet(batch=4):
    levels = UNetLevel(12, UNetLevel(24, *conv(48, 48)))
    model = Reconstructor(*conv(3, 12), levels, nn.Conv2d(12, 3, 1))
    return Workload(model, (torch.randn(batch, 3, 48, 48),))


def _by_name(*makers):
    return {make.__name__: make for make in makers}


MODELS = _by_name(mlp, convnet, motion, autoencoder, ds_cnn, resnet_8, mobilenet, gru, transformer)

#: Models that no kernel or heuristic was tuned to.
UNTUNED = _by_name(odd_channels, one_image, depthwise_5x5, dilated, smooth, lstm, unet)


def workload(name: str, *rows: int) -> Workload:
    """With the same weights and batch in every process. Without `rows`, the batch is the usual."""
    torch.manual_seed(0)
    return (MODELS | UNTUNED)[name](*rows)
