"""Writes the digits and the network's first weights: data.c, and model.safetensors to plan from.

The images are scikit-learn's copy of "Optical Recognition of Handwritten Digits", by E. Alpaydin
and C. Kaynak, from the UCI Machine Learning Repository.
"""

import sys
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from sklearn.datasets import load_digits

PIXELS, HIDDEN, CLASSES, TRAINING_DIGITS = 64, 32, 10, 1440  # as in network.h


def initializer(value: object) -> str:
    if isinstance(value, list):
        return "{" + ", ".join(map(initializer, value)) + "}\n"
    return value.hex() + "f" if isinstance(value, float) else str(value)


def main(folder: Path) -> None:
    rng = np.random.default_rng(0)
    weights = {
        "hidden.weight": rng.standard_normal((HIDDEN, PIXELS), np.float32) / 8,
        "hidden.bias": np.zeros(HIDDEN, np.float32),
        "output.weight": rng.standard_normal((CLASSES, HIDDEN), np.float32) / 8,
        "output.bias": np.zeros(CLASSES, np.float32),
    }
    images, labels = load_digits(return_X_y=True)
    digits = [[images[i].astype(int).tolist(), labels[i]] for i in rng.permutation(len(labels))]
    definitions = {
        "network initial_weights": [array.tolist() for array in weights.values()],
        "digit training_digits[]": digits[:TRAINING_DIGITS],
        "digit held_out_digits[]": digits[TRAINING_DIGITS:],
    }
    lines = [f"const {name} = {initializer(value)};" for name, value in definitions.items()]
    (folder / "data.c").write_text("\n".join(['#include "network.h"', *lines, ""]))
    save_file(weights, folder / "model.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
