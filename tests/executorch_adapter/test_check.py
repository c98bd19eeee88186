"""The check against eager PyTorch tells a fault from rounding."""

import numpy as np
import pytest
import torch
from torch import nn

from executorch_adapter.models import LABELS, Classifier
from firmstep import InvalidArgument
from firmstep.executorch import Module, _decompositions, export
from firmstep.executorch._check import check


class Brink(nn.Module):
    """As happens by chance in a deep net, one of the ReLUs lies within rounding of its kink.

    Its input is the sum below. Eager gets exactly 0, and adding term by term gets more.
    """

    def __init__(self):
        super().__init__()
        self.terms = nn.Parameter(torch.tensor([1.0] + [0.75 * 2**-23] * 63))
        self.bias = nn.Parameter(-self.terms.detach().sum())

    def forward(self, x):
        return ((self.terms.sum() + self.bias + x).relu().sum(),)


def test_a_relu_that_rounding_tips_is_no_fault(tmp_path):
    model, x = Brink(), torch.tensor([0.0, 1, 2, -1])
    export(model, x, tmp_path / "m.pte", xnnpack=False)
    module = Module(tmp_path / "m.pte")
    model(x)[0].backward()
    assert (module.forward_backward(x)[1]["bias"], model.bias.grad) == (3, 2)


class Eager:
    """Stands for the program of a deep net, which would take minutes to export."""

    def __init__(self, model, factors):
        self.model, self.factors, self.buffers = model, factors, {}
        self.parameters = {name: p.detach().float().numpy() for name, p in model.named_parameters()}

    def forward_backward(self, x, labels):
        weights = {n: torch.tensor(v).double().requires_grad_() for n, v in self.parameters.items()}
        loss = torch.func.functional_call(self.model, weights, (x.double(), labels))[0]
        loss.backward()
        return loss.item(), {n: w.grad * self.factors.get(n, 1) for n, w in weights.items()}

    def evaluate(self, *batch):
        return self.forward_backward(*batch)[0]


def deep_net():
    norm = lambda: nn.BatchNorm2d(16, track_running_stats=False)  # noqa: E731
    blocks = [(nn.Conv2d(16, 16, 1, bias=False), norm(), nn.ReLU()) for _ in range(27)]
    return Classifier(*(layer for block in blocks for layer in block), nn.AdaptiveAvgPool2d(1))


@pytest.mark.parametrize("factor", [1, 1.2, np.nan])
def test_in_a_deep_net_only_the_wrong_gradient_is_named(factor):
    model, batch = deep_net(), (torch.randn(3, 16, 24, 24), LABELS)
    twin = Eager(deep_net(), {"net.3.weight": factor})
    expected = "ExecuTorch differs from eager PyTorch in the gradients of 'net.3.weight'"
    assert check(twin, model, batch) == ("" if factor == 1 else expected)


def test_an_example_of_zeros_hides_no_fault(tmp_path, monkeypatch):
    right = _decompositions._threshold_backward
    monkeypatch.setattr(_decompositions, "_threshold_backward", lambda *args: 1.03 * right(*args))
    model = Classifier(nn.Linear(4, 8, bias=False), nn.ReLU())
    with pytest.raises(InvalidArgument, match=r"gradients of 'net.0.weight'$"):
        export(model, (torch.zeros(3, 4), LABELS), tmp_path / "m.pte", xnnpack=False)
