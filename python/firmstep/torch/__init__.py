"""Drop-in replacements for torch.optim.AdamW and torch.optim.SGD on the CPU."""

from ._algorithms import SGD, AdamW
from ._optimizer import Optimizer

__all__ = ["SGD", "AdamW", "Optimizer"]
