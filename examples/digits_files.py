"""Writes an untrained conv net as net.onnx, and handwritten digits as train.csv and test.csv."""

import argparse
import csv
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
from sklearn.datasets import load_digits

NAMES = "zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"
TRAINING_IMAGES = 1437  # of 1,797
SHAPES = {"conv1": (12, 1, 3, 3), "conv2": (16, 12, 3, 3), "head": (10, 256)}
GRAPH = """
<ir_version: 8, opset_import: ["": 17]>
digits (float[rows, 1, 8, 8] pixels) => (float[rows, 10] probabilities) {
    brightest = Constant <value_float = 16.0> ()
    x = Div(pixels, brightest)
    a = Conv <pads = [1, 1, 1, 1]> (x, conv1_weight, conv1_bias)
    b = Relu(a)
    c = Conv <pads = [1, 1, 1, 1]> (b, conv2_weight, conv2_bias)
    d = Relu(c)
    e = MaxPool <kernel_shape = [2, 2], strides = [2, 2]> (d)
    f = Flatten(e)
    logits = Gemm <transB = 1> (f, head_weight, head_bias)
    probabilities = Softmax(logits)
}
"""


def write_model(path: Path) -> None:
    model, rng = onnx.parser.parse_model(GRAPH), np.random.default_rng(0)
    for layer, shape in SHAPES.items():
        weight = rng.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape)
        for name, values in (("weight", weight), ("bias", np.zeros(shape[0]))):
            tensor = onnx.numpy_helper.from_array(values.astype(np.float32), f"{layer}_{name}")
            model.graph.initializer.append(tensor)
    onnx.save(model, path)


def write_tables(training: Path, held_out: Path) -> None:
    images, labels = load_digits(return_X_y=True)
    parts = np.split(np.random.default_rng(0).permutation(len(images)), [TRAINING_IMAGES])
    for path, rows in zip((training, held_out), parts, strict=True):
        with path.open("w", newline="") as file:
            table = csv.writer(file)
            table.writerow([*(f"pixel_{number}" for number in range(64)), "digit"])
            table.writerows([*images[row].astype(int), NAMES[labels[row]]] for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=Path())
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    write_model(folder / "net.onnx")
    write_tables(folder / "train.csv", folder / "test.csv")


if __name__ == "__main__":
    main()
