"""What Session adds to a step, over the same calls written by hand."""

import numpy as np
from harness import (
    BACKEND,
    UNTUNED,
    WORKLOADS,
    Shapes,
    duration,
    on_each_backend,
    print_table,
    race,
)

import firmstep

TARGET = 15e-6
FIT_STEPS = 200


class Idle:
    """A module that computes nothing, so that all the time is the optimizer's and the session's."""

    def __init__(self, shapes: Shapes, fixed_buffers: bool) -> None:
        self.parameters = {str(i): np.ones(shape, np.float32) for i, shape in enumerate(shapes)}
        self.result = {name: value.copy() for name, value in self.parameters.items()}
        if fixed_buffers:
            self.gradients = self.result

    def forward_backward(self, x: np.ndarray, y: np.ndarray) -> tuple[float, dict]:
        return 1.0, self.result


def row(name: str, shapes: Shapes, fixed_buffers: bool) -> list[str]:
    module = Idle(shapes, fixed_buffers)
    optimizer = firmstep.AdamW(module.parameters, threads=1, backend=BACKEND)
    session = firmstep.Session(module, optimizer)
    x, y = np.ones((32 * FIT_STEPS, 64), np.float32), np.ones(32 * FIT_STEPS, np.int64)
    session.train_step(x, y)  # binds fixed buffers, which the loop by hand then uses too

    def by_hand() -> None:
        _, gradients = module.forward_backward(x, y)
        optimizer.step(None if fixed_buffers else gradients)

    times = race(
        {
            "by hand": by_hand,
            "step": lambda: session.train_step(x, y),
            "fit": lambda: session.fit(x, y),
        }
    )
    added = times["step"] - times["by hand"], times["fit"] / FIT_STEPS - times["by hand"]
    return [
        name,
        "fixed" if fixed_buffers else "passed",
        duration(times["by hand"]),
        *(duration(seconds) + ("" if seconds < TARGET else " MISSED") for seconds in added),
    ]


def main() -> None:
    models = {name: WORKLOADS[name] for name in ("mlp", "lora")} | {"odd-gru": UNTUNED["odd-gru"]}
    print_table(
        f"Session's overhead a step (target: under {duration(TARGET)})",
        ["Model", "Gradients", "By hand", "train_step adds", "fit adds, with batching"],
        [row(name, shapes, fixed) for name, shapes in models.items() for fixed in (True, False)],
    )


if __name__ == "__main__":
    on_each_backend(main)
