"""How far a run has come."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .fingerprint import Fingerprint


class Epoch(NamedTuple):
    """The figures of a finished epoch. Those of validation are None without it."""

    number: int
    """From 1."""
    loss: float
    validation_loss: float | None = None
    accuracy: float | None = None
    """The share of the validation labels that the model gets right, if it tells classes."""

    def __str__(self) -> str:
        text = f"epoch {self.number}: loss {self.loss:.4g}"
        if self.validation_loss is not None:
            text += f", validation loss {self.validation_loss:.4g}"
        return text if self.accuracy is None else f"{text}, accuracy {self.accuracy:.1%}"


@dataclass
class Position:
    """The fingerprints are kept only for a source that cannot be read in advance."""

    losses: list[float] = field(default_factory=list)  # the mean of each finished epoch
    #: The validation loss and accuracy of each finished epoch that has them, by its number.
    validation: dict[str, tuple[float, float | None]] = field(default_factory=dict)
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

    def epoch(self, number: int) -> Epoch:
        return Epoch(number, self.losses[number - 1], *self.validation.get(str(number), ()))

    def end_epoch(self, validation: tuple[float, float | None] | None) -> None:
        self.losses.append(self.loss_sum / (self.finite_losses or math.nan))
        if validation:
            self.validation[str(len(self.losses))] = validation
        self.last_drawn, self.drawn = self.drawn, None
        self.batch, self.first_batch, self.loss_sum, self.finite_losses = 0, 0, 0.0, 0
