"""Export PyTorch models for training in ExecuTorch, and run them beside a firmstep optimizer."""

from ._export import export
from ._module import Module

__all__ = ["Module", "export"]
