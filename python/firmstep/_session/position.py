"""How far a run has come."""

import math
from dataclasses import dataclass, field
from typing import Any

from .fingerprint import Fingerprint


@dataclass
class Position:
    """The fingerprints are kept only for a source that cannot be read in advance."""

    losses: list[float] = field(default_factory=list)  # the mean of each finished epoch
    last_drawn: Fingerprint | None = None  # of the last finished epoch
    # Within the epoch under way:
    batch: int = 0
    drawn: Fingerprint | None = None
    first_batch: int = 0  # its checksum, which is all that an older checkpoint has of the data
    loss_sum: float = 0.0
    finite_losses: int = 0

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Position":
        drawn = {k: Fingerprint(*fields[k]) for k in ("drawn", "last_drawn") if fields.get(k)}
        return cls(**{**fields, **drawn})

    def record(self, loss: float) -> None:
        if math.isfinite(loss):
            self.loss_sum += loss
            self.finite_losses += 1
        self.batch += 1

    def end_epoch(self) -> None:
        self.losses.append(self.loss_sum / (self.finite_losses or math.nan))
        self.last_drawn, self.drawn = self.drawn, None
        self.batch, self.first_batch, self.loss_sum, self.finite_losses = 0, 0, 0.0, 0
