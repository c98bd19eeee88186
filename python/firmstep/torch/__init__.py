"""Drop-in replacements for torch.optim.Adam, AdamW and SGD on the CPU."""

from ._algorithms import SGD, Adam, AdamW
from ._optimizer import Optimizer

__all__ = ["SGD", "Adam", "AdamW", "Optimizer"]
