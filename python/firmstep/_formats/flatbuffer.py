"""Reads FlatBuffer tables. The `flatbuffers` library's Python reader verifies nothing."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from typing import Any

from .source import MAX_FILE_BYTES, Malformed, Source

_MAX_SLOTS = 16  # more than any of our schemas has
_NO_LIMIT = 2**32


def identifier(source: Source) -> bytes:
    return source.peek(4, 4) if source.size >= 8 else b""


def root(source: Source, *, more_follows: bool = False) -> Table:
    """`more_follows` is for a format that keeps other data after its FlatBuffer."""
    if source.size > MAX_FILE_BYTES and not more_follows:
        raise Malformed(f"has {source.size:,} bytes, but a FlatBuffer ends at 2 GiB")
    return Table(source, _follow(source, 0))


def _unpack(source: Source, code: str, offset: int) -> Any:
    return struct.unpack("<" + code, source.peek(offset, struct.calcsize("<" + code)))[0]


def _follow(source: Source, offset: int) -> int:
    return offset + int(_unpack(source, "I", offset))


class Table:
    """Fields go by their slot in the schema. An absent vector or string reads as empty."""

    def __init__(self, source: Source, start: int) -> None:
        self.source = source
        self._start = start
        vtable = start - int.from_bytes(source.read(start, 4), "little", signed=True)
        count = min(_unpack(source, "H", vtable) // 2, 2 + _MAX_SLOTS)  # two sizes come first
        self._offsets = struct.unpack(f"<{count}H", source.peek(vtable, 2 * count))[2:]

    def _field(self, slot: int) -> int | None:
        offset = slot < len(self._offsets) and self._offsets[slot]
        return self._start + offset if offset else None

    def scalar(self, slot: int, code: str, default: int = 0) -> Any:
        """`code` is one of the `struct` module's."""
        field = self._field(slot)
        return default if field is None else _unpack(self.source, code, field)

    def table(self, slot: int, *inner: int) -> Table | None:
        """The table in a slot, or the one that further slots lead to from there."""
        field = self._field(slot)
        if field is None:
            return None
        table = Table(self.source, _follow(self.source, field))
        return table.table(*inner) if inner else table

    def span(self, slot: int, what: str = "", limit: int = _NO_LIMIT) -> tuple[int, int]:
        """Where a vector's items start, and how many there are."""
        field = self._field(slot)
        if field is None:
            return 0, 0
        start = _follow(self.source, field)
        count = _unpack(self.source, "I", start)
        if count > limit:
            raise Malformed(f"claims {count:,} {what}, and the limit is {limit:,}")
        return start + 4, count

    def text(self, slot: int, what: str = "", limit: int = _NO_LIMIT) -> str:
        return _decode(self.source.read(*self.span(slot, what, limit)))

    def numbers(
        self, slot: int, code: str, what: str = "", limit: int = _NO_LIMIT
    ) -> tuple[int, ...]:
        """A vector of scalars."""
        start, count = self.span(slot, what, limit)
        data = self.source.read(start, count * struct.calcsize("<" + code))
        return struct.unpack(f"<{count}{code}", data)

    def texts(self, slot: int, what: str, limit: int) -> Iterator[str]:
        for start in self._targets(slot, what, limit):
            yield _decode(self.source.read(start + 4, _unpack(self.source, "I", start)))

    def tables(self, slot: int, what: str = "", limit: int = _NO_LIMIT) -> Iterator[Table]:
        return (Table(self.source, start) for start in self._targets(slot, what, limit))

    def table_at(self, slot: int, index: int) -> Table:
        """One item of a vector of tables."""
        start, count = self.span(slot)
        if not 0 <= index < count:
            raise Malformed(f"is damaged: it refers to item {index:,} of a list of {count:,}")
        return Table(self.source, _follow(self.source, start + 4 * index))

    def _targets(self, slot: int, what: str, limit: int) -> Iterator[int]:
        start, count = self.span(slot, what, limit)
        offsets = struct.iter_unpack("<I", self.source.read(start, 4 * count))
        return (start + 4 * index + offset for index, (offset,) in enumerate(offsets))


def _decode(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise Malformed(f"is damaged: {data[:40]!r} is not UTF-8") from None
