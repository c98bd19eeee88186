"""Pre-trains a conv net on upright digits. Writes its C folder, and tilted digits for the device.

The images are scikit-learn's copy of "Optical Recognition of Handwritten Digits", by E. Alpaydin
and C. Kaynak, from the UCI Machine Learning Repository.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from scipy.ndimage import rotate
from sklearn.datasets import load_digits
from torch import nn

import firmstep

BATCH, EPOCHS, ADAPTATION_DIGITS, HELD_OUT_DIGITS = 8, 5, 400, 400  # as in main.c and digits.h
STEPS = EPOCHS * ADAPTATION_DIGITS // BATCH
SCHEDULE = firmstep.CosineSchedule(warmup_steps=STEPS // 20, total_steps=STEPS)
SETTINGS = {"lr": 0.01, "max_grad_norm": 1, "schedule": SCHEDULE}


def digits() -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Three sets with no image in common. The device sees only those that are tilted."""
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    upright, labels = images[order].reshape(-1, 1, 8, 8).astype(np.float32) / 16, labels[order]
    tilted = rotate(upright, 35, axes=(2, 3), reshape=False, order=1)
    first, second = ADAPTATION_DIGITS, ADAPTATION_DIGITS + HELD_OUT_DIGITS
    return {
        "adaptation": (tilted[:first], labels[:first]),
        "held_out": (tilted[first:second], labels[first:second]),
        "upright": (upright[second:], labels[second:]),
    }


def pretrained(images: np.ndarray, labels: np.ndarray) -> nn.Module:
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.Conv2d(1, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 16, 3), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Dropout(0.1), nn.Linear(144, 10)),
    )
    program = firmstep.compile(model, (images[:32], labels[:32]), loss="cross_entropy")
    session = program.session(lr=0.01)
    session.fit(images, labels, epochs=10)
    session.module.copy_to(model)
    return model


def initializer(value: object) -> str:
    if isinstance(value, list):
        return "{" + ", ".join(map(initializer, value)) + "}\n"
    return value.hex() + "f" if isinstance(value, float) else str(value)


def main(build: Path) -> None:
    sets = digits()
    model = pretrained(*sets.pop("upright"))
    batch = [array[:BATCH] for array in sets["adaptation"]]
    program = firmstep.compile(
        model, batch, loss="cross_entropy", freeze=["0.weight"], budget="88KiB", threads=1
    )
    program.save(build / "digits.fprog")
    program.save_c_folder(build / "model", **SETTINGS)

    lines = ['#include "digits.h"']
    for name, (images, labels) in sets.items():
        lines.append(f"const digit_image {name}_images[] = {initializer(images.tolist())};")
        lines.append(f"const digit_label {name}_labels[] = {initializer(labels.tolist())};")
    (build / "digits.c").write_text("\n".join([*lines, ""]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
