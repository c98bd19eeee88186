"""Fine-tunes what prepare.py wrote, inside its budget, with nothing but firmstep and NumPy."""

import resource
import sys
import time

import numpy as np

import firmstep

LEARNING_RATE = 1e-3


def peak_mib() -> float:
    """Of this whole process, with the frozen weights that it has mapped from the file."""
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


def main() -> None:
    text = np.load("text.npz")
    program = firmstep.load_program("smollm.fprog")
    session = program.session(lr=LEARNING_RATE)
    held_out, losses = text["held_out"], []
    before = session.module.evaluate(held_out, held_out)
    for step, ids in enumerate(text["training"], 1):
        start = time.perf_counter()
        losses.append(session.train_step(ids, ids))
        print(f"step {step:2}: loss {losses[-1]:.4f}, {time.perf_counter() - start:.1f} s")
    after = session.module.evaluate(held_out, held_out)

    session.optimizer.save("adapter.fstep")  # the adapter and its moments, without frozen weights
    np.savez("losses.npz", training=losses, held_out=after)
    print(f"held-out loss {before:.4f} before, {after:.4f} after")
    print(f"arena {program.plan.nbytes / 2**20:.1f} MiB, whole process {peak_mib():.0f} MiB")


if __name__ == "__main__":
    main()
