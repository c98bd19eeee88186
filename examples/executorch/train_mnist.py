"""Train the program from export_mnist.py. Run it in the folder that holds its files."""

import numpy as np

import firmstep
from firmstep.executorch import Module


def accuracy(module: Module, images: np.ndarray, labels: np.ndarray) -> float:
    correct = 0
    batches = len(labels) // module.batch_size
    for x, y in zip(np.split(images, batches), np.split(labels, batches), strict=True):
        module.evaluate(x, y)
        correct += np.sum(module.outputs[1].argmax(axis=1) == y)
    return 100 * correct / len(labels)


def main() -> None:
    module = Module("mnist.pte")
    optimizer = firmstep.AdamW(module.parameters, lr=3e-3, budget="48KiB")
    session = firmstep.Session(module, optimizer)
    print(session.footprint)
    # Unshuffled, so that it takes the same steps as train_mnist.cpp.
    session.fit(*np.load("train.npz").values(), epochs=3, shuffle=False, progress=True)
    print(f"test accuracy {accuracy(module, *np.load('test.npz').values()):.1f}%")
    module.save("trained.pte")


if __name__ == "__main__":
    main()
