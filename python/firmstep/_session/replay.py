"""Draws a source's batches again, to find out whether a checkpoint was trained on them.

Unlike arrays, a DataLoader or a function can be known only by what it gives, and it may shuffle,
sample or augment at random. So its likeness to the checkpoint is judged against its likeness to
itself, from one draw to the next.
"""

import operator
import warnings
from collections.abc import Collection
from itertools import islice

from .batches import Stream, as_batch
from .fingerprint import SAMPLE_ROWS, Fingerprint, row_checksums
from .position import Position

_BEYOND_CHANCE = SAMPLE_ROWS * 3 // 8  # four standard deviations, at worst
_EXTRA_BATCHES = 8


def catch_up(stream: Stream, position: Position, finished: bool) -> bool:
    """Brings the source to the saved position. False if its data is not the checkpoint's."""
    epoch, exact = len(position.losses), True
    if saved := position.last_drawn:
        fresh, found = _draw(stream, epoch - 1, saved.sample)
        exact = fresh.order == saved.order
        if fresh.rows != saved.rows:
            if finished and not found:  # no row matches, and a refusal loses no training
                return False
            if stream.used_up or _is_other_epoch(stream, epoch - 1, fresh, found):
                return False
    if finished:
        return True
    if position.batch:
        saved = position.drawn
        repeated = stream.skip(epoch, position)
        if exact and not repeated and saved and not stream.used_up:
            if _is_other_start(stream, epoch, saved, position.batch):
                return False
            stream.skip(epoch, position)  # a loader may have only one iterator at a time
        exact &= repeated
    if not exact:
        warnings.warn(
            "the batches differ from those before the checkpoint, so the result will not be an "
            "unbroken run's, and a half-done epoch repeats some examples and misses others; to "
            "resume exactly, give fit a function of the epoch that returns the same batches every "
            "time",
            stacklevel=5,
        )
    return True


def _is_other_epoch(stream: Stream, epoch: int, fresh: Fingerprint, found: int) -> bool:
    """Whether the data has changed, given that a `fresh` draw has other rows than were saved.

    `found` is how many of the saved sample's rows it has.
    """
    again, refound = _draw(stream, epoch, fresh.sample)
    # Two draws can agree by chance if the source only drops a random row, so draw a third time.
    if again.rows == fresh.rows:
        return _draw(stream, epoch, ())[0].rows == fresh.rows
    return refound - found > _BEYOND_CHANCE


def _is_other_start(stream: Stream, epoch: int, saved: Fingerprint, batches: int) -> bool:
    """Whether the data has changed, given that the epoch began with other batches than before."""
    limit = batches + _EXTRA_BATCHES  # a source that tells no length may have no end
    fresh, found = _draw(stream, epoch, saved.sample, limit)
    again, refound = _draw(stream, epoch, fresh.sample[: len(saved.sample)], limit)
    if again.order == fresh.order:
        return True
    return (again.rows == fresh.rows and not found) or refound - found > _BEYOND_CHANCE


def _draw(
    stream: Stream, epoch: int, sample: Collection[int], limit: int | None = None
) -> tuple[Fingerprint, int]:
    """An epoch's fingerprint, and how many rows of `sample` it has."""
    source, drawn, missing = stream.open(epoch), Fingerprint(), set(sample)
    for batch in islice(source, limit and (operator.length_hint(source) or limit)):
        rows = row_checksums(as_batch(batch))
        drawn = drawn.plus(rows)
        missing.difference_update(rows)
    return drawn, sum(row not in missing for row in sample)
