"""How far a run has come."""

import math
from dataclasses import dataclass, field


@dataclass
class Position:
    losses: list[float] = field(default_factory=list)  # the mean of each finished epoch
    # Within the epoch under way:
    batch: int = 0
    first_batch: int = 0  # its checksum, if the order is not ours to repeat
    loss_sum: float = 0.0
    finite_losses: int = 0

    def record(self, loss: float) -> None:
        if math.isfinite(loss):
            self.loss_sum += loss
            self.finite_losses += 1
        self.batch += 1

    def end_epoch(self) -> None:
        self.losses.append(self.loss_sum / (self.finite_losses or math.nan))
        self.batch, self.first_batch, self.loss_sum, self.finite_losses = 0, 0, 0.0, 0
