"""Gives each buffer an offset, so that no two that are needed at once overlap."""

import random
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

Key = TypeVar("Key", bound=Hashable)

_LINE = 16  # floats in a cache line


class Block(NamedTuple):
    """`size` floats, needed from the moment `first` up to and including `last`."""

    size: int
    first: int
    last: int


def padded(size: int) -> int:
    """Large blocks start on a cache line. Small ones would waste too much."""
    return size if size < 4 * _LINE else -(-size // _LINE) * _LINE


def live_sizes(blocks: Sequence[Block]) -> "np.ndarray[tuple[int], np.dtype[np.int64]]":
    """The sum of the sizes that are needed at each moment. No placement beats its maximum."""
    changes = np.zeros(max((block.last for block in blocks), default=0) + 2, np.int64)
    for size, first, last in blocks:
        changes[first] += size
        changes[last + 1] -= size
    return np.cumsum(changes[:-1])


def place(blocks: Mapping[Key, Block]) -> tuple[dict[Key, int], int]:
    """The offsets, and the size of it all.

    Finding the best is NP-hard, so this puts blocks into the lowest gap in several orders, until
    one comes close to the bound.
    """
    if not blocks:
        return {}, 0
    items = [block._replace(size=padded(block.size)) for block in blocks.values()]
    live = live_sizes(items)
    orders: list[Callable[[Block], tuple[float, ...]]] = [
        lambda b: (-b.size, b.first),
        lambda b: (b.first - b.last, -b.size),
        lambda b: (-int(live[b.first : b.last + 1].max()), b.first - b.last, -b.size),
        lambda b: (-b.size * (b.last - b.first + 1),),
        lambda b: (-b.last, -b.size),
        lambda b: (b.first, -b.size),
    ]
    # If none of those does well, shuffle blocks of like size. The seed keeps programs the same.
    shake, usual = random.Random(0).random, len(orders)
    orders += [lambda b: (-b.size * (0.3 + shake()),)] * min(40, 4000 // len(items))
    best: tuple[int, list[int]] | None = None
    for tries, key in enumerate(orders, 1):
        offsets = _lowest_gaps(items, sorted(range(len(items)), key=lambda i: key(items[i])))
        size = max(offset + item.size for offset, item in zip(offsets, items, strict=True))
        best = min(best or (size, offsets), (size, offsets))
        if best[0] <= (1.01 if tries < usual else 1.03) * live.max():
            break
    assert best
    return dict(zip(blocks, best[1], strict=True)), best[0]


def _lowest_gaps(blocks: Sequence[Block], order: Sequence[int]) -> list[int]:
    sizes, firsts, lasts = np.array([blocks[index] for index in order]).T.copy()
    starts = np.zeros_like(sizes)
    for turn, size in enumerate(sizes.tolist()):
        (others,) = np.nonzero((firsts[:turn] <= lasts[turn]) & (lasts[:turn] >= firsts[turn]))
        if others.size:
            others = others[np.argsort(starts[others])]
            floors = np.maximum.accumulate(np.append(0, starts[others] + sizes[others]))
            if size >= 4 * _LINE:
                floors += -floors % _LINE
            starts[turn] = floors[np.argmax(np.append(starts[others] - floors[:-1] >= size, True))]
    return [offset for _, offset in sorted(zip(order, starts.tolist(), strict=True))]
