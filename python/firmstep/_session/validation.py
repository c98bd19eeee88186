"""How a model does on data that it is not trained on."""

import math
from typing import Any

import numpy as np

from .._base.errors import InvalidArgument
from .batches import batches_of, holds_arrays
from .position import Position


class Validation:
    """`data` is a tuple of arrays, or a source of batches as for `fit`."""

    def __init__(self, session: Any, data: Any, epochs: int, size: int | None) -> None:
        self._session, module = session, session.module
        sizes = getattr(module, "evaluation_sizes", None) or session.batch_sizes
        size = size if holds_arrays(data) else None
        try:
            self._batches = batches_of([data], sizes, epochs, size, False, 0, saved=False)
            # A wrong shape shows now, and not after an epoch's work.
            if holds_arrays(data) or isinstance(data, list | tuple):
                session.eval_step(*next(self._batches.epoch(0, Position())))
        except InvalidArgument as error:
            raise InvalidArgument(f"{error} (in the validation data)") from None

    def measure(self, epoch: int, with_accuracy: bool = True) -> tuple[float, float | None]:
        """The loss and the accuracy, in which each batch counts by its rows."""
        accuracy_of = getattr(self._session.module, "accuracy", None) if with_accuracy else None
        rows, loss, correct, position = 0, 0.0, 0.0, Position()
        try:
            for batch in self._batches.epoch(epoch, position):
                size = len(np.atleast_1d(batch[0]))
                rows += size
                loss += size * self._session.eval_step(*batch)
                accuracy = accuracy_of(*batch) if accuracy_of else None
                correct += math.nan if accuracy is None else size * accuracy
                position.batch += 1
        except InvalidArgument as error:
            raise InvalidArgument(f"{error} (in validation batch {position.batch})") from None
        return loss / rows, None if math.isnan(correct) else correct / rows
