"""The training loop over epochs."""

from __future__ import annotations

from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from ._batches import Batches
from ._resume import Position, Saver

if TYPE_CHECKING:
    from ._session import Session


def _progress_bar(done: int, total: int) -> Any:
    from tqdm import tqdm

    return tqdm(initial=min(done, total), total=total, unit="batch")


def fit(
    session: Session, batches: Batches, epochs: int, saver: Saver | None, progress: bool
) -> list[float]:
    position = saver.start() if saver else Position()
    done = len(position.losses) * batches.count + position.batch
    with _progress_bar(done, epochs * batches.count) if progress else nullcontext() as bar:
        for epoch in range(len(position.losses), epochs):
            for batch in batches.epoch(epoch, position.batch):
                loss = session.train_step(*batch)
                position.record(loss, batches.count)
                if position.batch == 0:
                    session.flush()
                if saver and not session.pending_batches:
                    saver.after_step(position)
                if bar is not None:
                    bar.set_postfix_str(f"epoch {epoch + 1}, loss {loss:.4g}", refresh=False)
                    bar.update()
    if saver:
        saver.finish(position)
    return position.losses
