"""Checks a compiled model against the same model in float64 torch."""

import copy
import pickle
import random
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

import firmstep
from firmstep._engine.inputs import Inputs
from firmstep.lowlevel import lib


class Probe(nn.Module):
    """Makes a loss of any function, whose gradient at each input element shows in the weights'.

    `function` takes the layers, if there are any, and then the batch.
    """

    def __init__(self, function, shape, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)
        self.gain, self.shift = nn.Parameter(torch.ones(shape)), nn.Parameter(torch.zeros(shape))

    def forward(self, x, *others):
        results = self.function(*self.layers, x * self.gain + self.shift, *others)
        results = results if isinstance(results, tuple | list) else [results]
        return sum(map(_scrambled_sum, results)) + (x * self.gain).mean(), results[0]


def _scrambled_sum(y):
    shape = y.shape[1:]
    return (y * torch.arange(shape.numel()).mul(1.7).add(0.3).cos().view(shape)).sum()


def randomised(model):
    """Gains of 1, biases of 0 and fresh running statistics would hide mistakes."""
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point() and name not in ("gain", "shift"):
                tensor += (
                    torch.rand_like(tensor) * 0.3
                    if "_var" in name
                    else torch.randn_like(tensor) * 0.1
                )
    return model


def _eager(model, batch, keywords, reference, trained=None):
    """The model's float64 copy after a pass, its loss, and its first other output."""
    model = copy.deepcopy(model).double()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in trained if trained else parameter.requires_grad)
    batch = [x.double() if x.is_floating_point() else x.clone() for x in batch]
    if reference:
        output = model(*batch[:-1])
        return model, reference(output, batch[-1]), output
    outputs = model(**dict(zip(keywords, batch, strict=True))) if keywords else model(*batch)
    return model, outputs[0], outputs[1]


def assert_close(actual, expected, what, tolerance, floor=0.0):
    """To within `tolerance` of the largest expected value, or of `floor` if that is more."""
    expected = expected.detach().double().numpy()
    assert np.shape(actual) == expected.shape, what
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=floor)
    np.testing.assert_allclose(actual, expected, 0, tolerance * scale, err_msg=what)


def assert_trains_like_torch(
    model,
    batch,
    *,
    example=None,
    keywords=None,
    reference=None,
    trained=None,
    any_rows=True,
    tolerance=2e-5,
    **options,
):
    """Compiles the model, with `options`, and compares it as `assert_matches_torch` does."""
    example = example or batch
    with assert_unchanged_by(model):
        named = dict(zip(keywords, example, strict=True)) if keywords else example
        program = firmstep.compile(model, named, **options)
    assert_matches_torch(program, model, batch, keywords, reference, trained, any_rows, tolerance)


def assert_matches_torch(program, model, batch, keywords, reference, trained, any_rows, tolerance):
    """Compares the loss, the gradients, the buffers and the evaluation, on all rows and on fewer.

    A named loss needs its `reference` in torch, and `train=` or `freeze=` the names that are then
    `trained`. Without `any_rows`, only the whole batch is tried.
    """
    in_evaluation = copy.deepcopy(model).eval()
    for rows in {len(batch[0]), 3, 1} if any_rows else {len(batch[0])}:
        some = [x[:rows] for x in batch]
        arena = np.full(program.plan.nbytes // 4 + 16, np.nan, np.float32)
        module = program.session(arena=arena).module

        _, loss, output = _eager(in_evaluation, some, keywords, reference)
        assert_close(module.evaluate(*some), loss, "the evaluation's loss", tolerance, 1)
        used = [
            some[number] for number in Inputs(program.image, lib.FSTEP_PREDICTION, True).numbers
        ]
        assert_close(module.predict(*used), output, "the prediction", tolerance, 0.05)

        try:
            eager, loss, _ = _eager(model, some, keywords, reference, trained)
        except ValueError:  # batch norm
            assert rows == 1
            continue
        loss.backward()
        expected = {name: p.grad for name, p in eager.named_parameters() if p.grad is not None}
        if not all(x.isfinite().all() for x in (loss, *expected.values())):
            assert rows == 1  # as in a variance over the rows
            continue
        actual, gradients = module.forward_backward(*some)
        assert_close(actual, loss, "the loss", tolerance, 1)
        assert gradients.keys() <= expected.keys()
        floor = 0.05 * max(g.abs().max().item() for g in expected.values())
        for name, g in expected.items():
            assert_close(gradients.get(name, np.zeros(g.shape)), g, name, tolerance, floor)
        for name, buffer in eager.named_buffers():
            assert_close(module.buffers.get(name, model.get_buffer(name)), buffer, name, tolerance)


@contextmanager
def assert_unchanged_by(model):
    """The block must leave the model, and every global random generator, as they were."""

    def snapshot():
        tensors = [*model.named_parameters(), *model.named_buffers()]
        return (
            [(n, id(t), t.requires_grad, t.grad is None, t.tolist()) for n, t in tensors],
            [{key: id(value) for key, value in vars(m).items()} for m in model.modules()],
            pickle.dumps((torch.get_rng_state().numpy(), random.getstate(), np.random.get_state())),
        )

    before = snapshot()
    yield
    assert snapshot() == before
