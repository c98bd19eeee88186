"""Training data as batches: cut from arrays, or drawn from the user's own source."""

import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from .._base.arguments import at_least, flag
from .._base.data import as_numbers
from .._base.errors import InvalidArgument
from .._base.tensors import Array
from .fingerprint import Fingerprint, checksum, chunks, row_checksums
from .position import Position


def _wrong_size(sizes: range, rows: int) -> InvalidArgument:
    taken = f"{sizes[0]} to {sizes[-1]}" if len(sizes) > 1 else sizes[0]
    return InvalidArgument(f"the module takes batches of {taken}, not of {rows}")


def shuffled(count: int, *seed: int) -> Array:
    """NumPy keeps this stream the same between versions, unlike Generator's methods."""
    return np.argsort(np.random.PCG64(seed).random_raw(count), kind="stable")


@dataclass(frozen=True)
class Subset:
    """Some rows of arrays. They are never copied whole, since overlapping windows would be vast."""

    arrays: Sequence[Array]
    rows: Array


class Rows:
    """Batches of equally long arrays, in an order that depends only on the seed and the epoch."""

    def __init__(
        self, data: Sequence[Any] | Subset, size: int | None, sizes: range | None, seed: int | None
    ) -> None:
        self._subset = data.rows if isinstance(data, Subset) else None
        data = data.arrays if isinstance(data, Subset) else data
        self._arrays = [as_numbers(value, f"data {index}") for index, value in enumerate(data)]
        lengths = [len(array) if array.ndim else 0 for array in self._arrays]
        if len(set(lengths)) != 1:
            raise InvalidArgument(f"the data must be arrays of one length, not of {lengths}")
        self._rows = lengths[0] if self._subset is None else len(self._subset)
        self._seed = seed
        #: The data's rows that make up the batch which was given last.
        self.latest = np.arange(0)
        usual = sizes[-1] if sizes else 32
        self._size = at_least(1, "batch_size", usual if size is None else size)
        if sizes and self._size not in sizes:
            raise _wrong_size(sizes, self._size)
        whole, rest = divmod(self._rows, self._size)
        self.count = whole + (rest >= (sizes[0] if sizes else 1))
        if not self.count:
            raise InvalidArgument(
                f"{self._rows} rows of data are too few for a batch of {self._size}"
            )

    def epoch(self, number: int, position: Position) -> Iterator[list[Array]]:
        """The batches that remain of an epoch."""
        seed = self._seed
        order = np.arange(self._rows) if seed is None else shuffled(self._rows, seed, number)
        if self._subset is not None:
            order = self._subset[order]
        for index in range(position.batch, self.count):
            self.latest = order[index * self._size : (index + 1) * self._size]
            yield [array[self.latest] for array in self._arrays]

    def identity(self) -> dict[str, Any]:
        """All that the batches depend on."""
        arrays = self._arrays if self._subset is None else [*self._arrays, self._subset]
        return {"data": checksum(arrays), "batch size": self._size, "seed": self._seed}

    def bad_number(self) -> str | None:
        """Where the data first holds NaN or infinity."""
        for index, array in enumerate(self._arrays):
            start = 0
            for chunk in chunks(array):
                if (bad := np.flatnonzero(~np.isfinite(chunk))).size:
                    row = (start + bad[0]) // (array.size // len(array))
                    return f"data {index} holds {chunk[bad[0]]} in row {row}"
                start += chunk.size
        return None


class Stream:
    """The user's own batches: an iterable, or a function that gives one for an epoch's number."""

    def __init__(self, source: Any, sizes: range | None, saved: bool) -> None:
        self._source, self._sizes = source, sizes
        self.count = operator.length_hint(source)  # 0 if it does not tell
        #: Only a list can be read in advance without being used up or reshuffled.
        self._is_list = isinstance(source, list | tuple)
        self._fingerprinted = saved and not self._is_list
        self.used_up = False
        self._rest: Iterator[list[Array]] | None = None

    def open(self, number: int) -> Iterable[Any]:
        """An epoch's batches as the user gives them."""
        self.used_up = isinstance(self._source, Iterator)
        source: Iterable[Any] = self._source
        return source if isinstance(source, Iterable) else self._source(number)

    def epoch(self, number: int, position: Position) -> Iterator[list[Array]]:
        """The batches that remain of an epoch."""
        rest, self._rest = self._rest, None
        yield from rest or self._whole(self._drawn(number, position))
        if not position.batch:
            whole = f" of {self._sizes[0]} rows" if self._sizes else ""
            raise InvalidArgument(f"the data gave no batch{whole} for epoch {number + 1}")

    def skip(self, number: int, position: Position) -> bool:
        """Draws and drops the batches that are trained. Tells whether they were the same."""
        drawn, first_batch = position.drawn, position.first_batch
        self._rest = self._whole(self._drawn(number, position))
        for index, batch in enumerate(islice(self._rest, position.batch)):
            if index == 0 and not drawn:
                position.first_batch = checksum(batch)
        if drawn and position.drawn:
            return position.drawn.order == drawn.order
        return self._is_list or position.first_batch == first_batch

    def _drawn(self, number: int, position: Position) -> Iterator[list[Array]]:
        position.drawn = drawn = Fingerprint() if self._fingerprinted else None
        for batch in map(as_batch, self.open(number)):
            if drawn:
                position.drawn = drawn = drawn.plus(row_checksums(batch))
            yield batch

    def _whole(self, batches: Iterator[list[Array]]) -> Iterator[list[Array]]:
        """Leaves out a short last batch that the module cannot take."""
        sizes = self._sizes
        for batch in batches:
            rows = len(np.atleast_1d(batch[0]))
            if not sizes or rows in sizes:
                yield batch
            elif rows > sizes[-1] or next(batches, None):
                raise _wrong_size(sizes, rows)

    def identity(self) -> dict[str, Any]:
        if self._is_list:
            return {"data": checksum(a for batch in self._source for a in as_batch(batch))}
        return {"data": None, "number of batches": self.count}


def as_batch(batch: Any) -> list[Array]:
    values = batch if isinstance(batch, tuple | list) and batch else [batch]
    return [as_numbers(value, f"item {index} of a batch") for index, value in enumerate(values)]


def holds_arrays(source: Any) -> bool:
    """Whether it is data to cut into batches, rather than a source of batches."""
    if isinstance(source, tuple):
        return all(hasattr(item, "shape") for item in source)
    return isinstance(source, Subset) or hasattr(source, "shape")


def batches_of(
    data: Sequence[Any],
    sizes: range | None,
    epochs: int,
    size: int | None,
    shuffle: bool | None,
    seed: int,
    saved: bool,
) -> Rows | Stream:
    """Tells arrays, loose or in a tuple, from one source of batches. A `saved` run may resume."""
    loose = len(data) != 1 or hasattr(data[0], "shape")
    source = data if loose else data[0]
    if loose or holds_arrays(source):
        at_random = shuffle is None or flag("shuffle", shuffle)
        return Rows(source, size, sizes, at_least(0, "seed", seed) if at_random else None)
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
    return Stream(source, sizes, saved)
