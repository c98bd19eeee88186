"""Exported programs give eager PyTorch's gradients, or are refused with the cause."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from executorch_adapter.models import LABELS, Classifier, assert_matches_eager
from firmstep import InvalidArgument
from firmstep.executorch import Module, _decompositions, _lower, export
from support.layers import Apply, StraightThrough

# XNNPACK's fallback warns, and must not hide a fault on the default path.
pytestmark = pytest.mark.filterwarnings("error:XNNPACK")

IMAGES, SEQUENCES = (3, 2, 9, 11), (3, 5, 8)
LAYERS = {
    "max pooling": lambda: (
        IMAGES,
        [nn.Conv2d(2, 4, 3), nn.MaxPool2d(3, 2, 1), nn.MaxPool2d(2, ceil_mode=True)],
        [nn.AdaptiveMaxPool2d(1)],
    ),
    "tiled max pooling, with ties": lambda: (
        IMAGES,
        [nn.Conv2d(2, 4, 1), Apply(lambda x: x.detach().round() + (x - x.detach()))],
        [nn.MaxPool2d((2, 3)), nn.MaxPool2d(2, padding=1), nn.MaxPool2d((2, 1), dilation=2)],
        [nn.Flatten(2), nn.MaxPool1d(2)],
    ),
    "average pooling": lambda: (
        IMAGES,
        [nn.Conv2d(2, 4, 1), nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False)],
        [nn.AvgPool2d((2, 3), 1, divisor_override=5), nn.AdaptiveAvgPool2d((3, 2))],
    ),
    "convolutions": lambda: (
        IMAGES,
        [nn.Conv2d(2, 4, (3, 2), (2, 1), (1, 2), (1, 2)).to(memory_format=torch.channels_last)],
        [nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2), nn.Flatten(2), nn.Conv1d(6, 3, 4, 3)],
    ),
    "resizing": lambda: (
        IMAGES,
        [nn.Conv2d(2, 2, 1), nn.Upsample(scale_factor=2), nn.ZeroPad2d((1, -1, 2, 0))],
        [nn.Upsample(scale_factor=0.7, mode="bilinear"), nn.ReplicationPad2d((1, 0, 0, 2))],
        [nn.Upsample((5, 13), mode="bicubic", align_corners=True)],
        [nn.Upsample(scale_factor=(1.3, 0.7), mode="bicubic")],
    ),
    "activations": lambda: (
        SEQUENCES,
        [nn.Linear(8, 8), nn.ReLU(inplace=True), nn.RMSNorm(8), nn.SiLU(), nn.GELU(), nn.PReLU()],
    ),
    "attention": lambda: (SEQUENCES, [nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True)]),
    "recurrence": lambda: ((3, 2, 4), [nn.LSTM(4, 3, batch_first=True), Apply(lambda x: x[0])]),
    "embeddings": lambda: (
        SEQUENCES,
        [Apply(lambda x: (x > 0).long()), nn.Embedding(3, 4, 0)],
        [nn.Linear(4, 1)],
    ),
    "volumes": lambda: ((3, 2, 3, 4, 5), [nn.Conv3d(2, 2, 1), nn.Conv3d(2, 2, (2, 3, 2))]),
}


@pytest.mark.parametrize(
    ("name", "xnnpack"),
    [*((name, True) for name in LAYERS), ("max pooling", False), ("convolutions", False)],
)
def test_common_layers_give_eager_gradients(tmp_path, name, xnnpack):
    shape, *rows = LAYERS[name]()
    model = Classifier(*(layer for row in rows for layer in row))
    export(model, (torch.randn(shape), LABELS), tmp_path / "m.pte", xnnpack=xnnpack)
    assert (b"XnnpackBackend" in (tmp_path / "m.pte").read_bytes()) == xnnpack
    module = Module(tmp_path / "m.pte")
    for _ in range(3):
        assert_matches_eager(module, model, torch.randn(shape), LABELS)
        for value in module.parameters.values():
            value += 0.05 * torch.randn(value.shape).numpy()
    module.save(tmp_path / "m.pte")
    np.testing.assert_equal(dict(Module(tmp_path / "m.pte").parameters), dict(module.parameters))


def test_no_delegated_operator_hides_a_nan_from_the_loss(tmp_path):
    layers = nn.Conv2d(2, 4, 1), nn.ReLU(), nn.MaxPool2d(2), nn.BatchNorm2d(4), nn.ReLU()
    x = torch.randn(IMAGES)
    export(Classifier(*layers, nn.AvgPool2d(2)), (x, LABELS), tmp_path / "m.pte")
    module = Module(tmp_path / "m.pte")
    for row, column in np.ndindex(2, 2):  # each place in a window
        bad = x.clone()
        bad[1, 0, row, column] = torch.nan
        assert np.isnan(module.forward_backward(bad, LABELS)[0])
    assert all(np.isfinite(buffer).all() for buffer in module.buffers.values())


class Targets(nn.Module):
    """Pools targets that are doubles or have holes, and multiplies beyond XNNPACK's rank."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(2, 2))

    def forward(self, x, depth):
        pool = partial(nn.functional.avg_pool2d, kernel_size=2)
        target = pool(depth) + pool(depth.double()).float()
        return ((x * self.scale * target.where(target.isfinite(), 0)).sum(),)


def test_holes_in_pooled_data_stay_where_they_are(tmp_path):
    model, x, depth = Targets(), torch.randn(2, 1, 1, 1, 1, 2, 2), torch.randn(1, 4, 4)
    export(model, (x, depth), tmp_path / "m.pte")
    depth[0, 1, 1] = torch.nan
    assert_matches_eager(Module(tmp_path / "m.pte"), model, x, depth)


class Unusual(nn.Module):
    """Tied, frozen and unused weights, two that share a gradient, and a branch without one."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.unused = (nn.Parameter(torch.randn(4, 4)) for _ in range(3))
        self.first, self.tied = nn.Linear(4, 4), nn.Linear(4, 4)
        self.tied.weight = self.first.weight
        self.frozen = nn.Linear(4, 4).requires_grad_(False)

    def forward(self, x):
        with torch.no_grad():
            target = self.first(x)
        y = self.tied(self.frozen(self.first(x @ (self.a + self.b))))
        return ((y - target).square().mean(),)


def test_tied_frozen_unused_and_summed_parameters(tmp_path):
    model = Unusual()
    export(model, torch.randn(2, 4), tmp_path / "m.pte")
    module = Module(tmp_path / "m.pte")
    assert list(module.parameters) == ["a", "b", "first.weight", "first.bias", "tied.bias"]
    for value in module.parameters.values():
        value *= 1.5
    assert_matches_eager(module, model, torch.randn(2, 4))
    module.save(tmp_path / "m.pte")
    np.testing.assert_equal(dict(Module(tmp_path / "m.pte").parameters), dict(module.parameters))


class Writer(nn.Module):
    """Writes to its input and to part of a result, and rebinds a buffer."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)
        self.register_buffer("average", torch.ones(4))

    def forward(self, x):
        y = self.linear(x.mul_(2))
        y[:, 1:] *= 3
        self.average = 0.9 * self.average + 0.1 * y.detach().mean(0)
        return ((y - self.average).square().mean(),)


def test_writes_in_place(tmp_path):
    model, x = Writer(), torch.ones(2, 4)
    export(model, x, tmp_path / "m.pte", xnnpack=False)
    module = Module(tmp_path / "m.pte")
    assert (x == 1).all() and (model.average == 1).all()
    for _ in range(2):
        assert module.forward_backward(x)[0] == pytest.approx(model(x.clone())[0].item(), 1e-5)
    np.testing.assert_allclose(module.buffers["average"], model.average, rtol=1e-5)


def test_dropout_varies_by_step_repeats_by_run_and_is_off_in_evaluation(tmp_path):
    model = Classifier(nn.Linear(2, 4000), nn.Dropout(0.25))
    batch = torch.randn(3, 2), LABELS
    export(model, batch, tmp_path / "m.pte")

    def two_steps():
        module = Module(tmp_path / "m.pte")
        return [(module.forward_backward(*batch), module.outputs[1].copy())[1] for _ in range(2)]

    first, second = two_steps()
    np.testing.assert_array_equal([first, second], two_steps())
    assert np.mean(first == 0) == pytest.approx(0.25, abs=0.015)
    assert np.mean((first == 0) & (second == 0)) == pytest.approx(0.25**2, abs=0.01)
    assert model.training
    loss, logits = (output.detach().numpy() for output in model.eval()(*batch))
    np.testing.assert_allclose(first[first != 0], logits[first != 0] / 0.75, atol=1e-5)
    assert Module(tmp_path / "m.pte").evaluate(*batch) == pytest.approx(loss, rel=1e-5)


def test_executorchs_own_max_pool_gradient_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(_decompositions, "_max_pool_backward", lambda *_: NotImplemented)
    model = Classifier(nn.Conv2d(2, 4, 3), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(48, 3))
    path = tmp_path / "m.pte"
    path.write_bytes(b"earlier")
    with pytest.raises(InvalidArgument, match=r"gradients of 'net.0.weight', 'net.0.bias'$"):
        export(model, (torch.randn(IMAGES), LABELS), path, xnnpack=False)
    assert path.read_bytes() == b"earlier"


def test_a_kernel_that_rejects_its_arguments_is_traced_to_its_layer(tmp_path, monkeypatch):
    monkeypatch.setattr(_decompositions, "_constant_pad", lambda *_: NotImplemented)
    model = Classifier(nn.Linear(4, 3), nn.ZeroPad1d(1))
    with pytest.raises(InvalidArgument, match=r"layer 'net.1' \(ZeroPad1d\): .*constant_pad_nd"):
        export(model, (torch.randn(3, 4), LABELS), tmp_path / "m.pte", xnnpack=False)


def test_a_model_that_xnnpack_cannot_compile_is_exported_without_it(tmp_path, monkeypatch):
    monkeypatch.setattr(_lower.XnnpackPartitioner, "partition", lambda *_: 1 / 0)
    model, batch = Classifier(nn.Linear(4, 3)), (torch.randn(3, 4), LABELS)
    with pytest.warns(UserWarning, match="XNNPACK"):
        export(model, batch, tmp_path / "m.pte")
    assert_matches_eager(Module(tmp_path / "m.pte"), model, *batch)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (torch.lgamma, r"layer 'net.1' \(Apply\): .* no kernel for aten::digamma.out, aten::lgam"),
        (lambda x: x if x.sum() > 0 else -x, r"layer 'net.1' \(Apply\): .*data-dependent"),
        (lambda x: x[:, x[0] > -9], r"layer 'net.1' \(Apply\): the shape .* depends on the data"),
        (lambda x: nn.functional.rrelu(x, training=True), r"layer 'net.1' \(Apply\): .*rrelu"),
        (lambda x: x / 0, "'net.0.weight' no finite loss"),
        (lambda x: x @ x[0, :2], r"layer 'net.1' \(Apply\): size mismatch"),
        (lambda x: x * torch.bernoulli(x.detach() * 0 + 1), r"'net.1' .* system would seed"),
        (lambda x: x // 2, "derivative for aten::floor_divide"),
        (torch.detach, "depends on no parameter"),
    ],
)
def test_refusals_name_the_cause(tmp_path, function, message):
    model = Classifier(nn.Linear(4, 3), Apply(function))
    with pytest.raises(InvalidArgument, match=message):
        export(model, (torch.randn(3, 4), LABELS), tmp_path / "m.pte", xnnpack=False)
    assert not list(tmp_path.iterdir())


class Recurrent(nn.GRU):
    def forward(self, x):
        rows = nn.utils.rnn.pack_padded_sequence(x[..., None], (x < 9).sum(1), batch_first=True)
        return super().forward(rows)[1][0]


def with_hook(layer):
    layer.weight.register_hook(lambda gradient: gradient * 0.999)
    return layer


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda: Apply(lambda x: StraightThrough.apply(x / 99)), r"'net.1' .* StraightThrough"),
        (lambda: with_hook(nn.Linear(3, 3)), "'net.1.weight': it has a gradient hook"),
        (lambda: nn.BatchNorm1d(3, momentum=None), r"'net.1' \(BatchNorm1d\): momentum=None"),
        (lambda: Recurrent(1, 3), r"'net.1' \(Recurrent\): pack_padded_sequence"),
        (lambda: Apply(lambda x: x * (np.random.rand() < 1)), "NumPy's generator"),
    ],
)
def test_what_a_graph_cannot_hold_is_refused_though_the_example_hides_it(tmp_path, layer, message):
    model = Classifier(nn.Linear(4, 3), layer())
    with pytest.raises(InvalidArgument, match=message):
        export(model, (torch.randn(3, 4), LABELS), tmp_path / "m.pte", xnnpack=False)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(self[1], checkpoint(self[0], x, use_reentrant=False), use_reentrant=True)


def test_activation_checkpoints(tmp_path):
    blocks = (nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2))
    model = Classifier(nn.Linear(4, 4), Checkpointed(*blocks))
    export(model, (torch.randn(3, 4), LABELS), tmp_path / "m.pte", xnnpack=False)
    module = Module(tmp_path / "m.pte")
    for value in module.parameters.values():
        value *= 1.5
    assert_matches_eager(module, model, torch.randn(3, 4), LABELS)


def test_instance_norm_keeps_its_running_statistics(tmp_path):
    model = Classifier(nn.InstanceNorm1d(2, affine=True, track_running_stats=True))
    x = torch.randn(3, 2, 5) + 1
    export(model, (x, LABELS), tmp_path / "m.pte", xnnpack=False)
    assert not model.net[0].running_mean.any()
    module = Module(tmp_path / "m.pte")
    module.forward_backward(x, LABELS), model(x, LABELS)
    for name in "net.0.running_mean", "net.0.running_var":
        np.testing.assert_allclose(module.buffers[name], model.get_buffer(name), rtol=1e-5)


def test_a_layer_whose_operator_executorch_does_not_know_is_named(tmp_path):
    model = Classifier(nn.EmbeddingBag(3, 4))
    with pytest.raises(InvalidArgument, match=r"\(EmbeddingBag\): ExecuTorch has no kernel for"):
        export(model, (LABELS.expand(3, 3), LABELS), tmp_path / "m.pte", xnnpack=False)


def test_the_first_output_must_be_a_loss_and_weights_float32(tmp_path):
    with pytest.raises(InvalidArgument, match=r"must be its loss.*\(3, 2\)"):
        export(nn.Linear(4, 2), torch.randn(3, 4), tmp_path / "m.pte")
    with pytest.raises(InvalidArgument, match=r"'weight' is torch\.float64"):
        export(nn.Linear(4, 1).double(), torch.randn(4).double(), tmp_path / "m.pte")
