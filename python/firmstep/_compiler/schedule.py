"""Chooses how to run a routine's steps."""

from collections.abc import Collection, Sequence

from .fuse import fuse
from .memory import Layout, lay_out
from .recompute import Passes, not_worth_keeping, recompute
from .stages import find_stages
from .steps import Buffer, Step


def schedule(
    steps: Sequence[Step], results: Collection[Buffer], loss: Buffer | None, threads: int
) -> Layout:
    if loss:
        passes = Passes(steps, loss, results)
        dropped, kept = not_worth_keeping(passes)
        steps = recompute(passes, (set(passes.saved) - dropped) | kept)
    layout = lay_out(find_stages(fuse(steps, results)), results, threads)
    layout.place()
    return layout
