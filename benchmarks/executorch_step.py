"""firmstep's AdamW step, with its checks, against ExecuTorch's SGD with momentum, from Python."""

import numpy as np
import torch
from executorch.extension.training import get_sgd_optimizer
from harness import BACKEND, UNTUNED, WORKLOADS, duration, on_each_backend, print_table, race, ratio

import firmstep

MODELS = {
    "mlp-100k": [(128, 784), (128,), (10, 128), (10,)],
    **{name: WORKLOADS[name] for name in ("lora", "mobilenet-v2", "resnet-18")},
    **{name: UNTUNED[name] for name in ("odd-gru", "many-small")},
}
TARGETS = {"mlp-100k": 2, "lora": 2}


def row(name: str) -> list[str]:
    random = np.random.default_rng(0)

    def arrays() -> dict[str, np.ndarray]:
        shapes = enumerate(MODELS[name])
        return {f"layers.{i}.weight": random.standard_normal(s, np.float32) for i, s in shapes}

    def tensors() -> dict[str, torch.Tensor]:
        return {key: torch.from_numpy(value) for key, value in arrays().items()}

    their_weights, their_gradients, gradients = tensors(), tensors(), arrays()
    theirs = get_sgd_optimizer(their_weights, 1e-3, 0.9)
    bound, passed, one_thread = (
        firmstep.AdamW(arrays(), threads=threads, backend=BACKEND) for threads in (None, None, 1)
    )
    bound.bind(gradients)  # as a Session does
    one_thread.bind(gradients)
    times = race(
        {
            "theirs": lambda: theirs.step(their_gradients),
            "bound": bound.step,
            "one thread": one_thread.step,
            "passed": lambda: passed.step(gradients),
        }
    )
    return [
        name,
        f"{sum(value.size for value in gradients.values()):,}",
        duration(times["theirs"]),
        duration(times["bound"]),
        ratio(times["theirs"], times["bound"], TARGETS.get(name)),
        ratio(times["theirs"], times["one thread"]),
        ratio(times["theirs"], times["passed"]),
    ]


def main() -> None:
    header = ["Model", "Weights", "Their SGD", "Our AdamW", "Gain", "One thread", "Not bound"]
    print_table("Against ExecuTorch's SGD with momentum", header, [row(name) for name in MODELS])


if __name__ == "__main__":
    on_each_backend(main)
