"""A plain NumPy module, and data for it."""

import numpy as np


class Regression:
    def __init__(self):
        self.parameters = {"w": np.zeros((5, 3), np.float32), "b": np.zeros(3, np.float32)}
        self.seen = []

    def forward_backward(self, x, y):
        self.seen.append(x[:, 0].tolist())
        error = x @ self.parameters["w"] + self.parameters["b"] - y
        slope = 2 * error / error.size
        return np.mean(error**2), {"w": x.T @ slope, "b": slope.sum(0)}


class FixedBuffers(Regression):
    """Like an engine: one batch size, and gradients that it overwrites."""

    batch_size = 8
    planned_bytes = 1000

    def __init__(self):
        super().__init__()
        self.gradients = {name: np.empty_like(value) for name, value in self.parameters.items()}

    def forward_backward(self, x, y):
        loss, gradients = super().forward_backward(x, y)
        for name, value in gradients.items():
            self.gradients[name][...] = value
        return loss, self.gradients


def data(rows=50):
    x = np.random.default_rng(0).standard_normal((rows, 5), np.float32)
    return x, x[:, :3] * 2 - x[:, 2:] + 1


def weights(module):
    return b"".join(value.tobytes() for value in module.parameters.values())
