"""firmstep.ort.Module over the real onnxruntime-training-cpu."""

import gc
import resource
import shutil

import numpy as np
import onnx
import pytest
from onnxruntime import InferenceSession
from onnxruntime.training import artifacts

import firmstep
from firmstep import ort
from ort_adapter.traces import FILES, NAMES, Trace, assert_close

TRACE = Trace("adamw_custom")
X, Y = TRACE.batch(0)
TRAINING, INITIAL, EVAL = (
    FILES / name for name in ("training_model.onnx", "initial.ckpt", "eval_model.onnx")
)


@pytest.fixture
def module():
    return ort.Module(TRAINING, INITIAL, EVAL)


@pytest.mark.parametrize("name", NAMES)
def test_a_session_follows_onnx_runtimes_own_run(name):
    trace = Trace(name)
    graph = FILES / "frozen_training_model.onnx" if name == "frozen" else TRAINING
    module = ort.Module(graph, INITIAL)
    assert list(module.parameters) == list(trace.data["names"])
    assert len(module.parameters) + len(module.frozen) == 4
    session = firmstep.Session(module, trace.optimizer(module.parameters))
    for index in range(10):
        loss = session.train_step(*trace.batch(index))
        assert loss == pytest.approx(trace.data["loss"][index], abs=1e-6)
        assert_close(module.parameters, trace.tensors("param", index))


def test_gradients_do_not_add_up_and_evaluation_leaves_them(module):
    module.forward_backward(*TRACE.batch(1))
    loss, gradients = module.forward_backward(X, Y)
    assert module.evaluate(X, Y) == loss
    assert module.evaluate(*TRACE.batch(1)) != loss
    assert gradients is module.gradients
    assert_close(gradients, TRACE.tensors("grad", 0))


def test_accumulated_halves_equal_the_whole_batch(module):
    session = firmstep.Session(module, firmstep.SGD(module.parameters, lr=1), accumulate=2)
    session.train_step(X[:3], Y[:3])
    session.train_step(X[3:], Y[3:])
    start, gradients = TRACE.tensors("init"), TRACE.tensors("grad", 0)
    assert_close(module.parameters, {name: start[name] - gradients[name] for name in start})


def test_fit_resumes_with_the_same_bits(tmp_path):
    data = TRACE.data["x"].reshape(-1, 8), TRACE.data["y"].reshape(-1)

    def fit(epochs, checkpoint=None):
        module = ort.Module(TRAINING, INITIAL)
        session = firmstep.Session(module, TRACE.optimizer(module.parameters))
        session.fit(*data, epochs=epochs, batch_size=16, checkpoint=checkpoint)
        return module.parameters

    halfway = fit(1, tmp_path / "c")
    resumed = fit(3, tmp_path / "c")
    assert_close(resumed, fit(3), 0)
    assert not np.array_equal(resumed["fc1.weight"], halfway["fc1.weight"])


def test_the_views_outlive_the_module():
    module = ort.Module(TRAINING, INITIAL)
    parameters, gradients = module.parameters, module.forward_backward(X, Y)[1]
    del module
    gc.collect()
    for _ in range(5):  # these would reuse freed memory
        zeros = {name: np.zeros_like(value) for name, value in parameters.items()}
        ort.Module(TRAINING, zeros).forward_backward(X, Y)
    assert_close(parameters, TRACE.tensors("init"), 0)
    assert_close(gradients, TRACE.tensors("grad", 0))


def test_a_nominal_checkpoint_gives_way_to_the_weights():
    """Through ONNX Runtime's own API, this is where its two segfaults lie."""
    with pytest.raises(firmstep.InvalidArgument, match=r"holds no weights.*fc1\.weight"):
        ort.Module(TRAINING, FILES / "nominal.ckpt")
    module = ort.Module(TRAINING, TRACE.tensors("init"))
    opt = firmstep.SGD(module.parameters, defer_state=True)
    opt.lr = 1
    before = firmstep.Session(module, opt).train_step(X, Y)
    assert before == pytest.approx(TRACE.data["loss"][0])
    assert module.forward_backward(X, Y)[0] < before


@pytest.mark.parametrize(
    "batch",
    [
        (X.astype(np.float64), Y.astype(np.int32)),
        (X, Y.astype(np.float64)),
        (X.astype(">f4"), Y.astype(">i8")),
        (X.tolist(), Y.tolist()),
        (np.asfortranarray(X), np.repeat(Y, 2)[::2]),
    ],
)
def test_batches_as_people_have_them(module, batch):
    assert module.forward_backward(*batch)[0] == module.evaluate(X, Y)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ((X,), r"takes 2 inputs, \['x', 'labels'\], not 1"),
        ((X[:, :3], Y), r"input 'x' must be float32 of shape \(None, 8\)"),
        ((X, Y / 2), "input 'labels' is int64, which cannot hold"),
        (([[1], [2, 3]], Y), "input 'x' must be an array of numbers"),
        ((X, np.full(Y.shape, 2**64 - 1, np.uint64)), "input 'labels' is int64, which cannot hold"),
        ((X[:2], [0, 3]), "input 'labels' holds 3 in row 1, but the loss takes labels from 0 to 2"),
        ((X[:2], [-100, 0]), "input 'labels' holds -100 in row 0"),
        ((X[:0], Y[:0]), "empty batch"),
        ((X, Y[:3]), "shape of logit and label does not match"),
    ],
)
def test_a_bad_batch_is_refused_and_leaves_no_trace(module, batch, message):
    module.forward_backward(*TRACE.batch(1))
    with pytest.raises(firmstep.InvalidArgument, match=message):
        module.forward_backward(*batch)
    assert_close(module.forward_backward(X, Y)[1], TRACE.tensors("grad", 0))


def test_a_row_whose_label_is_minus_one_is_left_out(module):
    loss, gradients = module.forward_backward(X[:-1], Y[:-1])
    gradients = {name: value.copy() for name, value in gradients.items()}
    assert module.forward_backward(X, [*Y[:-1], -1])[0] == pytest.approx(loss)
    assert_close(module.gradients, gradients)


def test_weights_and_graphs_that_do_not_belong_together():
    weights = TRACE.tensors("init")
    with pytest.raises(firmstep.InvalidArgument, match=r"'fc2.bias' must be float32 of shape \(3"):
        ort.Module(TRAINING, {**weights, "fc2.bias": np.zeros(4, np.float32)})
    with pytest.raises(firmstep.InvalidExternalData, match="not a training graph"):
        ort.Module(EVAL, weights)
    with pytest.raises(firmstep.InvalidArgument, match="pass eval_model"):
        ort.Module(TRAINING, weights).evaluate(X, Y)
    del weights["fc1.bias"]
    with pytest.raises(firmstep.InvalidArgument, match=r"trains \['fc1.bias'\]"):
        ort.Module(TRAINING, weights)


@pytest.mark.parametrize("location", ["../secret", "link", "{outside}/secret"])
def test_a_graph_cannot_name_data_outside_its_folder(location, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "secret").write_bytes(bytes(8))
    (tmp_path / "run/link").symlink_to("../secret")
    model = onnx.load(TRAINING)
    tensor = model.graph.initializer[0]
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value=location.format(outside=tmp_path))
    (tmp_path / "run/g.onnx").write_bytes(model.SerializeToString())
    for training, evaluation in (
        (tmp_path / "run/g.onnx", None),
        (TRAINING, tmp_path / "run/g.onnx"),
    ):
        with pytest.raises(firmstep.InvalidExternalData, match="out of its folder"):
            ort.Module(training, INITIAL, evaluation)


def test_the_exported_model_has_the_trained_weights(module, tmp_path):
    session = firmstep.Session(module, firmstep.AdamW(module.parameters, lr=0.1))
    for _ in range(2):  # training goes on after an export
        session.train_step(X, Y)
        module.export_for_inference(tmp_path / "m.onnx", ["out"])
        w = module.parameters
        hidden = np.maximum(X @ w["fc1.weight"].T + w["fc1.bias"], 0)
        (out,) = InferenceSession(tmp_path / "m.onnx").run(None, {"x": X})
        np.testing.assert_allclose(out, hidden @ w["fc2.weight"].T + w["fc2.bias"], atol=1e-5)


def test_a_failed_export_leaves_the_old_model(module, tmp_path):
    module.export_for_inference(path := tmp_path / "m.onnx", ["out"])
    old = path.read_bytes()
    with pytest.raises(firmstep.InvalidArgument, match="absent"):
        module.export_for_inference(path, ["absent"])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))  # as on a full disk
    try:
        with pytest.raises(firmstep.Error):
            module.export_for_inference(path, ["out"])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [old]


def test_an_export_replaces_neither_its_own_graphs_nor_another_kind_of_file(tmp_path):
    graph, weights = shutil.copy(EVAL, tmp_path), shutil.copy(INITIAL, tmp_path)
    module = ort.Module(TRAINING, weights, graph)
    for path, message in ((graph, "own graphs"), (weights, "is an ONNX Runtime checkpoint")):
        with pytest.raises(firmstep.InvalidArgument, match=message):
            module.export_for_inference(path, ["out"])
    assert all(path.read_bytes() == (FILES / path.name).read_bytes() for path in tmp_path.iterdir())


def test_a_model_with_external_data_is_exported_only_under_a_new_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ort._save, "_MAX_INLINE_BYTES", 0)
    module = ort.Module(TRAINING, INITIAL, EVAL)
    module.export_for_inference("m.onnx", ["out"])
    for path in ("m.onnx", tmp_path / "other.onnx"):
        with pytest.raises(firmstep.InvalidArgument, match="a new name with no folder"):
            module.export_for_inference(path, ["out"])
    assert InferenceSession("m.onnx").run(None, {"x": X})[0].shape == (len(X), 3)


def generate(graph, trainable, frozen, **options):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}')
    artifacts.generate_artifacts(model, trainable, frozen, artifacts.LossType.MSELoss, **options)


def test_artifacts_in_the_ort_format(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graph = "net (float[2, 1] x) => (float[2, 1] y) <float[1] w = {2}> { y = Mul(x, w) }"
    generate(graph, ["w"], [], optimizer=artifacts.OptimType.SGD, ort_format=True)
    module = ort.Module("training_model.ort", "checkpoint", "eval_model.ort")
    opt = ort.optimizer_from_graph("optimizer_model.ort", module.parameters, lr=0.25)
    ones = np.ones((2, 1))
    assert module.batch_size == 2
    assert firmstep.Session(module, opt).train_step(ones, ones) == 1
    assert module.evaluate(ones, ones) == 0.25


@pytest.mark.parametrize("suffix", ["onnx", "ort"])
def test_labels_are_checked_through_a_reshape_and_with_the_graphs_ignore_index(
    tmp_path, monkeypatch, suffix
):
    monkeypatch.chdir(tmp_path)
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        net (float[n, 2] x, int64[n, 1] y) => (float loss)
        <float[2] w = {1, 1}, int64[1] flat = {-1}> {
            scores = Mul(x, w)
            labels = Reshape(y, flat)
            loss, logs = SoftmaxCrossEntropyLoss<ignore_index = -100>(scores, labels)
        }""")
    artifacts.generate_artifacts(model, ["w"], ort_format=suffix == "ort")
    module, x = ort.Module(f"training_model.{suffix}", "checkpoint"), np.ones((2, 2))
    assert module.forward_backward(x, [[1], [-100]])[0] == pytest.approx(np.log(2))
    for label in (-1, 2):
        with pytest.raises(firmstep.InvalidArgument, match=f"'y' holds {label} in row 1"):
            module.forward_backward(x, [[1], [label]])


def test_running_statistics_are_the_buffers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    graph = """net (float[n, 2, 1] x) => (float[n, 2, 1] y)
        <float[2] scale = {1, 1}, float[2] bias = {0, 0}, float[2] mean = {0, 0},
         float[2] var = {1, 1}, float[1] gain = {2}> {
            z, mean2, var2 = BatchNormalization<training_mode = 1>(x, scale, bias, mean, var)
            y = Mul(z, gain)
        }"""
    generate(graph, ["scale", "bias"], ["mean", "var", "gain"])
    module = ort.Module("training_model.onnx", "checkpoint")
    assert (set(module.buffers), module.batch_size) == ({"mean", "var"}, None)
    x = np.arange(8).reshape(4, 2, 1)
    module.forward_backward(x, x)
    np.testing.assert_allclose(module.buffers["mean"], [0.3, 0.4], atol=1e-6)


def test_an_optimizer_takes_the_frozen_tensors_unasked():
    module = ort.Module(FILES / "frozen_training_model.onnx", INITIAL)
    opt = firmstep.SGD(module.parameters)
    checkpoint = opt.checkpoint()
    assert_close(checkpoint.frozen, module.frozen, 0)
    checkpoint.frozen["fc1.bias"][...] = 7
    opt.restore(checkpoint)
    assert (module.frozen["fc1.bias"] == 7).all()
    with pytest.raises(TypeError, match="would not see it"):
        module.parameters["fc2.bias"] = module.parameters["fc2.bias"] + 1
