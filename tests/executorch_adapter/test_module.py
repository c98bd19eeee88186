"""Module shares ExecuTorch's memory, saves what ExecuTorch can run, and names bad input."""

import copy
import gc
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from executorch.exir import ExecutorchBackendConfig, to_edge
from executorch.exir._serialize._program import deserialize_pte_binary
from executorch.exir.schema import Buffer
from executorch.extension.pybindings.portable_lib import _load_for_executorch
from executorch.extension.training import TrainingModule
from torch import nn
from torch.export.experimental import _export_forward_backward
from torch.utils.data import DataLoader, TensorDataset

import firmstep
from executorch_adapter.models import LABELS, Classifier, assert_matches_eager
from firmstep.executorch import Module, export
from firmstep.executorch._weights import Program

X = torch.linspace(-1, 2, 12).view(3, 4).sin()


class LossOnly(Classifier):
    def forward(self, x, labels):
        return super().forward(x, labels)[:1]


class Shifted(nn.Linear):
    """Takes a view of a weight, as every convolution does."""

    def forward(self, x):
        return x @ self.weight.T + self.bias.view(1, -1)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A model with batch normalization and equal tensors, and its files in both forms."""
    folder = tmp_path_factory.mktemp("exported")
    model = Classifier(Shifted(4, 3), nn.BatchNorm1d(3), nn.Linear(3, 3).requires_grad_(False))
    nn.init.zeros_(model.net[0].bias)
    nn.init.ones_(model.net[2].bias)
    export(model, (X, LABELS), folder / "whole.pte")
    export(model, (X, LABELS), folder / "split.pte", data=folder / "split.ptd")
    return model, folder


@pytest.fixture
def model(exported, tmp_path, monkeypatch):
    shutil.copytree(exported[1], tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return copy.deepcopy(exported[0])


def train(module, steps=3):
    optimizer = firmstep.SGD(module.parameters, lr=0.1)
    for step in range(steps):
        optimizer.step(module.forward_backward(X + step, LABELS)[1])


class Square(nn.Module):
    def __init__(self, product):
        super().__init__()
        self.product, self.w = product, nn.Parameter(torch.ones(1, 1))

    def forward(self, x):
        return self.product(x, self.w).square().sum()


@pytest.mark.parametrize("xnnpack", [False, True])
@pytest.mark.parametrize("product", [torch.mul, nn.functional.linear])
def test_the_engine_sees_a_step(tmp_path, product, xnnpack):
    x = np.ones((1, 1), np.float32)
    export(Square(product), x, tmp_path / "m.pte", xnnpack=xnnpack)
    module = Module(tmp_path / "m.pte")
    assert module.evaluate(x) == 1
    firmstep.SGD(module.parameters, lr=0.1).step(module.forward_backward(x)[1])
    assert module.forward_backward(x)[0] == pytest.approx(0.64, abs=1e-6)
    assert module.evaluate(x) == pytest.approx(0.64, abs=1e-6)


def test_views_stay_put_and_outlive_the_module(model):
    module = Module("whole.pte")
    weight = module.parameters["net.0.weight"]
    gradient = module.forward_backward(X, LABELS)[1]["net.0.weight"]
    assert module.forward_backward(X * 2, LABELS)[1]["net.0.weight"] is gradient
    expected = weight.copy(), gradient.copy()
    size = module.planned_bytes
    del module
    gc.collect()
    litter = [np.full(size, 0xFF, np.uint8) for _ in range(100)]
    np.testing.assert_array_equal((weight, gradient), expected)
    assert not any(np.shares_memory(weight, block) for block in litter)


def test_planned_bytes_are_executorchs(model):
    with open("whole.pte", "rb") as file:
        plans = deserialize_pte_binary(file.read()).program.execution_plan
    sizes = {plan.name: sum(plan.non_const_buffer_sizes[1:]) for plan in plans}
    module = Module("whole.pte")
    assert module.planned_bytes == sizes["forward"]
    module.evaluate(X, LABELS)
    assert module.planned_bytes == sizes["forward"] + sizes["firmstep_evaluate"]


def test_running_statistics_follow_eager_and_survive_evaluation_and_bad_batches(model):
    module = Module("whole.pte")
    for step in range(3):
        module.forward_backward(X * step, LABELS)
        model(X * step, LABELS)
        module.evaluate(X + 5, LABELS)
        module.forward_backward(X * np.nan, LABELS)
        assert np.isfinite(module.forward_backward(X * 1e25, LABELS)[0])  # unlike the variance
    assert module.buffers.keys() == dict(model.named_buffers()).keys()
    for name, expected in model.named_buffers():
        np.testing.assert_allclose(module.buffers[name], expected, atol=1e-6)
    assert module.evaluate(X, LABELS) == pytest.approx(model.eval()(X, LABELS)[0].item(), 1e-5)


@pytest.mark.parametrize("files", [["whole.pte"], ["split.pte", "split.ptd"]])
def test_saved_weights_run_in_executorch_and_load_into_pytorch(model, files):
    module = Module(*files)
    train(module)
    module.save(files[-1])
    evaluated = module.evaluate(X, LABELS)
    np.testing.assert_equal(dict(Module(*files).parameters), dict(module.parameters))
    assert Module(*files).evaluate(X, LABELS) == evaluated
    module.copy_to(model)
    assert model.eval()(X, LABELS)[0].item() == pytest.approx(evaluated, 1e-5)

    theirs = TrainingModule(_load_for_executorch(*files))
    loss, gradients = module.forward_backward(X, LABELS)
    assert theirs.forward_backward("forward", (X, LABELS))[0].item() == loss
    for name, gradient in gradients.items():
        np.testing.assert_array_equal(theirs.named_gradients()[name], gradient)


@pytest.mark.parametrize("files", [["whole.pte"], ["split.pte", "split.ptd"]])
def test_save_needs_no_compiler_yet_writes_what_it_would(model, files, monkeypatch):
    module = Module(*files)
    train(module)
    expected = module._rebuilt(module.parameters | module.buffers, module._ptd)
    monkeypatch.delattr(Module, "_rebuilt")
    module.save("saved")
    assert Path("saved").read_bytes() == expected


def test_a_program_that_stores_its_views_of_weights_too(model):
    """The copies would be loaded over the trained weights."""
    for files in ["whole.pte"], ["split.pte", "split.ptd"]:
        program = Program(Path(files[0]).read_bytes())
        values = [value.val for value in program._plans["forward"].values]
        place = program._tensors["net.0.bias"].allocation_info
        view = [v for v in values if getattr(v, "allocation_info", None) == place][-1]
        stored = program._file.mutable_data = program._file.mutable_data or [Buffer(b"")]
        view.data_buffer_idx = len(stored)
        stored.append(Buffer(bytes(12)))
        Path(files[0]).write_bytes(program.pte())
    module = Module("whole.pte")
    train(module)
    module.save("saved")
    np.testing.assert_equal(dict(Module("saved").parameters), dict(module.parameters))
    with pytest.raises(firmstep.InvalidExternalData, match="export the model again"):
        Module("split.pte", "split.ptd").save("saved")


@pytest.mark.parametrize("external", [False, True])
def test_a_program_from_executorchs_own_exporter(tmp_path, external):
    first = nn.Linear(4, 3) if external else Shifted(4, 3)  # it cannot export an external view
    model = LossOnly(first, nn.Linear(3, 3), nn.Linear(3, 3).requires_grad_(False))
    for layer in model.net:
        nn.init.zeros_(layer.bias)
    joint = _export_forward_backward(torch.export.export(model, (X, LABELS)))
    config = ExecutorchBackendConfig(external_constants=external, external_mutable_weights=external)
    program = to_edge(joint).to_executorch(config)
    (tmp_path / "m.pte").write_bytes(program.buffer)
    program.write_tensor_data_to_file(tmp_path)
    files = [tmp_path / "m.pte", *tmp_path.glob("*.ptd")]
    assert len(files) == 1 + external
    module = Module(*files)
    train(module)
    module.save(files[-1])
    assert Module(*files).evaluate(X, LABELS) == module.evaluate(X, LABELS)
    assert_matches_eager(Module(*files), model, X, LABELS)


def test_what_executorchs_own_exporter_gets_wrong_is_refused(tmp_path):
    def module_with(layer):
        model = LossOnly(nn.Linear(4, 6), nn.Unflatten(1, (1, 1, 6)), layer)
        joint = _export_forward_backward(torch.export.export(model, (X, LABELS)))
        (tmp_path / "m.pte").write_bytes(to_edge(joint).to_executorch().buffer)
        return Module(tmp_path / "m.pte")

    with pytest.raises(firmstep.InvalidExternalData, match="gradient of max pooling"):
        module_with(nn.MaxPool2d((1, 2)))
    with pytest.raises(firmstep.InvalidArgument, match="cannot turn off its dropout"):
        module_with(nn.Dropout()).evaluate(X, LABELS)


class Indexed(nn.Embedding):
    def forward(self, tokens, labels, shares):
        scores = super().forward(tokens - 1 + (tokens == 0)).sum(1)
        picked = (scores * nn.functional.one_hot(labels.long(), 3)).sum(1)
        return nn.functional.binary_cross_entropy(picked.sigmoid(), shares)


def test_a_value_that_eager_refuses_is_found_however_it_is_used(tmp_path):
    model, good = Indexed(5, 3), (torch.arange(6).view(3, 2), LABELS.float(), LABELS / 2)
    export(model, good, tmp_path / "m.pte", xnnpack=False)
    module = Module(tmp_path / "m.pte")
    for index, place, value in (0, (2, 0), 6), (1, (0,), 3), (1, (2,), -1), (2, (1,), 2):
        batch = [tensor.clone() for tensor in good]
        batch[index][place] = value
        with pytest.raises((IndexError, RuntimeError)):
            model(*batch)
        message = f"input {index} .* holds {value}(.0)? in row {place[0]} "
        with pytest.raises(firmstep.InvalidArgument, match=message):
            module.forward_backward(*batch)


def test_batches_as_people_hold_them(model):
    module = Module("whole.pte")
    expected = module.forward_backward(X, LABELS)[0]
    locked = X.numpy().copy()
    locked.flags.writeable = False
    for x in (X.double(), np.asfortranarray(X), X.tolist(), locked, X.clone().requires_grad_()):
        assert module.forward_backward(x, LABELS.numpy().astype(np.uint8))[0] == expected
    for labels in (LABELS.int(), LABELS.double(), LABELS.numpy().astype(">i8"), LABELS.tolist()):
        assert module.forward_backward(X, labels)[0] == expected


def test_fit_takes_a_data_loader_with_a_short_last_batch(model):
    def trained(*data, **options):
        module = Module("whole.pte")
        session = firmstep.Session(module, firmstep.AdamW(module.parameters))
        return session.fit(*data, epochs=2, **options), module.evaluate(X, LABELS)

    rows = TensorDataset(torch.randn(11, 4).double(), torch.arange(11).int() % 3)
    assert trained(DataLoader(rows, 3)) == trained(*rows.tensors, shuffle=False)
    with pytest.raises(firmstep.InvalidArgument, match="DataLoader, not this TensorDataset"):
        trained(rows)
    with pytest.raises(firmstep.InvalidArgument, match="batches of 3, not of 1"):
        trained(DataLoader(rows))


@pytest.mark.parametrize("method", ["forward_backward", "evaluate"])
@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ((X,), "takes 2 inputs, not 1"),
        ((X[:2], LABELS[:2]), r"input 0 .* \(3, 4\), not \(2, 4\)"),
        ((X.T, LABELS), r"input 0 .* \(3, 4\), not \(4, 3\)"),
        ((X, LABELS[:, None]), r"input 1 .* \(3,\), not \(3, 1\)"),
        ((X, LABELS + 0.5), "input 1 .* int64, which cannot hold 0.5"),
        ((X, LABELS * np.nan), "input 1 .* int64, which cannot hold nan"),
        ((X, LABELS.numpy().astype(np.uint64) - 1), "cannot hold 18446744073709551615"),
        ((X.bfloat16(), LABELS), "input 0 .* array of numbers.*BFloat16"),
        ((X, LABELS + 3), "label .* out of range"),
        ((X, [0, 3, 9]), "input 1 .* holds 3 in row 1 .* out of range"),
        ((X, [-100, 1, -1]), "input 1 .* holds -1 in row 2 .* out of range"),
    ],
)
def test_a_bad_batch_is_named_and_changes_nothing(model, method, batch, message, capfd):
    module, untouched = Module("whole.pte"), Module("whole.pte")
    with pytest.raises(firmstep.InvalidArgument, match=message):
        getattr(module, method)(*batch)
    assert ".cpp" not in capfd.readouterr().err
    assert module.evaluate(X, LABELS) == untouched.evaluate(X, LABELS)
    assert module.forward_backward(X, LABELS)[0] == untouched.forward_backward(X, LABELS)[0]


def test_bad_files_are_named(model, tmp_path):
    whole, data = (tmp_path / "whole.pte").read_bytes(), (tmp_path / "split.ptd").read_bytes()
    inference = to_edge(torch.export.export(nn.ReLU(), (X,))).to_executorch().buffer
    for contents, message in [
        (b"", "not an ExecuTorch .pte"),
        (data, "not an ExecuTorch .pte"),
        (whole[: len(whole) // 2], "damaged"),
        (whole[:-1], "damaged"),
        (inference, "no gradients"),
    ]:
        (tmp_path / "bad.pte").write_bytes(contents)
        with pytest.raises(firmstep.InvalidExternalData, match=f"bad.pte.*{message}"):
            Module("bad.pte")
    with pytest.raises(firmstep.InvalidExternalData, match=r"weights are in a \.ptd"):
        Module("split.pte")
    with pytest.raises(firmstep.InvalidArgument, match=r"whole\.pte holds its own weights"):
        Module("whole.pte", "split.ptd")
    with pytest.raises(firmstep.NotFound, match=r"absent\.ptd"):
        Module("split.pte", "absent.ptd")
    with pytest.raises(firmstep.AccessFailed, match="folder"):
        Module(tmp_path)
    with pytest.raises(firmstep.InvalidArgument, match=r"in a \.ptd file"):
        Module("split.pte", "split.ptd").save("split.pte")


def test_copy_to_another_model_changes_nothing(model):
    other = Classifier(nn.Linear(4, 3), nn.BatchNorm1d(5))
    before = other.net[0].weight.clone()
    with pytest.raises(firmstep.InvalidArgument, match=r"'net\.1\.weight' of shape \(3,\)"):
        Module("whole.pte").copy_to(other)
    assert torch.equal(other.net[0].weight, before)
