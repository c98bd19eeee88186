"""The training loop over epochs."""

from __future__ import annotations

import math
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ._batches import Batches

if TYPE_CHECKING:
    from ._session import Session


@dataclass
class Position:
    """How far a run has come."""

    losses: list[float] = field(default_factory=list)  # the mean of each finished epoch
    batch: int = 0  # within the epoch under way
    loss_sum: float = 0.0
    finite_losses: int = 0

    def record(self, loss: float, batches_per_epoch: int) -> None:
        if math.isfinite(loss):
            self.loss_sum += loss
            self.finite_losses += 1
        self.batch += 1
        if self.batch == batches_per_epoch:
            self.losses.append(self.loss_sum / (self.finite_losses or math.nan))
            self.batch, self.loss_sum, self.finite_losses = 0, 0.0, 0


def _progress_bar(done: int, total: int) -> Any:
    from tqdm import tqdm

    return tqdm(initial=min(done, total), total=total, unit="batch")


def fit(session: Session, batches: Batches, epochs: int, progress: bool) -> list[float]:
    position = Position()
    done = len(position.losses) * batches.count + position.batch
    with _progress_bar(done, epochs * batches.count) if progress else nullcontext() as bar:
        for epoch in range(len(position.losses), epochs):
            for batch in batches.epoch(epoch, position.batch):
                loss = session.train_step(*batch)
                position.record(loss, batches.count)
                if position.batch == 0:
                    session.flush()
                if bar is not None:
                    bar.set_postfix_str(f"epoch {epoch + 1}, loss {loss:.4g}", refresh=False)
                    bar.update()
    return position.losses
