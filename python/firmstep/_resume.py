"""Keeps a run's place in its checkpoint, so that it continues exactly where it was saved."""

import json
import math
import time
from dataclasses import asdict, dataclass, field
from typing import Any

from ._checkpoint.reading import outline_checkpoint
from ._errors import InvalidExternalData, NotFound
from ._files import FilePath
from ._optimizer import Optimizer

_PROPERTY = "firmstep.fit"
_SECONDS_BETWEEN_SAVES = 30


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


class Saver:
    """`run` holds all that decides the batches: a checkpoint of any other run is refused."""

    def __init__(
        self, optimizer: Optimizer, path: FilePath, every: int | None, run: dict[str, Any]
    ) -> None:
        self._optimizer, self._path, self._every, self._run = optimizer, path, every, run
        self._restart_interval()

    def _restart_interval(self) -> None:
        self._steps, self._deadline = 0, time.monotonic() + _SECONDS_BETWEEN_SAVES

    def start(self) -> Position:
        try:
            saved = outline_checkpoint(self._path).properties.get(_PROPERTY)
        except NotFound:
            self._save(Position())  # a path that cannot be written shows now, not after the work
            return Position()
        position = self._parse(saved)
        _load_keeping_settings(self._optimizer, self._path)
        del self._optimizer.properties[_PROPERTY]  # it would be stale in the user's own saves
        return position

    def _parse(self, saved: Any) -> Position:
        try:
            record = json.loads(saved)
            differing = [key for key, value in self._run.items() if record["run"][key] != value]
            position = Position(**record["position"])
        except (KeyError, TypeError, ValueError):
            raise InvalidExternalData(
                f"{self._path} was not written by fit, so it has no place to resume from; "
                "load it into the optimizer, and give fit another path"
            ) from None
        if differing:
            raise InvalidExternalData(
                f"{self._path} is from a run that differs in its {' and '.join(differing)}; "
                "restore that to resume, or give another path to start afresh"
            )
        return position

    def after_step(self, position: Position) -> None:
        self._steps += 1
        if self._steps == self._every if self._every else time.monotonic() >= self._deadline:
            self._save(position)

    def finish(self, position: Position) -> None:
        if self._steps:
            self._save(position)

    def _save(self, position: Position) -> None:
        record = json.dumps({"run": self._run, "position": asdict(position)})
        self._optimizer.save(self._path, properties={_PROPERTY: record})
        self._restart_interval()


def _load_keeping_settings(optimizer: Optimizer, path: FilePath) -> None:
    """A plain load would silently undo a new rate or a longer schedule."""
    wanted, norm = [group.settings for group in optimizer.groups], optimizer.max_grad_norm
    optimizer.load(path)
    optimizer.max_grad_norm = norm
    for group, settings in zip(optimizer.groups, wanted, strict=True):
        saved = group.settings
        if settings.pop("step_count") != saved["step_count"]:
            del settings["lr"]  # the rate of some other step
        if any(saved[key] != value for key, value in settings.items()):
            group.update(**settings)
