"""How a torch model is taken: its loss, its outputs, what is trained, and what is left alone."""

from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import firmstep
from engine.compare import Probe, assert_trains_like_torch, assert_unchanged_by, randomised
from firmstep._compiler.from_torch import TorchModel
from firmstep._compiler.graph import Constant, nodes_of

ROWS = 5


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def labels(*shape, dtype=torch.int64):
    return torch.randint(3, (ROWS, *shape)).to(dtype)


# The output's shape, then the targets, the loss by name, and the same loss in torch.
NAMED_LOSSES = {
    "rows of classes": ((3,), labels, "cross_entropy", F.cross_entropy),
    "a column of bytes": (
        (3,),
        lambda: labels(1, dtype=torch.uint8),
        "cross_entropy",
        lambda x, y: F.cross_entropy(x, y[:, 0].long()),
    ),
    "per pixel": ((3, 4, 3), lambda: labels(4, 3), "cross_entropy", F.cross_entropy),
    "per token": (
        (4, 3),
        lambda: labels(4, dtype=torch.int32),
        "cross_entropy",
        lambda x, y: F.cross_entropy(x.mT, y.long()),
    ),
    "probabilities": ((3,), lambda: torch.rand(ROWS, 3), "cross_entropy", F.cross_entropy),
    "one logit": (
        (1,),
        lambda: labels() > 0,
        "binary_cross_entropy",
        lambda x, y: F.binary_cross_entropy_with_logits(x[:, 0], y.double()),
    ),
    "mse": ((2, 3), lambda: torch.randn(ROWS, 2, 3), "mse", F.mse_loss),
    "l1 of whole numbers": ((1,), labels, "l1", lambda x, y: F.l1_loss(x[:, 0], y.double())),
}


@pytest.mark.parametrize(
    ("shape", "targets", "loss", "reference"), NAMED_LOSSES.values(), ids=NAMED_LOSSES
)
def test_named_loss(shape, targets, loss, reference):
    model = nn.Sequential(nn.Linear(4, np.prod(shape)), nn.Unflatten(1, shape))
    batch = torch.randn(ROWS, 4), targets()
    assert_trains_like_torch(model, batch, loss=loss, reference=reference)


@dataclass
class Result:
    logits: torch.Tensor
    loss: torch.Tensor


class Packed(nn.Linear):
    def __init__(self, pack):
        super().__init__(4, 3)
        self.pack = pack

    def forward(self, x):
        y = super().forward(x)
        return self.pack(y.square().mean(), y)


@pytest.mark.parametrize(
    "pack",
    [
        lambda loss, y: [loss.view(1), None, (y, y * 2)],
        lambda loss, y: {"logits": y, "note": "text", "loss": loss},
        lambda loss, y: {"total": loss, "logits": y},
        lambda loss, y: Result(y, loss),
        namedtuple("Pair", "loss logits"),
    ],
)
def test_the_loss_and_the_prediction_are_found_in_any_container(pack):
    model, x = Packed(pack), torch.randn(ROWS, 4)
    session = firmstep.compile(model, [x]).session()
    expected = F.linear(x, model.weight, model.bias).detach()
    assert session.module.evaluate(x) == pytest.approx(expected.square().mean().item(), 1e-5)
    np.testing.assert_allclose(session.predict(x), expected, atol=1e-6)


def network():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 4))
    model[0].bias.requires_grad_(False)
    return randomised(model)


def regression():
    return torch.randn(ROWS, 4), torch.randn(ROWS, 4)


@pytest.mark.parametrize(
    ("options", "trained"),
    [
        ({}, "0.weight 1.weight 1.bias 3.weight 3.bias"),
        ({"freeze": ["1.*", "3.bias"]}, "0.weight 3.weight"),
        ({"train": "3.*"}, "3.weight 3.bias"),
        ({"train": ["*bias"], "freeze": ["1*"]}, "0.bias 3.bias"),
    ],
)
def test_patterns_choose_what_is_trained(options, trained):
    options |= {"loss": "mse", "reference": F.mse_loss, "trained": trained.split()}
    assert_trains_like_torch(network(), regression(), **options)


def test_a_model_in_eval_keeps_its_statistics():
    assert_trains_like_torch(network().eval(), regression(), loss="mse", reference=F.mse_loss)


def test_a_frozen_weight_is_one_constant_in_torchs_memory_under_any_of_its_names():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 9, bias=False))
    model[2].weight = model[0].weight
    model[2].forward = lambda x: x @ model[2].weight.t()
    front = TorchModel(model, "cross_entropy", freeze=["2.weight"])
    traces = [front.trace([np.arange(rows)] * 2) for rows in (2, 3)]
    nodes = nodes_of(loss for t in traces for loss in (t.loss, t.evaluation_loss))
    (table,) = {n.op for n in nodes if isinstance(n.op, Constant) and n.op.values.size > 1}
    assert table.values.ctypes.data == model[0].weight.data_ptr()
    assert [state.op.name for state in traces[0].states] == ["1.weight", "1.bias"]


def test_a_frozen_bfloat16_weight_that_is_used_as_float32():
    frozen = nn.Linear(4, 3).bfloat16().requires_grad_(False)
    model = Probe(lambda f, x: x @ f.weight.to(x.dtype).T * f.bias, (4,), frozen)
    assert_trains_like_torch(model, [torch.randn(ROWS, 4)])


class Untidy(nn.Module):
    """It keeps a cache and its results, writes to its input, and changes a weight in `train()`."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4).eval(), nn.BatchNorm1d(4))
        self.table, self.history = None, []

    def train(self, mode=True):
        self.body[0].weight.data *= 1.0 if mode else 2.0
        return super().train(mode)

    def forward(self, x):
        if self.table is None:
            self.table, self.size = torch.arange(4.0), 4
        self.last = self.body(x.mul_(2) + self.table)
        self.history.append(self.last)
        print(self.last)
        return F.dropout(self.last, 0.1, self.training)


def test_the_model_its_batch_and_the_generators_are_left_alone():
    model, batch = Untidy(), regression()
    before = batch[0].clone()
    with assert_unchanged_by(model):
        firmstep.compile(model, batch, loss="mse", train=["*.0.*"])
    assert model.history == []
    assert torch.equal(batch[0], before)


class ReadOnly(dict):
    """As the configuration of a model from diffusers is."""

    def update(self, *_):
        raise TypeError("it is read-only")


def test_a_read_only_attribute_is_left_alone():
    model = nn.Linear(4, 4)
    model.config = ReadOnly(width=4)
    firmstep.compile(model, regression(), loss="mse")
    assert model.config == {"width": 4}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_callers_mode_does_not_matter(mode):
    model, batch = network(), regression()
    with mode():
        module = firmstep.compile(model, batch, loss="mse").session().module
    assert len(module.parameters) == 5


def test_forward_hooks_are_part_of_the_model():
    model = network()
    model[3].register_forward_hook(lambda _, inputs, y: y * inputs[0])
    assert_trains_like_torch(model, regression(), loss="mse", reference=F.mse_loss)


def test_each_node_belongs_to_its_layer():
    trace = TorchModel(network(), "mse").trace([x.numpy() for x in regression()])
    layers = dict.fromkeys(node.layer for node in nodes_of([trace.loss]) if node.inputs)
    kinds = ["Linear", "BatchNorm1d", "Tanh", "Linear"]
    assert [*layers] == [*(f"layer '{i}' ({k})" for i, k in enumerate(kinds)), "Sequential.forward"]


def test_inputs_keep_their_types():
    kinds = [np.float64, np.float32, np.int64, np.int32, np.uint8, np.bool_]
    model = Probe(lambda x, *others: x * sum(others), (4,))
    batch = [np.arange(8).reshape(2, 4).astype(kind) for kind in kinds]
    names = [node.op.dtype for node in TorchModel(model).trace(batch).inputs]
    assert names == ["float32", "float32", "int64", "int32", "uint8", "bool"]


SINGLE_ROWS = {
    "a branch": lambda _, x: x * 2 if len(x) == 1 else x,
    "a guarded divisor": lambda _, x: x / max(len(x) - 1, 1),
    "a squeezed batch": lambda _, x: x[:, :1].squeeze().softmax(0).view(-1, 3),
    "a skipped norm and dropout": lambda norm, x: F.dropout(norm(x) if len(x) > 1 else x, 0.5),
}


@pytest.mark.parametrize("function", SINGLE_ROWS.values(), ids=SINGLE_ROWS)
def test_a_single_row_that_the_model_treats_specially_is_not_taken(function):
    x = torch.randn(ROWS, 2, 3)
    session = firmstep.compile(Probe(function, (2, 3), nn.BatchNorm1d(2)), (x,)).session()
    session.train_step(x[:2])
    with pytest.raises(firmstep.InvalidArgument, match=r"at least 2, .* treats one row specially"):
        session.train_step(x[:1])


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_a_weight_with_no_elements():
    model = Probe(lambda layer, x: x + layer(x[:, :0]), (4,), nn.Linear(0, 4))
    trained = ["gain", "shift", "layers.0.bias"]
    assert_trains_like_torch(randomised(model), (torch.randn(ROWS, 4),), trained=trained)


def table(x):
    return x.mean(0)


# The function, of (rows, 4) values and (rows,) whole numbers, and a number that it cannot take.
BAD_NUMBERS = {
    "a label": (lambda x, i: (x, F.cross_entropy(x, i)), -1),
    "a label with smoothing": (lambda x, i: (x, F.cross_entropy(x, i, label_smoothing=1.0)), 4),
    "an embedding": (lambda x, i: F.embedding(i, table(x)[:, None]), -1),
    "an index": (lambda x, i: table(x)[i], -5),
    "one of two indices": (lambda x, i: table(x).view(2, 2)[i * 0, i], 2),
    "a place": (lambda x, i: x.index_put([i * 0, i], x[:, 0], accumulate=True), 4),
    "one_hot": (lambda x, i: x * F.one_hot(i, 4), 4),
    "a product past 2^24": (lambda x, i: x * (i * 4097 % 7 == 0)[:, None], 4097),
    "a cast past 2^24": (lambda x, i: x * ((i * 1e6).long() == 1)[:, None], 17),
}


@pytest.mark.parametrize(("function", "bad"), BAD_NUMBERS.values(), ids=BAD_NUMBERS)
def test_a_bad_whole_number_refuses_the_step(function, bad):
    x, numbers = torch.randn(ROWS, 4), torch.ones(ROWS, dtype=torch.int64)
    session = firmstep.compile(Probe(function, (4,)), (x, numbers)).session()
    session.train_step(x, numbers)
    numbers[3] = bad
    cause = "computed a whole number beyond" if bad > 10 else "got the label or index"
    with pytest.raises(firmstep.InvalidArgument, match=rf"Probe\.forward {cause}"):
        session.train_step(x, numbers)
