"""Reads a model's inputs from a .npz file."""

import tokenize
import zipfile
import zlib

import numpy as np

from .._base.data import as_numbers
from .._base.errors import InvalidArgument, InvalidExternalData
from .._base.files import reading
from .._base.tensors import Array, format_name

_DAMAGE = ValueError, EOFError, RuntimeError, tokenize.TokenError, zipfile.BadZipFile, zlib.error


def read_inputs(
    path: str, names: list[str] | None, shapes: list[tuple[int, ...]], labelled: bool = False
) -> tuple[list[str], list[Array]]:
    """The name and the rows for each input, given the shapes of a batch. None takes every array.

    If the data is `labelled`, its last array may hold text.
    """
    arrays = _read(path, names, len(shapes))
    names = names or _in_fitting_order(arrays, shapes)
    for index, (name, shape) in enumerate(zip(names, shapes, strict=True)):
        if not (labelled and index == len(names) - 1 and arrays[name].dtype.kind == "U"):
            as_numbers(arrays[name], f"{name!r} in {path}")
        if not _fits(arrays[name], shape):
            wanted = ", ".join(["rows", *map(str, shape[1:])]) if shape[1:] else "rows,"
            raise InvalidArgument(
                f"{name!r} in {path} has shape {arrays[name].shape}, "
                f"but the model's input {index} needs ({wanted})"
            )
    return names, [arrays[name] for name in names]


def _read(path: str, names: list[str] | None, count: int) -> dict[str, Array]:
    with reading(path) as file:
        try:
            archive = np.lib.npyio.NpzFile(file)
        except _DAMAGE as cause:
            raise InvalidExternalData(f"{path} is not a .npz from numpy.savez: {cause}") from None
        if not any(member.endswith(".npy") for member in zipfile.ZipFile(file).namelist()):
            raise InvalidExternalData(f"{path} is not a .npz from numpy.savez: it has no arrays")
        names = names or archive.files
        if missing := [name for name in names if name not in archive.files]:
            raise InvalidArgument(f"{path} has no {missing[0]!r}, only {_listed(archive.files)}")
        if len(names) != count:
            advice = "choose with --inputs" if len(archive) >= count else "save an array for each"
            raise InvalidArgument(
                f"the model takes {count} inputs, but {path} gives {_listed(names)}; {advice}"
            )
        arrays = {}
        for name in names:
            try:
                arrays[name] = np.asarray(archive[name])  # never unpickled, which could run code
            except MemoryError as cause:
                raise InvalidExternalData(f"{name!r} in {path} is too large: {cause}") from None
            except _DAMAGE as cause:
                raise InvalidExternalData(
                    f"{name!r} in {path} is not an array of numbers: {cause}"
                ) from None
    return arrays


def _listed(names: list[str]) -> str:
    return ", ".join(map(format_name, names))


def _fits(array: Array, shape: tuple[int, ...]) -> bool:
    return array.ndim == len(shape) and array.shape[1:] == shape[1:]


def _in_fitting_order(arrays: dict[str, Array], shapes: list[tuple[int, ...]]) -> list[str]:
    """The file's order, unless the shapes leave just one other."""
    fitting = [[name for name in arrays if _fits(arrays[name], shape)] for shape in shapes]
    only = [names[0] for names in fitting if len(names) == 1]
    return only if len(set(only)) == len(shapes) else list(arrays)
