"""What Keras, scikit-learn and torch export trains, and is saved as a model that predicts alike."""

import copy
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import firmstep
from engine.compare import randomised
from engine.onnx_models.building import ROWS, assert_fine_tunes, labels, normal, run
from firmstep._compiler.from_onnx import read_signature

EXPORTS = Path(__file__).with_name("exports")


@pytest.mark.parametrize(
    ("name", "loss", "weights"),
    [
        ("keras_conv", "cross_entropy", 36 + 4 + 36 + 16 + 4 + 48 + 3),
        ("keras_dense", "binary_cross_entropy", 24 + 6 + 6 + 6 + 6 + 1),
        ("keras_lstm", "cross_entropy", 48 + 64 + 32 + 12 + 3),
        ("sklearn_mlp", "cross_entropy", 24 + 6 + 18 + 3),
        ("sklearn_binary_mlp", "cross_entropy", 24 + 6 + 6 + 1),
        ("sklearn_mlp_regressor", "mse", 24 + 6 + 6 + 1),
        ("sklearn_logistic", "cross_entropy", 12 + 3),
        ("sklearn_binary_logistic", "cross_entropy", 8 + 2),
        ("sklearn_ridge", "mse", 4 + 1),
    ],
)
def test_an_export_trains_its_weights_on_the_right_loss(name, loss, weights, tmp_path):
    path = EXPORTS / f"{name}.onnx"
    inputs, outputs, _ = read_signature(path)
    x, y = normal(ROWS, *inputs[0].shape[1:]) + 3, labels(max(outputs[0].shape[1], 2))
    session = assert_fine_tunes(path, (x, y), tmp_path, loss=loss)
    assert sum(tensor.size for tensor in session.module.parameters.values()) == weights

    output = run(tmp_path / "trained.onnx", x)
    if loss == "binary_cross_entropy":
        output = np.hstack([1 - output, output])
    each = (output[:, 0] - y) ** 2 if loss == "mse" else -np.log(output[range(ROWS), y])
    assert session.module.evaluate(x, y) == pytest.approx(each.mean(), 1e-4)
    assert loss == "mse" or np.allclose(output.sum(1), 1)


def test_a_classifiers_labels_follow_its_training(tmp_path):
    path = EXPORTS / "sklearn_mlp.onnx"
    classes = read_signature(path).classes
    assert classes == ["setosa", "versicolor", "virginica"]
    x, y = np.float32([[5.1, 3.5, 1.4, 0.2], [6.4, 3.2, 4.5, 1.5], [6.3, 3.3, 6, 2.5]]), [2, 0, 1]
    session = firmstep.compile(path, (x, y), loss="cross_entropy").session(lr=0.05)
    session.fit(x, np.array(y), epochs=200)
    session.module.save(tmp_path / "trained.onnx")
    answers = onnxruntime.InferenceSession(tmp_path / "trained.onnx").run(None, {"X": x})[0]
    assert list(answers) == [classes[label] for label in y]


def test_a_missing_value_is_imputed_as_in_scikit_learn(tmp_path):
    x = normal(ROWS, 4)
    x[1, 2] = np.nan
    path = EXPORTS / "sklearn_logistic.onnx"
    assert_fine_tunes(path, (x, labels(3)), tmp_path, loss="cross_entropy")


def test_a_keras_gru_is_refused_for_its_loop():
    with pytest.raises(firmstep.InvalidArgument, match=r"node 'gru/gru/while_loop' \(Loop\)"):
        batch = normal(ROWS, 5, 3), labels(3)
        firmstep.compile(EXPORTS / "keras_gru.onnx", batch, loss="cross_entropy")


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer = kind(3, 4, batch_first=True, bidirectional=True)
        self.head = nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.layer(x)[0][:, -1])


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, 8), nn.Linear(8, 3)
        self.layer = nn.TransformerEncoderLayer(8, 2, 12, 0, "gelu", batch_first=True)

    def forward(self, tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(5)
        return self.head(self.layer(self.embedding(tokens), mask).mean(1))


def conv_net():
    return nn.Sequential(
        *(nn.Conv2d(2, 4, 3, padding=1), nn.PReLU(4), nn.BatchNorm2d(4), nn.MaxPool2d(2)),
        *(nn.Upsample(scale_factor=2, mode="bilinear"), nn.ConvTranspose2d(4, 4, 2, 2, groups=2)),
        *(nn.Hardswish(), nn.GroupNorm(2, 4), nn.AdaptiveAvgPool2d(2), nn.Flatten()),
        *(nn.Dropout(), nn.Linear(16, 3)),
    )


def exported(model, x, folder, dynamic, opset=17):
    axes = {"dynamic_axes": {"x": {0: "rows"}}} if dynamic else {}
    options = {"input_names": ["x"], "opset_version": opset, "dynamo": False, **axes}
    torch.onnx.export(model, torch.from_numpy(x[:1]), folder / "model.onnx", **options)
    return folder / "model.onnx"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamic", [True, False], ids=["any rows", "one row"])
@pytest.mark.parametrize(
    ("make", "x", "opset"),
    [
        (conv_net, normal(ROWS, 2, 6, 6), 11),
        (lambda: Recurrent(nn.GRU), normal(ROWS, 4, 3), 13),
        (lambda: Recurrent(nn.LSTM), normal(ROWS, 4, 3), 17),
        (Encoder, np.arange(ROWS * 5).reshape(ROWS, 5) * 7 % 11, 14),
        (Encoder, np.arange(ROWS * 5).reshape(ROWS, 5) * 7 % 11, 20),
    ],
    ids=["conv", "gru", "lstm", "encoder with its norms in parts", "encoder"],
)
def test_steps_on_a_torch_export_are_torchs_own(make, x, opset, dynamic, tmp_path):
    """The export renames and reorders weights, so we compare what the trained models predict."""
    torch.manual_seed(0)
    model, y = randomised(make()).eval(), labels(3)
    path = exported(model, x, tmp_path, dynamic, opset)
    program = firmstep.compile(path, (x, y), loss="cross_entropy", optimizer="sgd")
    session = program.session(lr=0.1, weight_decay=0)
    eager = copy.deepcopy(model).double()
    optimizer = torch.optim.SGD(eager.parameters(), 0.1)
    given = torch.from_numpy(x.astype(float) if x.dtype.kind == "f" else x)
    for rows in (ROWS, 3, 1):
        optimizer.zero_grad()
        loss = F.cross_entropy(eager(given[:rows]), torch.from_numpy(y[:rows]))
        loss.backward()
        optimizer.step()
        assert session.train_step(x[:rows], y[:rows]) == pytest.approx(loss.item(), 1e-4)
    session.module.save(tmp_path / "trained.onnx")
    np.testing.assert_allclose(run(tmp_path / "trained.onnx", x), eager(given).detach(), 0, 2e-5)


@pytest.mark.filterwarnings("ignore")
def test_a_new_norms_gain_is_trained_apart_from_its_equal_variance(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.BatchNorm1d(4), nn.Linear(4, 3)).eval()
    batch = normal(ROWS, 4), labels(3)
    path = exported(model, batch[0], tmp_path, dynamic=True)
    session = assert_fine_tunes(path, batch, tmp_path, loss="cross_entropy")
    assert sorted(session.module.parameters) == sorted(dict(model.named_parameters()))
