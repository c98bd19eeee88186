"""Training data as batches: cut from arrays, or drawn from the user's own source."""

import operator
import warnings
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from .._base.arguments import at_least, flag
from .._base.data import as_numbers
from .._base.errors import InvalidArgument
from .._base.tensors import Array
from .position import Position

_CHUNK = 1 << 16  # elements read at a time, since an array may be a mapped file


def _chunks(array: Array) -> Iterator[Any]:
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    return np.nditer(array, flags, order="C", buffersize=_CHUNK)


def _checksum(arrays: Iterable[Array]) -> int:
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(repr((array.dtype.str, array.shape)).encode(), checksum)
        for chunk in _chunks(array):
            checksum = zlib.crc32(np.ascontiguousarray(chunk).data, checksum)
    return checksum


class Rows:
    """Batches of equally long arrays, in an order that depends only on the seed and the epoch."""

    def __init__(
        self, data: Sequence[Any], size: int | None, fixed_size: int | None, seed: int | None
    ) -> None:
        self._arrays = [as_numbers(value, f"data {index}") for index, value in enumerate(data)]
        lengths = [len(array) if array.ndim else 0 for array in self._arrays]
        if len(set(lengths)) != 1:
            raise InvalidArgument(f"the data must be arrays of one length, not of {lengths}")
        self._rows, self._seed = lengths[0], seed
        self._size = at_least(1, "batch_size", (fixed_size or 32) if size is None else size)
        if fixed_size not in (None, self._size):
            raise InvalidArgument(f"the module takes batches of {fixed_size}, not of {self._size}")
        self.count = self._rows // self._size if fixed_size else -(-self._rows // self._size)
        if not self.count:
            raise InvalidArgument(
                f"{self._rows} rows of data are too few for a batch of {self._size}"
            )

    def epoch(self, number: int, position: Position) -> Iterator[list[Array]]:
        """The batches that remain of an epoch."""
        order = np.arange(self._rows)
        if self._seed is not None:
            # NumPy keeps this stream the same between versions, unlike Generator's methods.
            order = np.argsort(
                np.random.PCG64([self._seed, number]).random_raw(self._rows), kind="stable"
            )
        for index in range(position.batch, self.count):
            rows = order[index * self._size : (index + 1) * self._size]
            yield [array[rows] for array in self._arrays]

    def identity(self) -> dict[str, Any]:
        """All that the batches depend on."""
        return {"data": _checksum(self._arrays), "batch size": self._size, "seed": self._seed}

    def bad_number(self) -> str | None:
        """Where the data first holds NaN or infinity."""
        for index, array in enumerate(self._arrays):
            start = 0
            for chunk in _chunks(array):
                if (bad := np.flatnonzero(~np.isfinite(chunk))).size:
                    row = (start + bad[0]) // (array.size // self._rows)
                    return f"data {index} holds {chunk[bad[0]]} in row {row}"
                start += chunk.size
        return None


class Stream:
    """The user's own batches: an iterable, or a function that gives one for an epoch's number."""

    def __init__(self, source: Any, fixed_size: int | None) -> None:
        self._source, self._fixed_size = source, fixed_size
        self.count = operator.length_hint(source)  # 0 if it does not tell

    def epoch(self, number: int, position: Position) -> Iterator[list[Array]]:
        """The batches that remain of an epoch. Those before them are drawn and dropped."""
        source = self._source if isinstance(self._source, Iterable) else self._source(number)
        index = -1
        for index, batch in enumerate(self._whole(map(_as_batch, source))):
            if index == 0:
                _check_order(position, _checksum(batch))
            if index >= position.batch:
                yield batch
        if index < 0:
            whole = f" of {self._fixed_size} rows" if self._fixed_size else ""
            raise InvalidArgument(f"the data gave no batch{whole} for epoch {number + 1}")

    def _whole(self, batches: Iterator[list[Array]]) -> Iterator[list[Array]]:
        """Leaves out a short last batch that the module cannot take."""
        size = self._fixed_size
        for batch in batches:
            rows = len(np.atleast_1d(batch[0]))
            if size in (None, rows):
                yield batch
            elif rows > (size or 0) or next(batches, None):
                raise InvalidArgument(f"the module takes batches of {size}, not of {rows}")

    def identity(self) -> dict[str, Any]:
        """Only a list can be read without being used up or reshuffled."""
        if isinstance(self._source, list | tuple):
            return {"data": _checksum(a for batch in self._source for a in _as_batch(batch))}
        return {"data": None, "number of batches": self.count}


def _as_batch(batch: Any) -> list[Array]:
    values = batch if isinstance(batch, tuple | list) and batch else [batch]
    return [as_numbers(value, f"item {index} of a batch") for index, value in enumerate(values)]


def _check_order(position: Position, first_batch: int) -> None:
    if position.batch and position.first_batch != first_batch:
        warnings.warn(
            "the batches differ from those before the checkpoint, so this epoch repeats some "
            "examples and misses others; to resume exactly, give fit a function of the epoch "
            "that returns the same batches every time",
            stacklevel=5,
        )
    position.first_batch = first_batch


def batches_of(
    data: Sequence[Any],
    fixed_size: int | None,
    epochs: int,
    size: int | None,
    shuffle: bool | None,
    seed: int,
) -> Rows | Stream:
    """Tells arrays, loose or in a tuple, from one source of batches."""
    loose = len(data) != 1 or hasattr(data[0], "shape")
    source = data if loose else data[0]
    if loose or (isinstance(source, tuple) and all(hasattr(item, "shape") for item in source)):
        shuffled = shuffle is None or flag("shuffle", shuffle)
        return Rows(source, size, fixed_size, at_least(0, "seed", seed) if shuffled else None)
    if isinstance(source, Mapping | str) or not (isinstance(source, Iterable) or callable(source)):
        raise InvalidArgument(
            "fit takes an array for each input, or batches from a list, a generator or a "
            f"DataLoader, not this {type(source).__name__}"
        )
    if size is not None or shuffle or seed:
        raise InvalidArgument(
            "batch_size, shuffle and seed apply to arrays, as in fit(x, y), "
            f"but a {type(source).__name__} is taken for a source of batches"
        )
    if isinstance(source, Iterator) and epochs > 1:
        raise InvalidArgument(
            f"a {type(source).__name__} is used up after one epoch; "
            "pass a list, or a function that takes the epoch's number and makes a new one"
        )
    return Stream(source, fixed_size)
