"""Checks a compiled model against the same model in float64 torch."""

import copy
import pickle
import random
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from firmstep._compiler.from_torch import TorchModel
from firmstep._compiler.gradients import gradients
from firmstep._compiler.graph import nodes_of
from firmstep._compiler.simplify import evaluate, simplify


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


def _eager(model, batch, reference, keywords, training):
    model = copy.deepcopy(model).double()
    if not training:
        model.eval()
    batch = [x.double() if x.is_floating_point() else x.clone() for x in batch]
    if reference:
        output = model(*batch[:-1])
        return model, reference(output, batch[-1]), output
    outputs = model(**dict(zip(keywords, batch, strict=True))) if keywords else model(*batch)
    return model, outputs[0], outputs[1]


def assert_close(actual, expected, what, tolerance, floor=0.0):
    expected = expected.detach().double().numpy()
    assert np.shape(actual) == expected.shape, what
    scale = max(np.abs(expected[np.isfinite(expected)]).max(initial=0), floor)
    np.testing.assert_allclose(actual, expected, 0, tolerance * scale, False, what)


def assert_trains_like_torch(
    model,
    batch,
    *,
    example=None,
    reference=None,
    trained=None,
    any_rows=True,
    tolerance=2e-5,
    **options,
):
    front = TorchModel(model, **options)
    arrays = [x.numpy() for x in batch]
    with assert_unchanged_by(model):
        trace = front.trace([x.numpy() for x in example or batch])
    if any_rows:
        kinds = [
            [(type(n.op), n.rank) for n in nodes_of([t.loss, t.evaluation_loss, t.prediction])]
            for t in (trace, front.trace([x[:2] for x in arrays]))
        ]
        assert kinds[0] == kinds[1]
    leaves = {n.op: x.astype(float) for n, x in zip(trace.inputs, arrays, strict=True)}
    loss = simplify({"": trace.loss})[""]
    found = gradients(loss)
    got = evaluate({"": loss, **found, **trace.updates}, leaves)
    keywords = options.get("keywords")
    eager, loss, _ = _eager(model, batch, reference, keywords, True)
    loss.backward()
    assert_close(got[""], loss, "loss", tolerance, 1)
    expected = {n: p.grad for n, p in eager.named_parameters() if p.grad is not None}
    expected = {n: expected[n] for n in trained or expected}
    floor = 0.05 * max(g.abs().max().item() for g in expected.values())
    assert found.keys() <= expected.keys()
    for name, g in expected.items():
        assert_close(got.get(name, np.zeros(g.shape)), g, name, tolerance, floor)
    for name, buffer in eager.named_buffers():
        own = model.get_buffer(name).numpy()
        own = own + trace.counts[name] if name in trace.counts else got.get(name, own)
        assert_close(own, buffer, name, tolerance)
    got = evaluate({"loss": trace.evaluation_loss, "output": trace.prediction}, leaves)
    _, loss, output = _eager(model, batch, reference, keywords, False)
    assert_close(got["loss"], loss, "evaluation loss", tolerance, 1)
    assert_close(got["output"], output, "prediction", tolerance, 0.05)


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
