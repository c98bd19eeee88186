"""The front end for torch modules."""

from .model import TorchModel

__all__ = ["TorchModel"]
