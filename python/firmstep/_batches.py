"""Training data as batches whose order depends only on the seed and the epoch."""

import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ._errors import InvalidArgument
from ._settings import at_least
from ._tensors import Array

_CHECKSUM_CHUNK = 1 << 16  # elements


class Batches:
    """Rows of equally long arrays. A module with a `fixed_size` gets only whole batches."""

    def __init__(
        self, data: Sequence[Any], size: int | None, fixed_size: int | None, seed: int | None
    ) -> None:
        self._arrays = [_as_rows(value, index) for index, value in enumerate(data)]
        lengths = [len(array) for array in self._arrays]
        if len(set(lengths)) != 1:
            raise InvalidArgument(f"the data must be arrays of one length, not of {lengths}")
        self._rows, self._seed = lengths[0], seed
        self.size = at_least(1, "batch_size", (fixed_size or 32) if size is None else size)
        if fixed_size not in (None, self.size):
            raise InvalidArgument(f"the module takes batches of {fixed_size}, not of {self.size}")
        self.count = self._rows // self.size if fixed_size else -(-self._rows // self.size)
        if not self.count:
            raise InvalidArgument(
                f"{self._rows} rows of data are too few for a batch of {self.size}"
            )

    def epoch(self, number: int, start: int) -> Iterator[list[Array]]:
        """The batches of an epoch, from batch number `start` on."""
        order = np.arange(self._rows)
        if self._seed is not None:
            # NumPy keeps this stream the same between versions, unlike Generator's methods.
            order = np.argsort(
                np.random.PCG64([self._seed, number]).random_raw(self._rows), kind="stable"
            )
        for index in range(start, self.count):
            rows = order[index * self.size : (index + 1) * self.size]
            yield [array[rows] for array in self._arrays]

    def identity(self) -> dict[str, Any]:
        """All that the batches depend on."""
        return {"data": self._checksum(), "batch size": self.size, "shuffle": self._seed}

    def _checksum(self) -> str:
        checksum = zlib.crc32(repr([(a.dtype.str, a.shape) for a in self._arrays]).encode())
        for array in self._arrays:
            flags: Any = ["external_loop", "buffered", "zerosize_ok"]
            for chunk in np.nditer(array, flags, order="C", buffersize=_CHECKSUM_CHUNK):
                checksum = zlib.crc32(np.ascontiguousarray(chunk).data, checksum)
        return f"{checksum:08x}"


def _as_rows(value: Any, index: int) -> Array:
    problem = f"data {index} must be an array of numbers with a row for each example"
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as cause:
        raise InvalidArgument(f"{problem}: {cause}") from None
    if array.ndim == 0 or array.dtype.kind not in "biuf":
        raise InvalidArgument(f"{problem}, not {type(value).__name__} of {array.dtype}")
    return array
