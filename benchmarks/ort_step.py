"""Prints the seconds of ONNX Runtime Training's AdamW step and of ours, for optimizers.py.

It runs in .venv-ort, and both step on the same training artifacts.
"""

import os
import sys
import tempfile

import numpy as np
import onnx
import onnxruntime
from harness import BACKEND, WORKLOADS, Shapes, race
from onnx import helper, numpy_helper
from onnxruntime.training import api, artifacts

import firmstep.ort

BATCH = np.ones((), np.float32)


def write_artifacts(shapes: Shapes) -> None:
    """For the loss x + sum(tanh(w)), which gives each weight a gradient of its own."""
    random = np.random.default_rng(0)
    names = [f"layers.{index}.weight" for index in range(len(shapes))]
    weights = [random.standard_normal(shape, np.float32) for shape in shapes]
    nodes, total = [], "x"
    for name in names:
        nodes += [
            helper.make_node("Tanh", [name], [f"{name}.tanh"]),
            helper.make_node("ReduceSum", [f"{name}.tanh"], [f"{name}.sum"], keepdims=0),
            helper.make_node("Add", [total, f"{name}.sum"], [total := f"{name}.total"]),
        ]
    x, loss = (helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, []) for n in ("x", total))
    tensors = list(map(numpy_helper.from_array, weights, names))
    graph = helper.make_graph(nodes, "model", [x], [loss], tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])
    artifacts.generate_artifacts(model, names, optimizer=artifacts.OptimType.AdamW)


def their_optimizer(threads: int):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads  # 0 is its default
    state = api.CheckpointState.load_checkpoint("checkpoint")
    module = api.Module("training_model.onnx", state, session_options=options)
    module(BATCH)
    optimizer = api.Optimizer("optimizer_model.onnx", module)
    optimizer.module, optimizer.state = module, state  # which own the gradients and the weights
    return optimizer


def our_step():
    module = firmstep.ort.Module("training_model.onnx", "checkpoint")
    optimizer = firmstep.ort.optimizer_from_graph(
        "optimizer_model.onnx", module.parameters, backend=BACKEND
    )
    optimizer.bind(module.forward_backward(BATCH)[1])  # as a Session does
    return optimizer.step


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_artifacts(WORKLOADS[sys.argv[1]])
        steps = {"default": their_optimizer(0).step, "one thread": their_optimizer(1).step}
        times = race({**steps, "ours": our_step()})
    print(min(times[name] for name in steps), times["ours"])


if __name__ == "__main__":
    main()
