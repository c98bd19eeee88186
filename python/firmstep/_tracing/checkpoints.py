"""Runs activation checkpoints as the plain calls that they wrap."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

from torch.utils import checkpoint


@contextmanager
def tracing_through_checkpoints() -> Iterator[None]:
    """While active, `torch.utils.checkpoint` keeps its activations and recomputes nothing.

    Models and transformers import `checkpoint` by name, so it is too late to replace that.
    This replaces what it calls: one thing if it is reentrant, and another if not.
    """
    with (
        patch.object(checkpoint.CheckpointFunction, "apply", lambda run, _, *inputs: run(*inputs)),
        patch.object(checkpoint, "_checkpoint_hook", nullcontext),
    ):
        yield
