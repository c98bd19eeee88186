"""`firmstep plan` walks the protobuf itself, so here it is held against the onnx library."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from firmstep.cli import main


@pytest.mark.parametrize("external", [False, True])
def test_it_finds_the_float_initializers(tmp_path, capsys, external):
    initializers = [
        numpy_helper.from_array(np.ones((300, 2, 129), np.float32), "große.weight"),
        numpy_helper.from_array(np.ones((), np.float16), "scale"),
        numpy_helper.from_array(np.arange(3), "reshape.to"),
        helper.make_tensor("listed", TensorProto.FLOAT, [2, 1], [1, 2]),
    ]
    value = helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 3])
    node = helper.make_node("LeakyRelu", ["x"], ["y"], alpha=0.1)
    model = helper.make_model(helper.make_graph([node], "graph", [value], [], initializers))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=external)
    assert main(["plan", str(tmp_path / "model.onnx"), "--json"]) == 0
    found = json.loads(capsys.readouterr().out)["trainable"]
    assert found == {"große.weight": [300, 2, 129], "scale": [], "listed": [2, 1]}
