"""Cuts a log into windows, and holds examples out for validation."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .._base.errors import InvalidArgument
from .._base.tensors import Array
from .._session.batches import shuffled


def windows(table: Array, window: int, stride: int, shape: tuple[int, ...]) -> Array:
    """A view with one example for each window. A flat input takes one row after another."""
    table, columns = np.ascontiguousarray(table), table.shape[1]
    flat = sliding_window_view(table.ravel(), window * columns)[:: stride * columns]
    sizes = [size for size in shape if size > 1]
    if 1 in (window, columns) or len(sizes) == 1 or sizes == [window, columns] != [columns, window]:
        return flat.reshape(-1, *shape)
    if sizes == [columns, window] != [window, columns]:
        return flat.reshape(-1, window, columns).swapaxes(1, 2).reshape(-1, *shape)
    raise InvalidArgument(
        f"the model's input has the shape {shape}, which does not show where {window} rows of "
        f"{columns} columns go; cut the windows yourself, and save them with numpy.savez"
    )


def of_one_class(classes: Array, starts: Array, window: int) -> Array:
    """The indices of the windows in which the class does not change."""
    changes = np.concatenate([[0], np.cumsum(classes[1:] != classes[:-1])])
    return np.flatnonzero(changes[starts] == changes[starts + window - 1])


def hold_out(
    examples: Array, classes: Array | None, share: float, seed: int, spans: Array | None
) -> tuple[Array, Array]:
    """The examples to train on, and those to validate with: that share of each class.

    `spans` has each window's first and last row. Neighbours in a log are alike, so the latest
    windows are held out rather than random ones, and no window that touches them is trained on.
    """
    order = examples if spans is not None else examples[shuffled(len(examples), seed)]
    groups = np.zeros(len(order), np.int64) if classes is None else classes[order]
    by_group = np.argsort(groups, kind="stable")
    sizes = np.bincount(groups)
    kept = np.maximum(sizes - np.round(sizes * share), 1)
    place_in_group = np.arange(len(order)) - np.repeat(np.cumsum(sizes) - sizes, sizes)
    is_kept = place_in_group < np.repeat(kept, sizes)
    training, held = np.sort(order[by_group[is_kept]]), np.sort(order[by_group[~is_kept]])
    if spans is not None:
        first, last = spans[training].T
        begun = np.searchsorted(spans[held, 0], last, side="right")
        ended = np.searchsorted(spans[held, 1], first, side="left")
        training = training[begun == ended]
    if not (training.size and held.size):
        raise InvalidArgument(
            f"--validation {share:g} leaves {len(training):,} examples to train on and "
            f"{len(held):,} to validate with"
        )
    return training, held
