"""Keeps a run's place in its checkpoint, so that it continues exactly where it was saved."""

import json
import time
from typing import Any

from .._base.errors import InvalidExternalData, NotFound
from .._base.files import FilePath
from .._formats.checkpoint.reading import outline_checkpoint
from .._optimizer.optimizer import Optimizer
from .position import Position

_PROPERTY = "firmstep.fit"
_SECONDS_BETWEEN_SAVES = 30


class Saver:
    """`run` holds all that a resumed run must share: a checkpoint of any other is refused."""

    def __init__(
        self, optimizer: Optimizer, path: FilePath, every: int | None, run: dict[str, Any]
    ) -> None:
        self._optimizer, self._path, self._every, self._run = optimizer, path, every, run

    def start(self) -> Position:
        try:
            position, skipped, differences = self._read()
        except NotFound:
            position = None
        # A run that failed at its first step must not stand in the way of the mended one.
        if position is None or (differences and position == Position()):
            self._save(Position())  # a path that cannot be written shows now, not after the work
            return Position()
        if differences:
            raise InvalidExternalData(
                f"{self._path} is from a run that differs in its {' and '.join(differences)}; "
                "restore that to resume, or give another path to start afresh"
            )
        _load_keeping_settings(self._optimizer, self._path)
        del self._optimizer.properties[_PROPERTY]  # it would be stale in the user's own saves
        self._optimizer.skipped_steps = skipped
        self._mark_saved(position)
        return position

    def _read(self) -> tuple[Position, int, list[str]]:
        saved: Any = outline_checkpoint(self._path).properties.get(_PROPERTY)
        try:
            record = json.loads(saved)
            differences = [
                key if key in ("data", "model") else f"{key} ({old}, not {new})"
                for key, new in self._run.items()
                if (old := record["run"].get(key, new)) != new
            ]
            return Position(**record["position"]), record["skipped"], differences
        except (AttributeError, KeyError, TypeError, ValueError):
            raise InvalidExternalData(
                f"{self._path} was not written by fit, so it has no place to resume from; "
                "load it into the optimizer, and give fit another path"
            ) from None

    def after_step(self, position: Position) -> None:
        self._steps += 1
        if self._steps == self._every if self._every else time.monotonic() >= self._deadline:
            self._save(position)

    def finish(self, position: Position) -> None:
        if len(position.losses) != self._saved_epochs:
            self._save(position)

    def _save(self, position: Position) -> None:
        skipped = self._optimizer.skipped_steps
        record = json.dumps({"run": self._run, "position": vars(position), "skipped": skipped})
        self._optimizer.save(self._path, properties={_PROPERTY: record})
        self._mark_saved(position)

    def _mark_saved(self, position: Position) -> None:
        self._saved_epochs, self._steps = len(position.losses), 0
        self._deadline = time.monotonic() + _SECONDS_BETWEEN_SAVES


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
