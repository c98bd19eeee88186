"""What the compiler cannot honour is refused, with the layer, the cause and what to try."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence

import firmstep
from engine.compare import assert_unchanged_by
from firmstep._compiler import limits

BATCH = [np.linspace(-1, 2, 12, dtype=np.float32).reshape(3, 4), np.ones((3, 4), np.float32)]


class Odd(nn.Linear):
    def __init__(self, function, **attributes):
        super().__init__(4, 4)
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value(self))

    def forward(self, x):
        result = self.function(self, super().forward(x))
        return result if isinstance(result, torch.Tensor) and result.shape == x.shape else x


def refusal(model, batch=BATCH, **options):
    with assert_unchanged_by(model), pytest.raises(firmstep.InvalidArgument) as raised:
        firmstep.compile(model, batch, **{"loss": "mse", **options})
    return str(raised.value)


def test_a_model_of_too_many_operations(monkeypatch):
    monkeypatch.setattr(limits, "MOST_NODES", 200)  # the real limit takes a minute to reach
    model = nn.Sequential(nn.Linear(BATCH[0].shape[1], BATCH[1].shape[1]), *[nn.Tanh()] * 300)
    assert "the model has over 200 operations" in refusal(model)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x.clone())
    backward = staticmethod(lambda _, g: -g)


def round_unseen(_, x):
    x.data.round_()
    return x + 1


def clamp_in_no_grad(_, x):
    with torch.no_grad():
        x.clamp_(0, 1)
    return x + 1


def catch_the_refusal(_, x):
    try:
        return x.cummax(1).values
    except Exception:
        return x


def in_autocast(layer, x):
    with torch.autocast("cpu"):
        return F.linear(x, layer.weight).float()


def increase(tensor):
    tensor += 1


READS_A_VALUE = "reads a tensor's value"
FUNCTIONS = {
    "an unknown operator": (
        lambda _, x: x.cummax(1).values,
        "aten.cummax.default is not supported; write",
    ),
    "a refusal that is caught": (catch_the_refusal, "aten.cummax"),
    "a long sort": (lambda _, x: x.repeat(1, 600).topk(1).values, "more than 2,048 elements"),
    "an unknown option": (lambda _, x: x.round(decimals=1), "the option decimals= of round"),
    "a branch": (lambda _, x: x if x.sum() > 0 else -x, READS_A_VALUE),
    "a branch on a weight": (lambda f, x: x if f.bias[0] > 0 else -x, READS_A_VALUE),
    "a branch on noise": (lambda _, x: x if torch.rand(()) > 0.5 else -x, READS_A_VALUE),
    "item": (lambda _, x: x * x[0, 0].item(), READS_A_VALUE),
    "tolist": (lambda _, x: x.tolist(), READS_A_VALUE),
    "numpy": (lambda _, x: x.detach().numpy(), READS_A_VALUE),
    "asarray": (lambda _, x: np.asarray(x.detach()), READS_A_VALUE),
    "dlpack": (lambda _, x: np.from_dlpack(x.detach()), READS_A_VALUE),
    # torch.compile, in an earlier test, turns the checks off by default.
    "a distribution": (
        lambda _, x: torch.distributions.Normal(x, 1, validate_args=True),
        "validate_args=False",
    ),
    "equal": (lambda _, x: torch.equal(x, x.flip(0)), READS_A_VALUE),
    "a tensor of values": (lambda _, x: x * torch.tensor([x.sum()]), READS_A_VALUE),
    "a Tensor of values": (lambda _, x: x * torch.Tensor([x.sum()]), READS_A_VALUE),
    "a size from data": (lambda _, x: x[:, : x.argmax()], READS_A_VALUE),
    "a mask": (lambda _, x: x[x > 0], "the shape of a result depends on the data"),
    "nonzero": (lambda _, x: torch.where(x > 0), "the shape of a result depends on the data"),
    "packing": (lambda _, x: pack_padded_sequence(x, [3, 2, 2, 1]), "run on the padded batch"),
    "classes from data": (lambda _, x: F.one_hot(x.argmax(1)), "num_classes"),
    "float64": (lambda _, x: x.double(), "is float64"),
    "autocast": (in_autocast, "is bfloat16"),
    "bits": (lambda _, x: x.view(torch.int32) + 1, "bytes as another type"),
    "bitwise": (lambda _, x: x.long() & 3, "bitwise operator on anything but bool"),
    "a large number": (lambda _, x: x.long() + 2**24 + 1 + (2**24 + 1), "beyond 2^24"),
    "a large table": (lambda _, x: x.long() + torch.tensor([2**25]), "beyond 2^24"),
    "cutting": (lambda _, x: F.pad(x, (1, -1), "circular"), "negative size in circular"),
    "pooling's indices": (
        lambda _, x: F.adaptive_max_pool1d(x, 4, True)[1] * x,
        "cannot be followed",
    ),
    "a parameter from data": (lambda _, x: nn.Parameter(x) * 2, "cannot be followed"),
    "random": (lambda _, x: x * random.random(), "Python's or NumPy's random generator"),
    "np.random": (lambda _, x: x * np.random.randn(), "Python's or NumPy's random generator"),
    "a seed": (lambda _, x: x * torch.rand(4) if torch.manual_seed(1) else x, "seeds torch's"),
    "a generator": (lambda _, x: torch.rand(4, generator=torch.Generator()), "generator= of rand"),
    "randperm": (lambda _, x: x[torch.randperm(3)], "aten.randperm"),
    "a hook": (lambda _, x: x.requires_grad and x.register_hook(abs), "gradient hook"),
    "a custom backward": (lambda _, x: Reversed.apply(x), "autograd.Function Reversed"),
    "a gradient": (lambda f, x: torch.autograd.grad(x.sum(), f.bias), "takes a gradient inside"),
    "requires_grad_": (lambda f, x: f.bias.requires_grad_(False), "turns requires_grad off"),
    "requires_grad": (lambda f, x: setattr(f.bias, "requires_grad", False), "requires_grad off"),
    "backward": (lambda _, x: x.sum().backward(), "takes a gradient inside"),
    "writing to .data": (round_unseen, "changed in place under no_grad, or through .data"),
    "writing in no_grad": (clamp_in_no_grad, "changed in place under no_grad, or through .data"),
    "writing to a weight": (lambda f, x: f.bias.data.zero_(), "changes the parameter '1.bias'"),
    "reshaping a weight": (lambda f, x: f.weight.t_(), "reshapes a stored tensor"),
    "assigning to .data": (lambda f, x: setattr(f.bias, "data", x[0]), "assigns to .data"),
    "writing to windows": (lambda _, x: x.unfold(1, 2, 1).zero_(), "repeats elements"),
    "max_norm": (lambda f, x: F.embedding(x.argmax(1), f.weight, max_norm=0.1), "max_norm"),
    "scale_grad_by_freq": (
        lambda f, x: F.embedding(x.argmax(1), f.weight, scale_grad_by_freq=True),
        "scale_grad_by_freq",
    ),
}
LAYERS = {name: (lambda f=function: Odd(f), cause) for name, (function, cause) in FUNCTIONS.items()}
LAYERS |= {
    "a stale view": (
        lambda: Odd(lambda f, x: x @ f.old, old=lambda f: f.weight.detach().t()),
        "is a view of '1.weight' that was made outside forward",
    ),
    "a stale result": (
        lambda: Odd(lambda f, x: x @ f.old, old=lambda f: f.weight * 2),
        "made from a parameter outside forward",
    ),
    "a plain tensor as state": (
        lambda: Odd(lambda f, x: increase(f.seen), seen=lambda _: torch.zeros(())),
        "a tensor that is no buffer",
    ),
    "a counter that is read": (
        lambda: Odd(lambda f, x: x * f.seen.add_(1), seen=lambda _: nn.Buffer(torch.tensor(0))),
        "reads the counter '1.seen'",
    ),
    "a cumulative average": (lambda: nn.BatchNorm1d(4, momentum=None), "give a momentum"),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("make", "cause"), LAYERS.values(), ids=LAYERS)
def test_the_layer_and_the_cause_are_named(make, cause):
    layer = make()
    message = refusal(nn.Sequential(nn.Linear(4, 4), layer, nn.Tanh()))
    assert f"layer '1' ({type(layer).__name__}): " in message
    assert cause in message


def carry_over(layer, x):
    layer.last = (x if layer.last is None else x + layer.last).detach()
    return x + layer.last


def remember_the_first(layer, x):
    layer.last = x.detach() if layer.last is None else layer.last
    return x * layer.last


def count_calls(layer, x):
    layer.last = (layer.last or 0) + 1
    return x if layer.last < 100 else -x


@pytest.mark.parametrize("function", [carry_over, remember_the_first, count_calls])
def test_state_outside_buffers(function):
    message = refusal(nn.Sequential(Odd(function, last=lambda _: None)))
    assert "it keeps '0.last' from one call to the next" in message


def test_a_generator_of_the_models_own():
    generator = np.random.default_rng(0)
    assert "random generator of its own" in refusal(Odd(lambda _, x: x * generator.random()))


def test_a_backward_hook():
    model = nn.Sequential(nn.Linear(4, 4))
    model[0].register_full_backward_hook(lambda *_: None)
    assert "layer '0' (Linear): it has a backward hook" in refusal(model)


def test_weights_that_share_memory():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = nn.Parameter(model[0].weight.t())
    assert "'0.weight' is a view of '1.weight'" in refusal(model)


def test_buffers_that_cannot_be_kept():
    flag = Odd(lambda f, x: f.seen.fill_(True), seen=lambda _: nn.Buffer(torch.tensor(False)))
    assert "'seen' is bool" in refusal(flag)
    grows = Odd(
        lambda f, x: setattr(f, "seen", x.detach()), seen=lambda _: nn.Buffer(torch.ones(1))
    )
    assert "the shape or the type of the buffer 'seen'" in refusal(grows)


@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "float16"])
def test_weights_that_are_not_float32(dtype):
    model = nn.Sequential(nn.Embedding(5, 4).to(getattr(torch, dtype)), nn.Linear(4, 4))
    batch = [np.arange(3), BATCH[1]]
    assert f"'0.weight' is {dtype}" in refusal(model, batch)
    assert f"embedding is {dtype}, as '0.weight' is" in refusal(model, batch, freeze=["0.*"])


@pytest.mark.filterwarnings("ignore")
def test_a_sparse_buffer():
    model = Odd(lambda f, x: (f.links @ x.T).T, links=lambda _: nn.Buffer(torch.eye(4).to_sparse()))
    with pytest.raises(firmstep.InvalidArgument, match="'links' is sparse"):
        firmstep.compile(model, BATCH, loss="mse")


def test_torchscript():
    with pytest.raises(firmstep.InvalidArgument, match=r"layer '0' .* it is TorchScript"):
        firmstep.compile(nn.Sequential(torch.jit.script(nn.Linear(4, 4))), BATCH)


def test_a_lazy_layer():
    with pytest.raises(firmstep.InvalidArgument, match="'weight' has no shape yet"):
        firmstep.compile(nn.LazyLinear(4), BATCH)


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


X = zeros(3, 4)
CALLS = {
    "an unknown loss": ({"loss": "hinge"}, BATCH, "not 'hinge'"),
    "no loss": ({"loss": None}, [X], "shape (3, 4), which is no loss"),
    "no targets": ({}, [X], "the model's inputs, and then any targets"),
    "train": ({"train": ["head*"]}, BATCH, "'head*' matches no"),
    "freeze": ({"freeze": ["bias", "head*"]}, BATCH, "'head*' matches no"),
    "nothing to train": ({"train": []}, BATCH, "nothing would be trained"),
    "all frozen": ({"freeze": ["*"]}, BATCH, "every parameter is frozen"),
    "float16": ({}, [X.astype(np.float16), X], "input 0 is float16"),
    "a wrong width": ({}, [zeros(3, 5), X], "Linear.forward: mat1 and mat2 shapes"),
    "broadcast targets": ({}, [X, zeros(3, 1)], "the output's shape (3, 4), not (3, 1)"),
    "float labels": ({"loss": "cross_entropy"}, [X, zeros(3)], "give whole-number labels"),
    "either axis": (
        {"loss": "cross_entropy"},
        [zeros(3, 4, 4), zeros(3, 4, dtype=int)],
        "could be axis 1 or the last",
    ),
}


@pytest.mark.parametrize(("options", "batch", "cause"), CALLS.values(), ids=CALLS)
def test_a_wrong_call(options, batch, cause):
    assert cause in refusal(nn.Linear(4, 4), batch, **options)


def test_one_class():
    message = refusal(nn.Linear(4, 1), [X, zeros(3, dtype=int)], loss="cross_entropy")
    assert "use binary_cross_entropy" in message


def test_a_loss_that_trains_nothing():
    assert "depends on no parameter" in refusal(Odd(lambda _, x: x.detach()))
