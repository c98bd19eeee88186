"""Keeps a run's place in its checkpoint, so that it continues exactly where it was saved."""

import contextlib
import json
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .._base.errors import InvalidArgument, InvalidExternalData, NotFound
from .._base.files import FilePath
from .._formats.checkpoint.reading import outline_checkpoint
from .._optimizer.optimizer import Optimizer
from .batches import Rows, Stream
from .claim import claimed, in_use
from .position import Position
from .replay import catch_up

_PROPERTY = "firmstep.fit"
_SECONDS_BETWEEN_SAVES = 30
#: Messages leave out the values of these, which are only checksums.
_UNSHOWN = "data", "model", "program", "frozen parameters"
_OF_THE_DATA = {"data", "batch size", "seed"}


class _Saved(NamedTuple):
    position: Position
    first_step: int  # the optimizer's count when the run began
    trained: bool
    skipped: int
    differences: dict[str, str]
    """For each key in which the saved run differs from this one, the words for a message."""


class Saver:
    """`run` holds all that a resumed run must share: a checkpoint of any other is refused.

    A checkpoint that holds no training yet is replaced, since the user may have corrected the
    weights in memory. But `retry` says that those are as an interrupted `fit` left them, so the run
    goes back to the checkpoint. With `new_data`, a new run starts from the weights and moments in a
    checkpoint of other data. `check` raises if the optimizer does not hold the module's tensors.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        path: FilePath,
        every: int | None,
        run: dict[str, Any],
        retry: bool,
        new_data: bool,
        check: Callable[[], None],
    ) -> None:
        if new_data and run["data"] is None:
            raise InvalidArgument(
                "new_data needs arrays or a list of batches, which a checksum tells apart; "
                "for another source, call optimizer.load and give fit a new checkpoint"
            )
        self._optimizer, self._path, self._every, self._run = optimizer, path, every, run
        self._retry, self._new_data, self._check = retry, new_data, check
        self._record: object = None  # the checkpoint's, when it was last read or written
        #: The checkpoint is this run's, and still holds its start.
        self.at_start = False

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        with claimed(self._path) as self._locked:
            yield

    def start(self, batches: Rows | Stream, epochs: int) -> Position:
        self._check()
        saved = self._read()
        if not saved or not (saved.trained or self._goes_back_to(saved)):
            self._first_step = self._optimizer.step_count
            self._save(Position())  # a path that cannot be written shows now, not after the work
            return Position()
        differences = saved.differences
        if self._new_data and "data" in differences:
            if others := [text for key, text in differences.items() if key not in _OF_THE_DATA]:
                raise self._other_run(" and ".join(others))
            # The file stays as it is until there is new training to save.
            return self._go_on(saved._replace(position=Position(), skipped=0))
        if differences:
            raise self._other_run(" and ".join(differences.values()))
        finished = len(saved.position.losses) >= epochs
        if isinstance(batches, Stream) and not catch_up(batches, saved.position, finished):
            raise self._other_run("data")
        return self._go_on(saved)

    def _go_on(self, saved: _Saved) -> Position:
        _load_keeping_settings(self._optimizer, self._path)
        del self._optimizer.properties[_PROPERTY]  # it would be stale in the user's own saves
        self._optimizer.skipped_steps, self._first_step = saved.skipped, saved.first_step
        self._mark_saved(saved.position)
        return saved.position

    def _goes_back_to(self, saved: _Saved) -> bool:
        return self._retry and not saved.differences and saved.position == Position()

    def _other_run(self, difference: str) -> InvalidExternalData:
        go_on = "take its weights with optimizer.load"
        if difference == "data" and self._run["data"] is not None:
            go_on = "go on from it with new_data=True (--new-data)"
        return InvalidExternalData(
            f"{self._path} is from a run that differs in its {difference}; restore that to "
            f"resume, give another path to start afresh, or {go_on}"
        )

    def _read(self) -> _Saved | None:
        try:
            outline = outline_checkpoint(self._path)
        except NotFound:
            return None
        text: Any = outline.properties.get(_PROPERTY)
        try:
            record, self._record = json.loads(text), text
            differences = {
                key: key if key in _UNSHOWN else f"{key} ({old}, not {new})"
                for key, new in self._run.items()
                if (old := record["run"].get(key, new)) != new
            }
            position, first_step = Position.from_json(record["position"]), record.get("first", 0)
            trained = position != Position() and outline.groups[0].step_count != first_step
            return _Saved(position, first_step, trained, record["skipped"], differences)
        except (AttributeError, LookupError, TypeError, ValueError):
            raise InvalidExternalData(
                f"{self._path} was not written by fit, so it has no place to resume from; "
                "load it into the optimizer, and give fit another path"
            ) from None

    def after_step(self, position: Position) -> None:
        self._steps += 1
        if self._steps == 1:  # a module that replaces its tensors does so at every step
            self._check()
        if self._steps == self._every if self._every else time.monotonic() >= self._deadline:
            self._save(position)

    def finish(self, position: Position) -> None:
        if len(position.losses) != self._saved_epochs:
            self._save(position)

    def _save(self, position: Position) -> None:
        if not self._locked:  # then another run shows only by what it writes
            ours = self._record
            if self._read() and self._record != ours:
                raise in_use(self._path)
        counts = {"first": self._first_step, "skipped": self._optimizer.skipped_steps}
        record = json.dumps({"run": self._run, "position": vars(position), **counts})
        self._optimizer.save(self._path, properties={_PROPERTY: record})
        self._record = record
        self._mark_saved(position)

    def _mark_saved(self, position: Position) -> None:
        self.at_start = position == Position()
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
