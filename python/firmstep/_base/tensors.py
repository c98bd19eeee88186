"""Describes users' tensors to the C core, without copying them."""

import operator
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeGuard

import numpy as np
from numpy.typing import NDArray

from ..lowlevel import ffi, lib
from .errors import InvalidArgument
from .torch_memory import check_memory, is_left_behind, is_torch, resolved

Array = NDArray[Any]

Tensors = Mapping[str, Any] | Iterable[Any]
"""Tensors by name, as (name, tensor) pairs, or in a sequence, where each is named by its index."""

DTYPES = {
    np.dtype(name): getattr(lib, f"FSTEP_{name.upper()}")
    for name in ["bool", "float16", "float32", "float64"]
    + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
}
#: NumPy has no bfloat16, so a frozen tensor of that type is held as its bits.
BFLOAT16 = np.dtype([("bfloat16", np.uint16)])
DTYPES[BFLOAT16] = lib.FSTEP_BFLOAT16

_FLOAT32, _OTHER_DTYPE = np.dtype(np.float32), lib.FSTEP_OTHER_DTYPE
_UINTPTR, _AXIS_BYTES = ffi.typeof("uintptr_t"), ffi.sizeof("ptrdiff_t")
# An fstep_tensor as NumPy sees it, which fills an array of them faster than cffi does.
_ENTRY = np.dtype(
    [(name, f"u{ffi.sizeof(field.type)}") for name, field in ffi.typeof("fstep_tensor").fields],
    align=True,
)
_NUMPY = np.ndarray, np.generic
_SHOWS_LAYOUT = (lib.FSTEP_BAD_DTYPE, lib.FSTEP_SHAPE_MISMATCH)


def dtype_name(dtype: np.dtype[Any]) -> str:
    """A type that NumPy lacks is a record with one field, which is named after it."""
    return dtype.names[0] if dtype.names else dtype.name


def named(tensors: Tensors, role: str, first_index: int = 0) -> list[tuple[str, Any]]:
    """(name, tensor) pairs from any form of `Tensors`."""
    if isinstance(tensors, Mapping):
        return [(name_of(key), value) for key, value in tensors.items()]
    # Iterating a lone array would quietly take its rows for tensors. A set has no order.
    lone = hasattr(tensors, "shape")
    if lone or isinstance(tensors, str | set | frozenset) or not isinstance(tensors, Iterable):
        raise InvalidArgument(f"{role}s must be a dict of names to arrays, or a list of arrays")
    return [
        item if is_pair(item) else (str(index), item)
        for index, item in enumerate(tensors, first_index)
    ]


def is_pair(item: object) -> TypeGuard[tuple[str, Any]]:
    return isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str)


def name_of(key: object) -> str:
    if not isinstance(key, str | int):
        raise InvalidArgument(f"a name must be text, not {key!r}")
    return key if isinstance(key, str) else str(key)


def format_name(name: str) -> str:
    """A file's text must not steer the terminal."""
    return name if name.isprintable() else repr(name)


def format_shape(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape)) or "scalar"


def encode_name(name: str) -> bytes:
    try:
        encoded = name.encode()
    except UnicodeEncodeError:
        raise InvalidArgument(f"the name {name!r} is not valid Unicode") from None
    if b"\0" in encoded:
        raise InvalidArgument(f"the name {name!r} holds a NUL character")
    return encoded


def as_array(tensor: Any, role: str, name: str) -> Array:
    """A NumPy view of a CPU buffer or DLPack tensor.

    It keeps the memory alive, unless torch moves it. Whoever keeps the view must keep a `Watch`.
    """
    if isinstance(tensor, _NUMPY):
        if tensor.base is not None and is_left_behind(tensor):
            raise InvalidArgument(
                f"{role} {name!r} views memory that torch has freed, as share_memory() does; "
                "pass the tensor itself, not its numpy()"
            )
        return np.asarray(tensor)
    try:
        if is_torch(tensor):
            check_memory(tensor)
        if hasattr(tensor, "__dlpack__"):
            # torch exports no tensor that requires a gradient.
            return np.from_dlpack(tensor.detach() if hasattr(tensor, "detach") else tensor)
        array = np.asarray(memoryview(tensor))
    except (BufferError, RuntimeError, TypeError, ValueError) as cause:
        kind = "an array" if role == "frozen tensor" else "a float32 array"
        raise InvalidArgument(
            f"{role} {name!r} must be {kind} in CPU memory, "
            f"not this {type(tensor).__name__}: {cause}"
        ) from None
    return as_array(array, role, name)


def as_values(tensor: Any, role: str, name: str) -> Array:
    """`as_array` for a tensor that is only read, and at once, so that a copy will do."""
    if isinstance(tensor, np.ndarray):
        return np.asarray(tensor)
    return as_array(resolved(tensor) if is_torch(tensor) else tensor, role, name)


def as_parameter(tensor: Any, name: str) -> Array:
    array = as_array(tensor, "parameter", name)
    if not array.flags.writeable or isinstance(tensor, np.generic):  # of which `array` is a copy
        raise InvalidArgument(f"parameter {name!r} is read-only; pass a writable copy")
    return array


def placeholder(offset: int, dtype: Any, shape: tuple[int, ...]) -> Array:
    """Stands for the tensor at an offset of a file: its dtype and shape, without its values."""
    return np.ndarray(shape, dtype, bytes(8), strides=(0,) * len(shape))


def shape_of(tensor: Any, name: str) -> tuple[int, ...]:
    """The shape of a tensor, or the shape that is given in its place."""
    shape = getattr(tensor, "shape", tensor)
    try:
        sizes = tuple(map(operator.index, shape if isinstance(shape, Iterable) else [shape]))
    except TypeError:
        raise InvalidArgument(f"the shape of {name!r} must be integers, not {shape!r}") from None
    if not all(0 <= size <= sys.maxsize for size in sizes):
        raise InvalidArgument(f"the shape of {name!r} is out of range: {sizes}")
    return sizes


class TensorTable:
    """An array of fstep_tensor, and the names, sizes and strides that it points at.

    It does not keep the tensors themselves alive. Given shapes instead of arrays, it describes
    row-major float32 tensors that have no data yet.
    """

    def __init__(self, role: str, names: Sequence[str], tensors: Sequence[Array | tuple[int, ...]]):
        self.role = role
        self.names = list(names)
        self.count = len(names)
        #: The dtype, shape and strides of each tensor.
        self.layouts = [
            (_FLOAT32, t, ()) if isinstance(t, tuple) else (t.dtype, t.shape, t.strides)
            for t in tensors
        ]
        encoded = list(map(encode_name, names))
        self._text = ffi.new("char[]", b"\0".join(encoded))
        self._axes = ffi.new("ptrdiff_t[]", [n for _, a, b in self.layouts for n in a + b] or 1)
        text, sizes, rows = integer_of(self._text), integer_of(self._axes), []
        for name, tensor, (dtype, shape, steps) in zip(encoded, tensors, self.layouts, strict=True):
            data = 0 if isinstance(tensor, tuple) else address_of(tensor)
            code, strides = DTYPES.get(dtype, _OTHER_DTYPE), sizes + len(shape) * _AXIS_BYTES
            rows.append((text, data, code, len(shape), sizes, strides if steps else 0))
            text += len(name) + 1
            sizes = strides + len(steps) * _AXIS_BYTES
        entries = np.array(rows, _ENTRY)
        self.cdata = ffi.from_buffer("fstep_tensor[]", entries)
        #: The `data` field of every entry. Assign to it to point the table at other memory.
        self.addresses = entries["data"]

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [shape for _, shape, _ in self.layouts]

    def describe(self, name: str, reason: int) -> str:
        """The subject of an error's sentence."""
        if name not in self.names and reason != lib.FSTEP_BAD_NAME:
            return name
        subject = f"{self.role} {name[:200]!r}"
        if reason in _SHOWS_LAYOUT:
            dtype, shape, _ = self.layouts[self.names.index(name)]
            subject += f" ({dtype}, shape {shape})"
        return subject


def integer_of(pointer: Any) -> int:
    return int(ffi.cast(_UINTPTR, pointer))


def address_of(array: Array) -> int:
    try:
        return integer_of(ffi.from_buffer(array))  # three times as fast, but only for row-major
    except ValueError:
        return array.ctypes.data
