"""The other ways to train and run a model. Each serves from a process of its own, which may be in
another environment, so nothing here imports firmstep."""

import json
import os
import subprocess
import sys
import tempfile
import traceback
from functools import partial
from pathlib import Path

import numpy as np
import torch
from models import workload
from turns import take_turn

#: Small, so that the loss on a fixed batch never gets near enough to 0 for slow subnormal numbers.
LEARNING_RATE = 1e-5


def torch_step(model, batch, forward=None):
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    forward = model if forward is None else forward

    def step():
        loss = forward(*batch)[0]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def channels_last_step(model, batch):
    x = batch[0].contiguous(memory_format=torch.channels_last)
    return torch_step(model.to(memory_format=torch.channels_last), (x, *batch[1:]))


def compiled_step(model, batch):
    """The compiler chooses channels-last by itself."""
    torch.compiler.reset()  # the models share classes, and would count as recompilations
    return torch_step(model, batch, torch.compile(model, dynamic=False))


def jax_step(model, batch):
    from jax_peer import training_step

    return training_step(model, batch, LEARNING_RATE)


def _ort_options():
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    return options


def ort_step(model, batch):
    import onnx
    from onnxruntime.training import api, artifacts

    net = torch.nn.Sequential(model.net, torch.nn.Flatten(0, -2))
    mode = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
    torch.onnx.export(net, batch[:1], "net.onnx", dynamo=False, opset_version=17, **mode)
    graph = onnx.load("net.onnx")
    trained = [name for name, _ in net.named_parameters()]
    frozen = [tensor.name for tensor in graph.graph.initializer if tensor.name not in trained]
    if len(batch) == 1:
        loss, targets = artifacts.LossType.MSELoss, batch[0].flatten(0, -2)
    else:
        loss, targets = artifacts.LossType.CrossEntropyLoss, batch[1].flatten()
    artifacts.generate_artifacts(graph, trained, frozen, loss, artifacts.OptimType.AdamW)

    state = api.CheckpointState.load_checkpoint("checkpoint")
    module = api.Module("training_model.onnx", state, session_options=_ort_options()).train()
    optimizer = api.Optimizer("optimizer_model.onnx", module)
    optimizer.set_learning_rate(LEARNING_RATE)
    arrays = batch[0].numpy(), targets.numpy()

    def step(keep_alive=state):
        loss = module(*arrays)
        optimizer.step()
        module.lazy_reset_grad()
        return loss

    return step


def ort_prediction(model, batch):
    from onnxruntime import InferenceSession

    torch.onnx.export(model.net.eval(), batch[:1], "net.onnx", dynamo=False, input_names=["x"])
    run, inputs = InferenceSession("net.onnx", _ort_options()).run, {"x": batch[0].numpy()}
    return lambda: run(None, inputs)[0]


CALLS = {
    "eager": torch_step,
    "channels-last": channels_last_step,
    "compile": compiled_step,
    "jax": jax_step,
    "ort": ort_step,
    "predict": ort_prediction,
}


def first_results(call) -> list[float]:
    """Numbers by which to see that two contenders do the same work."""
    return np.concatenate([np.asarray(call()).ravel()[:16] for _ in range(3)]).tolist()


class PeerFailed(Exception):
    pass


class Peer:
    """Starts `serve`. Its log, and the caches of torch.compile and JAX, go into `folder`."""

    def __init__(self, name: str, threads: int, folder: Path, python: str = sys.executable) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.log = folder / f"{name}-{threads}.log"
        caches = {
            "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"),
            "JAX_COMPILATION_CACHE_DIR": str(folder / "jax"),
            "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
        }
        command = [python, __file__, name, str(threads)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
        with self.log.open("w") as log:
            self._process = subprocess.Popen(command, stderr=log, env=os.environ | caches, **pipes)

    def __enter__(self) -> "Peer":
        return self

    def __exit__(self, *error) -> None:
        self._process.communicate()

    def load(self, model: str, rows: int | None = None) -> None:
        """Returns at once, so that all peers get ready together. `answer` has `first_results`."""
        self._ask(model=model, rows=rows)

    def turn(self, seconds: float) -> list[float]:
        self._ask(seconds=seconds)
        return self.answer()

    def _ask(self, **request) -> None:
        print(json.dumps(request), file=self._process.stdin)

    def answer(self) -> list[float]:
        if not (line := self._process.stdout.readline()):
            sys.exit(f"a peer's process ended; see {self.log}")
        if (answer := json.loads(line)) is None:
            raise PeerFailed(f"fails; see {self.log}")
        return answer


def serve(name: str, threads: int) -> None:
    """Answers each line of JSON with another."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # libraries print too
    torch.set_num_threads(threads)
    if name == "jax":  # it starts a thread for each core that it may use
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    turn = None
    for request in map(json.loads, sys.stdin):
        if "seconds" in request:
            answer = turn(request["seconds"])
        else:
            model, batch = workload(request["model"])
            try:
                call = CALLS[name](model, tuple(x[: request["rows"]] for x in batch))
                answer, turn = first_results(call), partial(take_turn, call)
            except ImportError:
                raise
            except Exception:  # a peer that cannot take one model may take the next
                traceback.print_exc()
                answer = None
        print(json.dumps(answer), file=answers)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        serve(sys.argv[1], int(sys.argv[2]))
