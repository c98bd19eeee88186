"""firmstep's checked AdamW step and its checkpoints against ONNX Runtime's. Run it in .venv-ort."""

import os
import tempfile
from contextlib import contextmanager

import numpy as np
import onnx
import onnxruntime
from harness import (
    BACKEND,
    UNTUNED,
    WORKLOADS,
    Shapes,
    duration,
    on_each_backend,
    print_table,
    race,
    ratio,
)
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


def their_optimizer(threads: int):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads  # 0 is its default
    state = api.CheckpointState.load_checkpoint("checkpoint")
    module = api.Module("training_model.onnx", state, session_options=options)
    module(BATCH)
    optimizer = api.Optimizer("optimizer_model.onnx", module)
    optimizer.module, optimizer.state = module, state  # which own the gradients and the weights
    return optimizer


def our_step(threads: int | None):
    module = firmstep.ort.Module("training_model.onnx", "checkpoint")
    optimizer = firmstep.ort.optimizer_from_graph(
        "optimizer_model.onnx", module.parameters, threads=threads, backend=BACKEND
    )
    optimizer.bind(module.forward_backward(BATCH)[1])  # as a Session does
    return optimizer.step


def step_row(name: str) -> list[str]:
    contenders = {"theirs": their_optimizer(0), "theirs alone": their_optimizer(1)}
    steps = {key: optimizer.step for key, optimizer in contenders.items()}
    times = race({**steps, "ours": our_step(None), "ours alone": our_step(1)})
    theirs = min(times[key] for key in contenders)
    return [
        name,
        f"{sum(np.prod(shape) for shape in MODELS[name]):,}",
        duration(theirs),
        duration(times["ours"]),
        ratio(theirs, times["ours"], TARGETS.get(name)),
        ratio(times["theirs alone"], times["ours alone"]),
    ]


def checkpoint_row(name: str) -> list[str]:
    """Weights and moments. Our save is atomic and synced, and ONNX Runtime's is neither."""
    optimizer = their_optimizer(0)
    optimizer.step()

    def their_save(sync: bool) -> None:
        api.CheckpointState.save_checkpoint(optimizer.state, "theirs", include_optimizer_state=True)
        if sync:
            with open("theirs") as file:
                os.fsync(file)

    their_save(sync=True)
    checkpoint = firmstep.ort.load_checkpoint("theirs")
    times = race(
        {
            "their load": lambda: api.CheckpointState.load_checkpoint("theirs"),
            "load": lambda: firmstep.ort.load_checkpoint("theirs"),
            "their save": lambda: their_save(sync=False),
            "their save, synced": lambda: their_save(sync=True),
            "save": lambda: firmstep.ort.save_checkpoint(checkpoint, "ours"),
        }
    )
    return [
        name,
        duration(times["load"]),
        ratio(times["their load"], times["load"]),
        duration(times["save"]),
        ratio(times["their save"], times["save"]),
        ratio(times["their save, synced"], times["save"]),
    ]


def main() -> None:
    onnxruntime.set_default_logger_severity(3)
    steps, checkpoints = [], []
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        for name, shapes in MODELS.items():
            write_artifacts(shapes)
            steps.append(step_row(name))
            checkpoints.append(checkpoint_row(name))
    header = ["Model", "Weights", "Their AdamW", "Ours", "Gain", "One thread each"]
    print_table("Against ONNX Runtime's AdamW", header, steps)
    header = ["Model", "Our load", "Gain", "Our save", "Gain", "Gain if theirs is synced"]
    print_table("Against ONNX Runtime's checkpoints", header, checkpoints)


if __name__ == "__main__":
    on_each_backend(main)
