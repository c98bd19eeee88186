"""firmstep's AdamW step, with its checks, against ONNX Runtime's. Run it in .venv-ort."""

import os
import tempfile
from contextlib import contextmanager

import numpy as np
import onnx
import onnxruntime
from harness import UNTUNED, WORKLOADS, Shapes, duration, print_table, race, ratio
from onnx import helper, numpy_helper
from onnxruntime.training import api, artifacts

import firmstep.ort

MODELS = {
    "mlp-100k": [(128, 784), (128,), (10, 128), (10,)],
    **{name: WORKLOADS[name] for name in ("lora", "mlp", "mobilenet-v2", "resnet-18")},
    **{name: UNTUNED[name] for name in ("odd-gru", "many-small")},
}
TARGETS = {"mlp-100k": 2, "lora": 2}
BATCH = np.ones((), np.float32)


@contextmanager
def without_stderr():
    with open(os.dup(2), "w") as stderr, open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)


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
    with without_stderr():  # it logs each graph pass, whatever severity is set
        artifacts.generate_artifacts(model, names, optimizer=artifacts.OptimType.AdamW)


def their_step(threads: int):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads  # 0 is its default
    state = api.CheckpointState.load_checkpoint("checkpoint")
    module = api.Module("training_model.onnx", state, session_options=options)
    module(BATCH)
    optimizer = api.Optimizer("optimizer_model.onnx", module)
    optimizer.module = module  # which owns the gradients
    return optimizer.step


def our_step(threads: int | None):
    module = firmstep.ort.Module("training_model.onnx", "checkpoint")
    optimizer = firmstep.ort.optimizer_from_graph(
        "optimizer_model.onnx", module.parameters, threads=threads
    )
    optimizer.bind(module.forward_backward(BATCH)[1])  # as a Session does
    return optimizer.step


def row(name: str) -> list[str]:
    write_artifacts(MODELS[name])
    contenders = {"theirs": their_step(0), "theirs alone": their_step(1)}
    times = race({**contenders, "ours": our_step(None), "ours alone": our_step(1)})
    theirs = min(times[key] for key in contenders)
    return [
        name,
        f"{sum(np.prod(shape) for shape in MODELS[name]):,}",
        duration(theirs),
        duration(times["ours"]),
        ratio(theirs, times["ours"], TARGETS.get(name)),
        ratio(times["theirs alone"], times["ours alone"]),
    ]


if __name__ == "__main__":
    onnxruntime.set_default_logger_severity(3)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        rows = [row(name) for name in MODELS]
    header = ["Model", "Weights", "Their AdamW", "Ours", "Gain", "One thread each"]
    print_table("Against ONNX Runtime's AdamW", header, rows)
