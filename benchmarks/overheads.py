"""What importing firmstep costs, and what a Session adds to the same step written by hand."""

import compileall
import subprocess
import sys
from functools import partial

import numpy as np
from harness import WORKLOADS, Shapes, at_most, duration, print_table, race

import firmstep

IMPORT_TARGET_MS, STEP_TARGET_US = 30, 15
FIT_STEPS = 200
IMPORT = (
    "import time, numpy; t = time.perf_counter(); import firmstep; print(time.perf_counter() - t)"
)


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
    optimizer = firmstep.AdamW(module.parameters, threads=1)
    session = firmstep.Session(module, optimizer)
    x, y = np.ones((32 * FIT_STEPS, 64), np.float32), np.ones(32 * FIT_STEPS, np.int64)
    session.train_step(x, y)  # binds fixed buffers, which the loop by hand then uses too

    def by_hand() -> None:
        _, gradients = module.forward_backward(x, y)
        optimizer.step(None if fixed_buffers else gradients)

    calls = {
        "by hand": by_hand,
        "step": partial(session.train_step, x, y),
        "fit": partial(session.fit, x, y),
    }
    times = race(calls)
    added = times["step"] - times["by hand"], times["fit"] / FIT_STEPS - times["by hand"]
    return [
        name,
        "fixed" if fixed_buffers else "passed",
        duration(times["by hand"]),
        *(at_most(seconds * 1e6, STEP_TARGET_US, ".1f", " us") for seconds in added),
    ]


def main() -> None:
    compileall.compile_dir(firmstep.__path__[0], quiet=1)  # as an install does
    seconds = min(float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(5))
    print(
        "After NumPy, import firmstep takes", at_most(seconds * 1e3, IMPORT_TARGET_MS, ".1f", " ms")
    )
    print_table(
        "A Session's overhead a step (target)",
        ["Model", "Gradients", "By hand", "train_step adds", "fit adds, with batching"],
        [row(name, WORKLOADS[name], fixed) for name in ("mlp", "lora") for fixed in (True, False)],
    )


if __name__ == "__main__":
    main()
