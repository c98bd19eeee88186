"""Plain safetensors files. Their own library's NumPy side can read no bfloat16."""

import json
from collections.abc import Container, Iterator
from typing import Any, NamedTuple

import numpy as np

from .._base.arguments import key_of
from .._base.errors import InvalidArgument
from .._base.tensors import BFLOAT16, Array, placeholder
from ..lowlevel import lib
from .checkpoint.media import new_file
from .checkpoint.model import Checkpoint
from .source import Malformed, Source, opened

DTYPES = {
    "BOOL": np.dtype(bool),
    "BF16": BFLOAT16,
    **{f"F{bits}": np.dtype(f"f{bits // 8}") for bits in (16, 32, 64)},
    **{f"{k.upper()}{bits}": np.dtype(f"{k}{bits // 8}") for k in "iu" for bits in (8, 16, 32, 64)},
}
#: The bits of the other types of safetensors. These can be listed, but not loaded.
_OPAQUE = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6, "C64": 64} | dict.fromkeys(
    ["F8_E4M3", "F8_E5M2", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"], 8
)
_METADATA = "__metadata__"
_OUR_OPENING = b'{"__firmstep__.manifest"'
_OUR_TENSORS = {"__firmstep__.manifest", "__firmstep__.checksums"}


class Listed(NamedTuple):
    """A tensor as the header describes it. Its offsets are from the start of the file."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    begin: int
    end: int


def is_safetensors(source: Source) -> bool:
    """The top half of the header's length is zero, where an ONNX model has text."""
    return source.size > 8 and source.peek(4, 5) == b"\0\0\0\0{"


def is_plain(source: Source) -> bool:
    """Safetensors, but not one of our checkpoints."""
    if not is_safetensors(source):
        return False
    return source.peek(8, min(len(_OUR_OPENING), source.size - 8)) != _OUR_OPENING


def read_header(source: Source) -> tuple[Any, Iterator[Listed]]:
    """The metadata, and the tensors."""
    length = int.from_bytes(source.peek(0, 8), "little")
    if length > (limit := lib.FSTEP_MAX_HEADER):
        raise Malformed(f"claims a header of {length:,} bytes; the limit is {limit:,}")
    try:
        header = json.loads(source.read(8, length).decode())
    except (ValueError, RecursionError):
        raise Malformed("is damaged: its safetensors header is not JSON") from None
    if header.keys() & _OUR_TENSORS:  # its moments must not pass for weights
        raise Malformed("is a firmstep checkpoint that is corrupt, or that another tool rewrote")
    metadata = header.pop(_METADATA, None)
    return metadata, (_listed(name, fields, 8 + length) for name, fields in header.items())


def _listed(name: str, fields: Any, start: int) -> Listed:
    match fields:
        case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [begin, end]} if all(
            type(number) is int and number >= 0 for number in (*shape, begin, end)
        ):
            return Listed(name, dtype, tuple(shape), start + begin, start + end)
    raise Malformed(f"is damaged: {name!r} has no valid dtype, shape and offsets")


def widen(array: Array) -> Array:
    """Float32 for a 16-bit float, which is exact. Any other array stays as it is."""
    if array.dtype == BFLOAT16:
        bits = array.view(np.uint16).astype(np.uint32)
        bits <<= 16
        return bits.view(np.float32)
    return array.astype(np.float32) if array.dtype == np.float16 else array


def _tensor(source: Source, listed: Listed, values: bool) -> Array:
    name, code, shape, begin, end = listed
    if code in DTYPES:
        dtype, bits = DTYPES[code], 8 * DTYPES[code].itemsize
    elif code in _OPAQUE and not values:
        dtype, bits = np.dtype([(code.lower(), np.uint8)]), _OPAQUE[code]
    else:
        raise Malformed(f"holds {name!r} as {code!r}, which firmstep cannot read")
    try:
        outline = placeholder(begin, dtype, shape)
    except (ValueError, OverflowError):
        raise Malformed(f"is damaged: {name!r} has an absurd shape") from None
    if outline.size * bits != 8 * (end - begin) or end > source.size:
        raise Malformed(f"is truncated or damaged: {name!r} is not where its header says")
    return source.array(begin, shape, dtype, values) if code in DTYPES else outline


def load_weights(path: str, *, values: bool = True) -> Checkpoint:
    """Float32 tensors become parameters, the others frozen, and the metadata properties."""
    found = Checkpoint()
    with opened(path) as source:
        metadata, tensors = read_header(source)
        if isinstance(metadata, dict):
            found.properties = {k: v for k, v in metadata.items() if k and isinstance(v, str)}
        for listed in tensors:
            array = _tensor(source, listed, values)
            (found.params if listed.dtype == "F32" else found.frozen)[listed.name] = array
    return found


def weights_for(path: str, trained: Container[str]) -> Checkpoint:
    """A plain file does not say what is trained, so all is frozen. `trained` is widened."""
    found = load_weights(path)
    tensors = found.params | found.frozen
    return Checkpoint(frozen={k: widen(v) if k in trained else v for k, v in tensors.items()})


def save_weights(checkpoint: Checkpoint, path: str) -> None:
    """Parameters and frozen tensors, with the properties as text in the metadata."""
    tensors = checkpoint.params | checkpoint.frozen
    if checkpoint.nominal:
        raise InvalidArgument("a nominal checkpoint has no weights")
    if _METADATA in tensors:
        raise InvalidArgument(f"plain safetensors cannot hold a tensor named {_METADATA!r}")
    names = sorted(tensors, key=lambda name: -tensors[name].itemsize)  # for alignment
    header: dict[str, Any] = {}
    if checkpoint.properties:
        header[_METADATA] = {name: str(value) for name, value in checkpoint.properties.items()}
    end = 0
    for name in names:
        array = tensors[name]
        offsets = [end, end := end + array.nbytes]
        dtype = key_of(DTYPES, array.dtype)
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": offsets}
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % 8)
    if len(encoded) > lib.FSTEP_MAX_HEADER:
        raise InvalidArgument(f"the header would pass the limit of {lib.FSTEP_MAX_HEADER:,} bytes")
    opening = np.frombuffer(len(encoded).to_bytes(8, "little") + encoded, np.uint8)
    with new_file(path, opening.size + end) as medium:
        medium.write(0, opening)
        for name in names:
            offset = opening.size + header[name]["data_offsets"][0]
            medium.write(offset, np.ascontiguousarray(tensors[name]))
