"""Trains a NumPy network on scikit-learn's handwritten digits, with 48 KiB for the optimizer."""

import argparse
import contextlib

import numpy as np
from sklearn.datasets import load_digits

import firmstep

BUDGET = "48KiB"
HIDDEN, BATCH, TRAINING_IMAGES = 64, 32, 1440
STEPS_PER_SAVE = 15
STEPS_PER_EPOCH = TRAINING_IMAGES // BATCH

Arrays = dict[str, np.ndarray]


def load_data() -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Training images and labels, then the held-out ones."""
    images, labels = load_digits(return_X_y=True)
    training, held_out = np.split(np.random.default_rng(0).permutation(1797), [TRAINING_IMAGES])
    images = (images / 16).astype(np.float32)
    return images[training], labels[training], images[held_out], labels[held_out]


def make_network(seed: int = 0) -> Arrays:
    rng = np.random.default_rng(seed)
    return {
        "hidden.weight": rng.standard_normal((64, HIDDEN), np.float32) / 8,
        "hidden.bias": np.zeros(HIDDEN, np.float32),
        "output.weight": rng.standard_normal((HIDDEN, 10), np.float32) / 8,
        "output.bias": np.zeros(10, np.float32),
    }


def forward(net: Arrays, images: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The hidden layer, and each digit's log probability."""
    hidden = np.maximum(images @ net["hidden.weight"] + net["hidden.bias"], 0)
    logits = hidden @ net["output.weight"] + net["output.bias"]
    logits -= logits.max(axis=1, keepdims=True)
    return hidden, logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def gradients(net: Arrays, images: np.ndarray, labels: np.ndarray) -> Arrays:
    """The backward pass, for the mean cross-entropy."""
    hidden, log_probabilities = forward(net, images)
    d_logits = (np.exp(log_probabilities) - np.eye(10, dtype=np.float32)[labels]) / len(labels)
    d_hidden = d_logits @ net["output.weight"].T * (hidden > 0)
    return {
        "hidden.weight": images.T @ d_hidden,
        "hidden.bias": d_hidden.sum(axis=0),
        "output.weight": hidden.T @ d_logits,
        "output.bias": d_logits.sum(axis=0),
    }


def evaluate(net: Arrays, images: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """Loss and accuracy."""
    _, log_probabilities = forward(net, images)
    loss = -log_probabilities[np.arange(len(labels)), labels].mean()
    return float(loss), float((log_probabilities.argmax(axis=1) == labels).mean())


def batch_at(step: int) -> np.ndarray:
    """A function of the step alone, so that a resumed run sees the same batches."""
    epoch, index = divmod(step, STEPS_PER_EPOCH)
    return np.random.default_rng(epoch).permutation(TRAINING_IMAGES).reshape(-1, BATCH)[index]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--checkpoint", metavar="PATH", help="resume from here, and save here")
    args = parser.parse_args()
    steps = args.epochs * STEPS_PER_EPOCH

    images, labels, *held_out = load_data()
    net = make_network()
    schedule = firmstep.CosineSchedule(warmup_steps=steps // 20, total_steps=steps)
    opt = firmstep.AdamW(net, lr=0.01, schedule=schedule, max_grad_norm=1.0, budget=BUDGET)
    print(firmstep.plan(net, "adamw"))
    print(f"\nmemory: {opt.memory} budget; backend: {opt.backend}\n")
    if args.checkpoint:
        with contextlib.suppress(firmstep.NotFound):  # the first run
            opt.load(args.checkpoint)
            print(f"resumed at step {opt.step_count}")

    while opt.step_count < steps:
        batch = batch_at(opt.step_count)
        opt.step(gradients(net, images[batch], labels[batch]))
        if args.checkpoint and opt.step_count % STEPS_PER_SAVE == 0:
            opt.save(args.checkpoint)
        epoch, within = divmod(opt.step_count, STEPS_PER_EPOCH)
        if within == 0:
            loss, accuracy = evaluate(net, *held_out)
            print(f"epoch {epoch:2}  lr {opt.lr:.5f}  held-out loss {loss:.4f}  {accuracy:.1%}")
    print(f"\nheld-out accuracy: {evaluate(net, *held_out)[1]:.1%}")


if __name__ == "__main__":
    main()
