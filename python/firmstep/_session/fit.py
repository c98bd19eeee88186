"""The training loop over epochs."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Protocol

from .._base.errors import BadRow, InvalidArgument, NonFiniteGradient
from .._base.tensors import Array
from .batches import Rows, Stream
from .position import Epoch, Position
from .resume import Saver
from .validation import Validation


class Trainer(Protocol):
    """What the loop needs of a `Session`."""

    @property
    def pending_batches(self) -> int: ...

    def train_step(self, *batch: Any) -> float: ...

    def flush(self) -> None: ...


def _progress_bar(done: int, total: int) -> Any:
    from tqdm import tqdm

    return tqdm(initial=min(done, total), total=total or None, unit="batch")


def fit(
    session: Trainer,
    batches: Rows | Stream,
    epochs: range,
    saver: Saver | None,
    validation: Validation | None,
    on_epoch: Callable[[Epoch], object] | None,
    progress: bool,
) -> list[float]:
    def report(number: int) -> None:
        if on_epoch:
            with bar.external_write_mode() if bar is not None else nullcontext():
                on_epoch(position.epoch(number))
        elif validation and bar is not None:
            bar.write(str(position.epoch(number)), file=bar.fp)

    position = saver.start(batches, len(epochs)) if saver else Position()
    done = len(position.losses) * batches.count + position.batch
    with _progress_bar(done, len(epochs) * batches.count) if progress else nullcontext() as bar:
        for number in range(1, len(position.losses) + 1):
            report(number)
        for epoch in epochs[len(position.losses) :]:
            batch: list[Array] = []
            try:
                for batch in batches.epoch(epoch, position):
                    loss = session.train_step(*batch)
                    position.record(loss)
                    if saver and not session.pending_batches:  # a checkpoint holds no partial sum
                        saver.after_step(position)
                    if bar is not None:
                        bar.set_postfix_str(f"epoch {epoch + 1}, loss {loss:.4g}", refresh=False)
                        bar.update()
                short_step = session.pending_batches
                session.flush()
            except InvalidArgument as error:
                place = f"in epoch {epoch + 1}, after {position.batch} of its batches"
                error.args = (f"{error} ({place}{_likely_cause(error, batches, batch)})",)
                raise
            position.end_epoch(validation.measure(epoch) if validation else None)
            if saver and short_step:
                saver.after_step(position)
            report(len(position.losses))
    if saver:
        saver.finish(position)
    return position.losses


def _likely_cause(error: InvalidArgument, batches: Rows | Stream, batch: list[Array]) -> str:
    """The optimizer sees only gradients, so it cannot tell that the fault is in the data."""
    if isinstance(error, NonFiniteGradient) and isinstance(batches, Rows):
        return f"; {found}" if (found := batches.bad_number()) else ""
    if isinstance(error, BadRow) and isinstance(batches, Rows) and error.row < len(batches.latest):
        return f"; that is row {batches.latest[error.row]} of the data"
    if "(float64" in str(error) and any(array.dtype == "float64" for array in batch):
        return "; the data is float64, so convert it with astype(np.float32)"
    return ""
