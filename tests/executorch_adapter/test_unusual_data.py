"""A program follows eager PyTorch on data quite unlike its example."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from firmstep.executorch import Module, export
from support.layers import Apply

pytestmark = pytest.mark.filterwarnings("error:XNNPACK")


class SideBySide(nn.Module):
    """Many layers for the price of one export. A shift of each one's input has its gradient."""

    def __init__(self, layers, x):
        super().__init__()
        self.layers = nn.ModuleDict(layers)
        self.shifts = nn.ParameterDict({name: torch.zeros_like(x) for name in layers})
        self.factors = [torch.randn(layer(x).shape) for layer in layers.values()]

    def forward(self, x):
        outputs = [layer(x + self.shifts[name]) for name, layer in self.layers.items()]
        return sum((y * r).sum() for y, r in zip(outputs, self.factors, strict=True)), *outputs


def exported(layers, shape, folder, **options):
    model = SideBySide(layers, torch.randn(shape))
    export(model, torch.randn(shape), folder / "m.pte", **options)
    return model, Module(folder / "m.pte")


def output_and_gradient(model, module, name, x):
    """Each as the program's and as eager's in double precision."""
    index = 1 + list(model.layers).index(name)
    reference = copy.deepcopy(model).double()
    outputs = reference(x.double())
    outputs[0].backward()
    gradient = module.forward_backward(x)[1][f"shifts.{name}"]
    yield module.outputs[index], outputs[index].detach().numpy()
    yield gradient, reference.shifts[name].grad.numpy()


LARGE = 8, 2, 128, 64
STATISTICS = {
    "layer_norm": nn.LayerNorm(64, elementwise_affine=False),
    "group_norm": nn.GroupNorm(1, 2),
    "batch_norm": nn.BatchNorm2d(2, affine=False),
    "var": Apply(torch.var),
    "std": Apply(lambda x: x.std((0, 2, 3))),
    "by_hand": Apply(lambda x: x - x.mean((0, 2, 3), keepdim=True)),
    "by_sum": Apply(lambda x: x - x.sum() / x.numel()),
    "by_cumsum": Apply(lambda x: x - x.flatten().cumsum(0)[-1] / x.numel()),
}


@pytest.fixture(scope="module")
def statistics(tmp_path_factory):
    torch.manual_seed(0)
    return exported(STATISTICS, LARGE, tmp_path_factory.mktemp("statistics"), xnnpack=False)


@pytest.mark.parametrize(("spread", "offset"), [(1, 1013), (0.02, 37.3)])
@pytest.mark.parametrize("name", STATISTICS)
def test_statistics_of_data_far_from_zero(statistics, name, spread, offset):
    x = spread * torch.randn(LARGE) + offset
    for actual, expected in output_and_gradient(*statistics, name, x):
        # float32 holds the mean itself to 1e-4 of the spread.
        assert np.linalg.norm(actual - expected) <= 2e-4 * np.linalg.norm(expected)


SMALL = 2, 2, 9, 8
WINDOWS = {
    "average": nn.AvgPool2d(2),
    "overlapping_average": nn.AvgPool2d(3, 2, 1),
    "overlapping_maximum": nn.MaxPool2d(3, 2, 1),
    "bicubic": nn.Upsample(scale_factor=2, mode="bicubic"),
}


@pytest.fixture(scope="module")
def windows(tmp_path_factory):
    torch.manual_seed(0)
    return exported(WINDOWS, SMALL, tmp_path_factory.mktemp("windows"))


@pytest.mark.parametrize("name", WINDOWS)
def test_a_nan_reaches_the_windows_that_hold_it_and_no_others(windows, name):
    x = torch.randn(SMALL)
    x[0, 0, 0, 0] = x[0, 1, 3, 4] = x[1, 0, 8, 7] = torch.nan
    for actual, expected in output_and_gradient(*windows, name, x):
        np.testing.assert_allclose(actual, expected, atol=1e-5)
