"""Reading ONNX files, saving them again, and what is refused."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import firmstep
from engine.onnx_models.building import (
    ROWS,
    assert_fine_tunes,
    assert_predicts_like,
    labels,
    make_model,
    normal,
    write,
)

X, Y = normal(ROWS, 4), labels(3)
PORTS = "(float[N, 4] x) => (float[N, 3] y)"
LAYERS = PORTS + "{ a = Gemm(x, w, b)  y = MatMul(a, v) }"
WEIGHTS = {"w": (4, 5), "b": (5,), "v": (5, 3)}


def compiled(path, **options):
    return firmstep.compile(path, (X, Y), **{"loss": "cross_entropy", **options})


def test_weights_may_be_constant_nodes(tmp_path):
    nodes = """{ w = Constant<value = float[4, 3] {1, 0, 2, 0, 1, 0, 3, 1, 0, 1, 0, 1}>()
                 b = Constant<value_floats = [0.5, 0.1, 0.2]>()  y = Gemm(x, w, b) }"""
    path = write(tmp_path, PORTS + nodes)
    session = assert_fine_tunes(path, (X, Y), tmp_path, loss="cross_entropy")
    assert [*session.module.parameters] == ["w", "b"]


def test_a_models_own_functions_are_inlined(tmp_path):
    text = """{ y = custom.layer(x, w) }
        <domain: "custom", opset_import: ["" : 17]>
        layer (a, b) => (c) { product = MatMul(a, b)  c = Tanh(product) }"""
    path = write(tmp_path, PORTS + text, w=(4, 3))
    assert_fine_tunes(path, (X, Y), tmp_path, loss="cross_entropy")


def with_external_data(folder):
    folder.mkdir()
    options = {"save_as_external_data": True, "location": "weights.bin", "size_threshold": 0}
    onnx.save(make_model(LAYERS, **WEIGHTS), folder / "model.onnx", **options)
    return folder / "model.onnx"


def test_external_data_is_read_and_saved_inside_the_one_file(tmp_path):
    path = with_external_data(tmp_path / "source")
    assert_fine_tunes(path, (X, Y), tmp_path, loss="cross_entropy", freeze="v")
    assert {file.name for file in tmp_path.iterdir()} == {"source", "trained.onnx"}


@pytest.mark.parametrize("way", ["upwards", "absolute", "link", "linked folder", "sibling"])
def test_external_data_must_lie_in_the_models_folder(way, tmp_path):
    path = with_external_data(tmp_path / "source")
    outside = path.with_name("weights.bin").rename(tmp_path / "weights.bin")
    path.with_name("link").symlink_to(outside)
    path.with_name("folder").symlink_to(tmp_path)
    (tmp_path / "source.bin").write_bytes(outside.read_bytes())
    location = {
        "upwards": "../weights.bin",
        "absolute": str(outside),
        "link": "link",
        "linked folder": "folder/weights.bin",
        "sibling": "../source.bin",  # whose path starts like the folder's
    }[way]
    model = onnx.load(path, load_external_data=False)
    for tensor in model.graph.initializer:
        next(entry for entry in tensor.external_data if entry.key == "location").value = location
    path.write_bytes(model.SerializeToString())
    with pytest.raises(firmstep.InvalidExternalData, match="leads out of its folder"):
        compiled(path)


@pytest.mark.parametrize(
    "place",
    [
        lambda model: model.graph.node[0].attribute.add().t,
        lambda model: model.graph.node[0].attribute.add().g.initializer.add(),
        lambda model: model.graph.sparse_initializer.add().values,
        lambda model: model.functions.add().node.add().attribute.add().tensors.add(),
        lambda model: model.training_info.add().algorithm.initializer.add(),
    ],
    ids=["attribute", "subgraph", "sparse", "function", "training"],
)
def test_no_tensor_anywhere_in_a_model_reaches_outside(place, tmp_path):
    (tmp_path / "outside").write_bytes(bytes(4))
    (tmp_path / "source").mkdir()
    tensor = place(model := make_model(LAYERS, **WEIGHTS))
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="../outside")
    (path := tmp_path / "source/model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(firmstep.InvalidExternalData, match="leads out of its folder"):
        compiled(path)


def test_external_data_in_a_pipe_is_not_waited_for(tmp_path):
    data = (path := with_external_data(tmp_path / "source")).with_name("weights.bin")
    data.unlink()
    os.mkfifo(data)
    with pytest.raises(firmstep.AccessFailed, match="it is not a file"):
        compiled(path)


def test_a_damaged_or_foreign_file_is_named(tmp_path):
    path = with_external_data(tmp_path / "source")
    path.with_name("weights.bin").write_bytes(b"\1" * 90)
    with pytest.raises(firmstep.InvalidExternalData, match=r"weights\.bin is truncated"):
        compiled(path)
    model = make_model(LAYERS, **WEIGHTS)
    model.graph.initializer[0].raw_data = b"\0" * 8
    for data, cause in (
        (model.SerializeToString(), "is damaged"),
        (b"\x1c\0\0\0TFL3", "is a TensorFlow Lite model"),
        (b"\x08\x09\x12\xff", "is not an ONNX model"),
    ):
        path.write_bytes(data)
        with pytest.raises(firmstep.InvalidExternalData, match=rf"model\.onnx {cause}"):
            compiled(path)


def test_saving_changes_nothing_but_the_weights_and_may_replace_the_source(tmp_path):
    model = make_model(LAYERS, **WEIGHTS)
    onnx.helper.set_model_props(model, {"licence": "MIT"})
    onnx.save(model, path := tmp_path / "model.onnx")
    session = compiled(path).session(lr=0.1)
    session.module.save(path)
    assert onnx.load(path) == model
    session.train_step(X, Y)
    session.module.save(path)
    assert_predicts_like(session, path, X)


def test_saving_spares_a_file_of_another_kind(tmp_path):
    program = compiled(write(tmp_path, LAYERS, **WEIGHTS))
    program.save(tmp_path / "a.fprog")
    (tmp_path / "a.fprog").rename(tmp_path / "a.onnx")
    with pytest.raises(
        firmstep.InvalidArgument, match="is a firmstep program, which would be lost"
    ):
        program.session().module.save(tmp_path / "a.onnx")


def test_a_loaded_program_is_saved_into_the_source_that_it_is_given(tmp_path):
    path, trained = write(tmp_path, LAYERS, **WEIGHTS), tmp_path / "trained.onnx"
    compiled(path, freeze="v").save(tmp_path / "model.fprog")
    session = firmstep.load_program(tmp_path / "model.fprog").session(lr=0.1)
    with pytest.raises(firmstep.InvalidArgument, match=r"model\.fprog does not hold.* as source="):
        session.module.save(trained)
    for source in (path, trained):
        session.train_step(X, Y)
        session.module.save(trained, source=source)
        assert_predicts_like(session, trained, X)
    write(tmp_path, LAYERS, **{**WEIGHTS, "v": normal(5, 3)})
    with pytest.raises(firmstep.InvalidArgument, match="its graph or a frozen tensor differs"):
        session.module.save(trained, source=path)


def test_a_torch_model_cannot_be_saved_as_onnx(tmp_path):
    from torch import nn

    with pytest.raises(firmstep.InvalidArgument, match="was not compiled from an ONNX file"):
        compiled(nn.Linear(4, 3)).session().module.save(tmp_path / "model.onnx")


def test_it_needs_no_framework_and_gives_the_same_bytes_wherever_the_file_lies(tmp_path):
    script = """if True:
        import sys
        sys.modules.update(torch=None, onnxruntime=None)
        import firmstep, numpy as np
        batch = np.ones((6, 4)), np.ones(6, int)
        firmstep.compile("model.onnx", batch, loss="cross_entropy").save("theirs.fprog")"""
    compiled(write(tmp_path, LAYERS, **WEIGHTS)).save(tmp_path / "ours.fprog")
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert (tmp_path / "ours.fprog").read_bytes() == (tmp_path / "theirs.fprog").read_bytes()


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        ("[last] y = Atanh(z)", r"node 'last' \(Atanh\): firmstep does not have this operator"),
        ("y = custom.Relu(z)", r"node 'y' \(Relu\): it belongs to 'custom'"),
        ("y = Relu<slope = 2>(z)", r"\(Relu\): firmstep does not support the attribute slope"),
        ("y = Add(z, x)", r"\(Add\): the shapes \(6, 3\) and \(6, 4\) do not broadcast"),
        ("y = Relu(z, z)", r"\(Relu\): it cannot take 2 inputs"),
        ("y = Add(z, absent)", r"\(Add\): nothing before it makes 'absent'"),
        ("y = Cast<to = 10>(z)", r"\(Cast\): firmstep does not support a cast to float16"),
        ("y = Reshape(z, x)", r"\(Reshape\): 'x' must be a constant"),
        ("y = NonZero(z)", r"\(NonZero\): firmstep has this operator only for constants"),
        ("c = ConstantOfShape(huge) y = Add(z, c)", r"\(ConstantOfShape\): it makes a constant of"),
        ("c = Expand(huge, huge) y = Add(z, c)", r"\(Expand\): it makes a constant of over"),
        (
            "y = BatchNormalization<training_mode = 1>(z, b, b, b, b)",
            r"\(BatchNormalization\): .* export the model in evaluation mode",
        ),
        ("y = Gemm(x, w, x)", r"\(Gemm\): the shapes \(6, 4\) and \(6, 3\) do not broadcast"),
        (
            "u = Unsqueeze(z, last) y = MaxPool<kernel_shape = [0]>(u)",
            r"\(MaxPool\): \[0\] should be of length 1",
        ),
        ("y = Sigmoid(z)", "ends in a Sigmoid.* use binary_cross_entropy"),
    ],
)
def test_a_refusal_names_the_node_and_the_cause(ending, message, tmp_path):
    tensors = {"w": (4, 3), "b": (3,), "last": np.array([2]), "huge": np.array([1 << 40, 2])}
    with pytest.raises(firmstep.InvalidArgument, match=message):
        compiled(write(tmp_path, f"{PORTS} {{ z = MatMul(x, w) {ending} }}", **tensors))


@pytest.mark.parametrize(
    ("batch", "options", "message"),
    [
        ((X, Y), {}, "the batch needs 'x', but has 2 arrays; to train on targets, give loss="),
        ((X,), {}, r"first output has the shape \(6, 3\), so it is no loss"),
        ((X,), {"loss": "mse"}, "the batch needs 'x', the targets, but has 1 array$"),
        ((X.T, Y), {"loss": "mse"}, r"input 'x' has the shape \(rows, 4\), not \(4, 6\)"),
        ({"image": X, "y": Y}, {"loss": "mse"}, r"inputs are \['x'\], not \['image'\]"),
        ((X, Y), {"loss": "mse"}, "mse needs targets in the output's shape"),
        ((X, Y), {"loss": "cross_entropy", "train": ["head*"]}, r"'head\*' matches no"),
        ((X, Y), {"loss": "cross_entropy", "freeze": ["*"]}, "no weight that is trained"),
    ],
)
def test_a_wrong_call_is_explained(batch, options, message, tmp_path):
    with pytest.raises(firmstep.InvalidArgument, match=message):
        firmstep.compile(write(tmp_path, LAYERS, **WEIGHTS), batch, **options)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("(double[N, 4] x) => (double[N, 3] y) { y = MatMul(x, w) }", "input 'x' is float64"),
        ("(float[N, 4] x) => (int64[1, 4] y) { y = ArgMax(x) }", "no output of real numbers"),
    ],
)
def test_a_model_of_the_wrong_types_is_refused(text, message, tmp_path):
    with pytest.raises(firmstep.InvalidArgument, match=message):
        compiled(write(tmp_path, text, w=(4, 3)))
