"""Frozen weights are stored small, stay in the program, and stay out of checkpoints."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from transformers.pytorch_utils import Conv1D

import firmstep
from engine.compare import assert_close, assert_trains_like_torch

WORDS, WIDTH = 300, 240  # a table of this size counts as large


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Adapted(nn.Module):
    """Trained gains around a frozen layer, so that gradients pass through it."""

    def __init__(self, layer, function):
        super().__init__()
        self.layer, self.function = layer.requires_grad_(False), function
        self.before, self.after = (nn.Parameter(torch.tensor([gain])) for gain in (0.9, 1.1))

    def forward(self, x):
        y = self.function(self.layer, x, self.before) * self.after
        return y.sin().mean(), y


def applied(layer, x, gain):
    return layer(x * gain)


def looked_up(layer, ids, gain):
    return layer(ids) * gain


def tied(layer, ids, gain):
    return F.linear((layer(ids) * gain).tanh(), layer.weight) / WIDTH


def floats(*shape):
    return lambda: torch.randn(4, *shape)


def words(*shape):
    return lambda: torch.randint(WORDS, (4, *shape))


# The layer, its use, its batch, and the axis of its weight that has the output channels.
LAYERS = {
    "linear": (lambda: nn.Linear(WIDTH, WORDS), applied, floats(WIDTH), 0),
    "linear on tokens": (lambda: nn.Linear(WIDTH, WORDS), applied, floats(3, WIDTH), 0),
    "convolution": (lambda: nn.Conv2d(80, 96, 3, padding=1), applied, floats(80, 3, 4), 0),
    "grouped": (lambda: nn.Conv1d(160, 170, 5, 2, groups=2), applied, floats(160, 8), 0),
    "embedding": (lambda: nn.Embedding(WORDS, WIDTH), looked_up, words(5), 0),
    "one word a row": (lambda: nn.Embedding(WORDS, WIDTH), looked_up, words(), 0),
    "tied head": (lambda: nn.Embedding(WORDS, WIDTH), tied, words(5), 0),
    "GPT-2's Conv1D": (lambda: Conv1D(WORDS, WIDTH), applied, floats(3, WIDTH), 1),
}


def bytes_a_weight(program, model):
    return program.image.header.constants.size / model.layer.weight.numel()


@pytest.mark.parametrize(("make", "function", "batch", "axis"), LAYERS.values(), ids=LAYERS)
def test_int8_trains_like_torch_with_rounded_weights(make, function, batch, axis):
    model, x = Adapted(make(), function), batch()
    channels = model.layer.weight.movedim(axis, 0)
    channels *= torch.rand(len(channels), *[1] * (channels.ndim - 1)) * 2
    channels[1] = 0
    if hasattr(model.layer, "bias"):
        model.layer.bias.normal_()
    program = firmstep.compile(model, x, frozen_dtype="int8")
    assert 1 < bytes_a_weight(program, model) < 1.1

    rounded = copy.deepcopy(model)
    for channel in rounded.layer.weight.movedim(axis, 0):
        if scale := channel.abs().max() / 127:
            channel.copy_((channel / scale).round() * scale)
    loss, output = rounded.double()(x.double() if x.is_floating_point() else x)
    loss.backward()
    module = program.session().module
    assert_close(module.predict(x), output, "the output", 1e-5)
    actual, gradients = module.forward_backward(x)
    assert_close(actual, loss, "the loss", 1e-5, 0.1)
    for name, gradient in gradients.items():
        assert_close(gradient, rounded.get_parameter(name).grad, name, 1e-5, 0.1)


def test_int8_leaves_a_table_of_whole_numbers_exact():
    table = nn.Embedding.from_pretrained(torch.randint(1000, (WORDS, WIDTH)).float())
    ids = words(5)()
    program = firmstep.compile(Adapted(table, lambda f, x, _: f(x)), ids, frozen_dtype="int8")
    assert np.array_equal(program.session().predict(ids), table(ids) * 1.1)


@pytest.mark.parametrize("name", ["linear", "convolution", "tied head", "GPT-2's Conv1D"])
def test_bfloat16_holds_a_weight_only_if_it_holds_all_of_it(name):
    make, function, batch, _ = LAYERS[name]
    model, x = Adapted(make(), function), batch()
    weight = model.layer.weight
    weight.copy_(weight.bfloat16())
    assert 2 <= bytes_a_weight(firmstep.compile(model, x), model) < 2.1
    assert_trains_like_torch(model, [x], any_rows=False)
    weight.view(-1).view(torch.int32)[-1] += 1
    assert 4 <= bytes_a_weight(firmstep.compile(model, x), model) < 4.1


def test_a_large_weight_stays_in_its_file_and_out_of_checkpoints(tmp_path):
    model, ids = Adapted(nn.Embedding(20_000, WIDTH), looked_up), words(5)()
    compiled = firmstep.compile(model, ids)
    compiled.save(tmp_path / "large.fprog")
    program = firmstep.load_program(tmp_path / "large.fprog")
    assert program.image.mapped and not program.image.data.flags.owndata
    assert program.plan.nbytes < 50_000 < 4 * 20_000 * WIDTH < program.plan.program_bytes

    session, twin = program.session(lr=0.1), compiled.session(lr=0.1)
    assert [session.train_step(ids) for _ in "ab"] == [twin.train_step(ids) for _ in "ab"]
    session.optimizer.save(tmp_path / "run.fstep")
    assert (tmp_path / "run.fstep").stat().st_size == program.plan.checkpoint_bytes < 1000
