"""ONNX Runtime Training's optimizer graphs, checkpoints and training graphs."""

from ._load import load_checkpoint
from ._module import Module
from ._optimizer import optimizer_from_graph
from ._save import save_checkpoint
from ._storable import DataLossWarning

__all__ = [
    "DataLossWarning",
    "Module",
    "load_checkpoint",
    "optimizer_from_graph",
    "save_checkpoint",
]
