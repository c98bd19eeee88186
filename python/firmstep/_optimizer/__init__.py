"""The optimizers over NumPy arrays: groups, state, planning, and saving a live optimizer."""

from .optimizer import Memory, StepInfo

__all__ = ["Memory", "StepInfo"]  # pickles from version 0.1.0 look for them here
