"""`firmstep plan` finds an ONNX model's weights, wherever the model keeps them."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from firmstep.cli import main
from ort_adapter.traces import FILES


@pytest.fixture
def trainable(tmp_path, capsys):
    def run(model):
        if isinstance(model, onnx.ModelProto):
            onnx.save(model, model := tmp_path / "model")
        assert main(["plan", str(model), "--json"]) == 0
        return json.loads(capsys.readouterr().out)["trainable"]

    return run


def ones(shape, name="", dtype=np.float32):
    return numpy_helper.from_array(np.ones(shape, dtype), name)


def constant(name, **value):
    return helper.make_node("Constant", [], [name], **value)


def graph(*nodes, **fields):
    return helper.make_graph(nodes, "graph", [], [], **fields)


@pytest.mark.parametrize("external", [False, True])
def test_it_finds_the_float_initializers_without_their_data(tmp_path, trainable, external):
    initializers = [
        ones((300, 2, 129), "große.weight"),
        ones((), "scale", np.float16),
        ones(3, "reshape.to", np.int64),
        helper.make_tensor("listed", TensorProto.FLOAT, [2, 1], [1, 2]),
    ]
    node = helper.make_node("LeakyRelu", ["x"], ["y"], alpha=0.1)
    model, path = helper.make_model(graph(node, initializer=initializers)), tmp_path / "m.onnx"
    onnx.save(model, path, save_as_external_data=external, location="data")
    if external:
        (tmp_path / "data").unlink()
    assert trainable(path) == {"große.weight": [300, 2, 129], "scale": [], "listed": [2, 1]}


def test_it_finds_constants_of_every_form(trainable):
    def sparse(name):
        return helper.make_sparse_tensor(ones(1, name), ones(1, dtype=np.int64), [4, 5])

    nodes = (
        constant("weight", value=ones((256, 256), "not its name")),
        constant("list", value_floats=[1.0, 2.0]),
        constant("zero", value_float=0.0),
        constant("sparse", sparse_value=sparse("")),
        constant("axes", value=ones(2, dtype=np.int64)),
        constant("sizes", value_ints=[1, 2]),
        helper.make_node("ConstantOfShape", ["sizes"], ["filled"], value=ones(1)),
    )
    stored = {"initializer": [ones(256, "bias")], "sparse_initializer": [sparse("pruned")]}
    assert trainable(helper.make_model(graph(*nodes, **stored))) == {
        "bias": [256],
        "pruned": [4, 5],
        "weight": [256, 256],
        "list": [2],
        "zero": [],
        "sparse": [4, 5],
    }


def test_it_looks_into_subgraphs_and_functions(trainable):
    loop = helper.make_node("Loop", [], ["y"], body=graph(constant("deep", value=ones(7))))
    branches = {
        "else_branch": graph(initializer=[ones(2, "w")]),
        "then_branch": graph(loop, initializer=[ones(3, "w")]),
    }
    function = helper.make_function("own", "Layer", [], ["c"], [constant("c", value=ones(4))], [])
    nodes = (
        helper.make_node("If", ["flag"], ["y"], **branches),
        helper.make_node("Layer", [], ["z"], domain="own", gain=ones(5)),
    )
    found = trainable(helper.make_model(graph(*nodes), functions=[function]))
    assert found == {"w": [2], "w#2": [3], "deep": [7], "z.gain": [5], "c": [4]}


def test_a_training_model_trains_the_inputs_that_have_gradients(trainable):
    last = {"fc2.weight": [3, 13], "fc2.bias": [3]}
    first = {"fc1.weight": [13, 8], "fc1.bias": [13]}
    assert trainable(FILES / "training_model.onnx") == first | last
    assert trainable(FILES / "frozen_training_model.onnx") == last


def test_damage_never_ends_in_a_traceback(tmp_path, capsys):
    constants = graph(*(constant(f"c{index}", value=ones(2)) for index in range(9)))
    models = helper.make_model(constants), onnx.load(FILES / "training_model.onnx")
    rng, statuses = np.random.default_rng(0), set()
    for whole in (model.SerializeToString() for model in models):
        for at in rng.integers(len(whole), size=100):
            for damaged in whole[:at], whole[:at] + rng.bytes(2) + whole[at + 2 :]:
                (tmp_path / "bad.onnx").write_bytes(damaged)
                statuses.add(main(["plan", str(tmp_path / "bad.onnx")]))
    assert statuses == {0, 1}
