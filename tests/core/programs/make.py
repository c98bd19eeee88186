"""Compiles the stored programs, and notes what float64 torch gives for a batch of each.

Between them they use every kernel, function and type of input. A released format must keep
opening, so run this again only for a format that has not been released.
"""

from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

import firmstep

HERE = Path(__file__).parent


class Tagger(nn.Module):
    """Has all that a step changes: weights, running statistics and the count of dropout."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(3, 6, 3, padding=1), nn.BatchNorm1d(6)
        self.words, self.head = nn.Embedding(11, 24), nn.Linear(24, 5)
        self.last_norm, self.dropout = nn.BatchNorm1d(24), nn.Dropout(0.25)

    def forward(self, x, words, labels):
        seen = F.max_pool1d(self.norm(self.conv(x)).relu(), 2).flatten(1)
        logits = self.head(self.dropout(self.last_norm(seen + self.words(words).mean(1))))
        return F.cross_entropy(logits, labels), logits


class Functions(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(7, 19), nn.Linear(19, 3)
        self.frozen = nn.Parameter(
            (torch.randn(19, 19) / 4).bfloat16().float(), requires_grad=False
        )

    def forward(self, x, places, pixels, mask):
        h = self.first(x + pixels / 255) @ self.frozen
        size = h.abs() + 1
        h = h.sin() + h.cos() * h.erf() + h.tanh() * h.sigmoid() + (-size).exp() + (-size).expm1()
        h = h + size.log() / size.sqrt() + size.log1p() + torch.maximum(h, size / 2)
        h = torch.where(mask, h, (x[:, :1] * 3).floor() + x[:, 1:2].round() + (x[:, 2:3] <= 0))
        y = self.last(h.softmax(1) + h.relu() / 8) + h.gather(1, places.long()) / 8
        return y.square().mean(), y


class Wide(nn.Module):
    """Enough work for threads, and loops that are longer than the kernels' tiles and lists."""

    def __init__(self):
        super().__init__()
        self.convs = nn.Sequential(
            *(nn.Conv2d(2, 35, 3, padding=1), nn.BatchNorm2d(35), nn.Tanh()),
            *(nn.Conv2d(35, 35, 3, padding=1, groups=35), nn.Conv2d(35, 2, 3, padding=1)),
        )
        self.head = nn.Sequential(nn.Linear(2, 70), nn.Tanh(), nn.Linear(70, 4))

    def forward(self, x, labels):
        h = self.convs(x)
        logits = self.head(F.max_pool2d(h, 18).flatten(1))
        return F.cross_entropy(logits, labels) + h.square().mean(), logits


class Sliced(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv1d(4, 24, 5), nn.Conv1d(24, 8, 3)

    def forward(self, x, labels):
        logits = self.second(self.first(x).tanh()).mean(2)
        return F.cross_entropy(logits, labels), logits


def examples():
    torch.manual_seed(0)
    words, labels = torch.randint(11, (8, 4)), torch.randint(5, (8,))
    yield "tagger", Tagger(), (torch.randn(8, 3, 8), words, labels)
    places = torch.randint(19, (5, 3), dtype=torch.int32)
    pixels = torch.randint(256, (5, 7), dtype=torch.uint8)
    yield "functions", Functions(), (torch.randn(5, 7), places, pixels, torch.rand(5, 19) < 0.8)
    yield "wide", Wide(), (torch.randn(5, 2, 18, 18), torch.randint(4, (5,)))
    yield "sliced", Sliced(), (torch.randn(13, 4, 40), torch.randint(8, (13,)))


def in_little_memory(model, batch):
    """So little that its slices take turns at the sums, but enough for several threads."""
    try:
        return firmstep.compile(model, batch, budget=1)
    except firmstep.MemoryAllocationFailed as failure:
        return firmstep.compile(model, batch, budget=failure.required * 3 // 2)


def expectations(model, batch):
    """Dropout's masks are the engine's own, so a model that has it is only evaluated."""
    inputs = [x.double() if x.is_floating_point() else x for x in batch]
    loss, output = model.double().eval()(*inputs)
    found = {"evaluation": loss, "output": output}
    if not hasattr(model, "dropout"):
        model.train()(*inputs)[0].backward()
        found |= {f"gradient {n}": p.grad for n, p in model.named_parameters() if p.requires_grad}
    found |= {f"input {number}": x for number, x in enumerate(batch)}
    arrays = {name: x.detach() for name, x in found.items()}
    return {name: (x.float() if x.is_floating_point() else x).numpy() for name, x in arrays.items()}


if __name__ == "__main__":
    for name, model, batch in examples():
        make = in_little_memory if name == "sliced" else firmstep.compile
        make(model, batch).save(HERE / f"{name}.fprog")
        np.savez(HERE / f"{name}.npz", **expectations(model, batch))
