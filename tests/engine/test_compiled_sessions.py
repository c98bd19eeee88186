"""What a session promises of models that are compiled here, with torch beside them."""

import copy
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import firmstep
from firmstep import InvalidArgument, InvalidExternalData
from support.pages import sample
from support.programs import snapshot

NOISE_COUNT = "firmstep.noise_count"


def conv_net(width=16, dropout=0.0):
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Conv2d(3, width, 3, padding=1, bias=False), nn.BatchNorm2d(width), nn.GELU()),
        *(nn.Conv2d(width, 10, 3, 2), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(dropout)),
        *(nn.Flatten(), nn.Linear(90, 4)),
    )


def images(rows):
    return torch.randn(rows, 3, 16, 16), torch.randint(4, (rows,))


def compiled(model, batch, **options):
    return firmstep.compile(model, batch, **{"loss": "cross_entropy", **options})


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.gru = nn.Embedding(50, 48), nn.GRU(48, 48, batch_first=True)
        self.block = nn.TransformerEncoderLayer(48, 4, 96, batch_first=True)

    def forward(self, words):
        return self.gru(self.block(self.words(words)))[0][:, -1] @ self.words.weight.T


def sentences(rows):
    return torch.randint(50, (rows, 12)), torch.randint(50, (rows,))


@pytest.fixture(scope="module")
def program():
    return compiled(conv_net(), images(9))


def test_a_run_of_short_and_full_batches_follows_torch(program):
    model, session = conv_net().double(), program.session(optimizer="sgd", lr=0.05, momentum=0.9)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for rows in (9, 1, 4, 2, 8, 9):
        x, labels = images(rows)
        optimizer.zero_grad()
        (loss := F.cross_entropy(model(x.double()), labels)).backward()
        optimizer.step()
        assert session.train_step(x, labels) == pytest.approx(loss.item(), rel=1e-4)
    session.module.copy_to(ours := conv_net())
    torch.testing.assert_close(ours.double().state_dict(), model.state_dict(), rtol=1e-4, atol=1e-5)


def test_a_checkpoints_weights_load_into_the_torch_model(program, tmp_path):
    from safetensors.torch import load_file

    session, model, (x, labels) = program.session(lr=0.01), conv_net(), images(30)
    session.fit(x, labels, checkpoint=tmp_path / "run.safetensors")
    loaded = model.load_state_dict(load_file(tmp_path / "run.safetensors"), strict=False)
    assert not loaded.missing_keys and model[1].num_batches_tracked == 4
    np.testing.assert_allclose(session.predict(x), model.eval()(x).detach(), atol=1e-5)


def test_copy_to_another_model_changes_none_of_it(program):
    other = conv_net()
    other[-1] = nn.Linear(90, 5)
    before, session = copy.deepcopy(other.state_dict()), program.session()
    session.train_step(*images(9))
    with pytest.raises(InvalidArgument, match=r"no '8\.weight' of shape"):
        session.module.copy_to(other)
    torch.testing.assert_close(other.state_dict(), before, rtol=0, atol=0)


def test_fit_refuses_a_checkpoint_from_other_arithmetic_or_frozen_weights(tmp_path):
    def fit(activation, frozen):
        model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), activation, nn.Linear(4, 2))
        nn.init.constant_(model[0].weight, frozen), nn.init.zeros_(model[0].bias)
        compiled(model, data).session().fit(*data, checkpoint=tmp_path / "run.fstep")

    data = torch.randn(6, 4), torch.randint(2, (6,))
    fit(nn.ReLU(), 1), fit(nn.ReLU(), 1)
    for other in ((nn.Tanh(), 1), (nn.ReLU(), 2)):
        with pytest.raises(InvalidExternalData, match="differs in its program"):
            fit(*other)


@pytest.mark.parametrize(
    ("layer", "identity"),
    [
        (nn.GroupNorm(2, 6), 635670301),
        (nn.BatchNorm1d(6), 2623301871),
        (nn.GELU(), 3213097184),
        (nn.AvgPool1d(2), 1013148793),
    ],
    ids=str,
)
def test_a_model_keeps_the_identity_that_released_checkpoints_hold(layer, identity):
    model = nn.Sequential(nn.Conv1d(2, 6, 3), layer, nn.AdaptiveMaxPool1d(1), nn.Flatten())
    data = torch.ones(5, 2, 8), torch.ones(5, dtype=torch.int64)
    assert compiled(model, data).session().module.identity == identity


# ---- The same bits ----


@pytest.mark.parametrize(
    ("make", "data"), [(lambda: conv_net(40, 0.2), images), (Text, sentences)], ids=["conv", "text"]
)
def test_no_backend_and_no_number_of_threads_changes_a_run(make, data):
    model, batch, rows = make(), data(13), data(31)

    def run(program, **choice):
        session = program.session(lr=0.01, **choice)
        return session.fit(*rows), snapshot(session), session.predict(rows[0]).tobytes()

    program = compiled(model, batch)
    expected = run(program, threads=1)
    for threads, backend in enumerate(firmstep.backends(), 2):
        assert run(program, threads=threads, backend=backend) == expected
    assert run(compiled(model, batch, threads=1), threads=3) == expected


def test_compiling_again_gives_the_same_bytes_in_any_process(tmp_path):
    script = """
import sys, torch
from engine.test_compiled_sessions import *
for number, (model, batch) in enumerate([(conv_net(16, 0.2), images(5)), (Text(), sentences(3))]):
    compiled(model, batch).save(f"{sys.argv[1]}/{number}.fprog")
"""
    (tmp_path / "other").mkdir()
    environment = os.environ | {"PYTHONHASHSEED": "12345", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = sys.executable, "-c", script, tmp_path / "other"
    with subprocess.Popen(command, env=environment) as other:
        models = [(conv_net(16, 0.2), images(5)), (Text(), sentences(3))]
        ours = [[compiled(*pair).image.data.tobytes() for pair in models] for _ in range(2)]
    assert other.returncode == 0
    assert ours[0] == ours[1] == [path.read_bytes() for path in sorted(tmp_path.glob("other/*"))]


# ---- Dropout ----


class Masks(nn.Module):
    """The gradients of its weights are the masks of two dropouts."""

    def __init__(self):
        super().__init__()
        self.a, self.b = (nn.Parameter(torch.ones(64, 250)) for _ in "ab")

    def forward(self, x):
        return (F.dropout(x, 0.25) * self.a + F.dropout(x, 0.25) * self.b).sum()


@pytest.fixture(scope="module")
def masks():
    program = firmstep.compile(Masks(), [np.ones((64, 250), np.float32)])

    def draw(steps, first=0):
        module = program.session().module
        module.buffers[NOISE_COUNT][...] = first
        draws = (module.forward_backward(np.ones((64, 250)))[1] for _ in range(steps))
        return np.array(
            [[gradients["a"] > 0, gradients["b"] > 0] for gradients in map(copies, draws)]
        )

    return draw


def copies(arrays):
    return {name: array.copy() for name, array in arrays.items()}


def test_dropout_keeps_its_share_with_no_pattern_between_steps_layers_rows_or_columns(masks):
    kept = masks(16) - 0.75
    assert abs(kept.mean()) < 4 * np.sqrt(0.1875 / kept.size)
    for axis in range(4):
        for shift in (1, 2, 16):
            if shift < kept.shape[axis]:
                assert abs((kept * np.roll(kept, shift, axis)).mean()) < 6 * 0.1875 / kept.size**0.5
    assert kept.mean(0).var() == pytest.approx(0.1875 / 16, rel=0.05)  # no element is luckier


def test_dropout_depends_on_nothing_but_its_count(masks):
    np.testing.assert_array_equal(masks(5)[3:], masks(2, first=3))
    assert (masks(1) != masks(1, first=1 << 32)).mean() > 0.3


def test_the_formats_page_gives_the_noise_exactly(masks):
    exec(sample("program-format.md", "def noise("), page := {})
    count = (5 << 32) + 3
    for number, mask in enumerate(masks(1, first=count)[0]):
        assert mask.ravel().tolist() == [
            page["noise"](count, number, i) >= 0.25 for i in range(mask.size)
        ]


# ---- predict ----


class Head(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.linear = function, nn.Linear(4, 3)

    def forward(self, x, labels):
        logits = self.linear(x)
        return F.cross_entropy(logits, labels), self.function(logits)


def head_session(function, rows=6):
    model = Head(function)
    example = torch.randn(rows, 4), torch.randint(3, (rows,))
    return model, firmstep.compile(model, example).session()


@pytest.mark.parametrize(
    ("function", "example_rows"),
    [
        (lambda y: y.view(6, 3).softmax(1), 6),
        (lambda y: y.view(18), 6),
        (lambda y: y, 1),
        (lambda y: y.argmax(1), 6),
        (lambda y: y[torch.arange(len(y)), y.argmax(1)], 6),
    ],
    ids=["fixed rows", "fixed and flattened", "one row", "whole numbers", "an index for each row"],
)
def test_predict_takes_any_number_of_independent_rows(function, example_rows):
    model, session = head_session(function, example_rows)
    x = torch.randn(18, 4)
    batches = x.split(example_rows)
    expected = torch.cat([function(model.linear(batch)) for batch in batches]).detach().numpy()
    for rows in (0, 1, 5, 6, 7, 18):
        output = session.predict(x[:rows])
        assert output.dtype == expected.dtype
        np.testing.assert_allclose(output, expected[: rows * len(expected) // 18], atol=1e-6)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda y: y - y.mean(0), "1 to 6 rows, not for 7, since a row's output depends"),
        (lambda y: y - y.amax(0), "depends on the rest of its batch"),
        (lambda y: y + torch.arange(len(y))[:, None], "depends on the rest of its batch"),
        (lambda y: y.view(6, 3).softmax(0), "for 6 rows, not for 7, since a row's output depends"),
        (lambda y: y.view(6, 3).T.reshape(18), "depends on the rest of its batch"),
        (lambda y: y.sum(0), "its output has no row for each example"),
    ],
)
def test_predict_never_cuts_up_rows_that_the_model_mixes(function, message):
    model, session = head_session(function)
    x = torch.randn(7, 4)
    expected = function(model.linear(x[:6])).detach()
    np.testing.assert_allclose(session.predict(x[:6]), expected, atol=1e-6)
    with pytest.raises(InvalidArgument, match=message):
        session.predict(x)


def test_a_model_with_fixed_rows_says_why_it_takes_no_others():
    _, session = head_session(lambda y: y.view(6, 3))
    with pytest.raises(InvalidArgument, match=r"not 5 x 4"):
        session.train_step(torch.randn(5, 4), torch.randint(3, (5,)))


def test_a_model_that_gives_only_its_loss_cannot_predict():
    x = np.ones((64, 250), np.float32)
    with pytest.raises(InvalidArgument, match="has nothing to predict"):
        firmstep.compile(Masks(), [x]).session().predict(x)


def test_a_prediction_keeps_its_rows_apart_though_the_model_squeezes_out_its_only_one():
    class Squeezed(nn.Linear):
        def forward(self, x):
            y = super().forward(x).squeeze()
            return y.square().mean(), y

    model, x = Squeezed(4, 3), torch.randn(5, 4)
    predicted = firmstep.compile(model, x[:1]).session().predict(x)
    np.testing.assert_allclose(predicted, model(x)[1].detach(), atol=1e-6)
