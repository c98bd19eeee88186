"""Plain safetensors files. Their own library's NumPy side can read no bfloat16."""

import json
import math
import os
import sys
from collections.abc import Container, Mapping
from pathlib import PurePath
from typing import Any, NamedTuple, NoReturn

import numpy as np

from .._base.arguments import key_of
from .._base.errors import InvalidArgument
from .._base.tensors import BFLOAT16, Array, placeholder
from ..lowlevel import lib
from .checkpoint.media import new_file
from .checkpoint.model import Checkpoint, Property
from .kinds import SAFETENSORS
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
_BITS = {code: 8 * dtype.itemsize for code, dtype in DTYPES.items()} | _OPAQUE
_MAX_RANK = 64  # NumPy's
_METADATA = "__metadata__"
_OUR_TENSORS = {"__firmstep__.manifest", "__firmstep__.checksums"}
#: What the metadata's "format" may be, for Hugging Face's libraries to load a file.
_FRAMEWORKS = "pt", "tf", "flax", "mlx"
RENAMED_FORMAT = "firmstep.format"


class Listed(NamedTuple):
    """A tensor as the header describes it. Its offsets are from the start of the file."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    begin: int
    end: int


def is_plain(source: Source) -> bool:
    """Safetensors, but not one of our checkpoints."""
    return source.kind() == SAFETENSORS


def read_header(source: Source) -> tuple[dict[str, str], list[Listed]]:
    """The metadata and the tensors, of a file that the safetensors library would accept too."""
    length = int.from_bytes(source.peek(0, 8), "little")
    if length > (limit := lib.FSTEP_MAX_HEADER):
        raise Malformed(f"claims a header of {length:,} bytes; the limit is {limit:,}")
    header = _json_object(source.read(8, length), "is damaged: its safetensors header is not JSON")
    if header.keys() & _OUR_TENSORS:  # its moments must not pass for weights
        raise Malformed("is a firmstep checkpoint that is corrupt, or that another tool rewrote")
    metadata = header.pop(_METADATA, None)
    if metadata is not None and not _maps_text_to_text(metadata):
        raise Malformed("is damaged: its metadata is not all text")
    tensors = [_listed(name, fields, 8 + length) for name, fields in header.items()]
    _check_places(tensors, 8 + length, source.size)
    return metadata or {}, tensors


def read_index(source: Source, path: str) -> dict[str, set[str]]:
    """From a model.safetensors.index.json: each shard's path, and the tensors that it must have."""
    complaint = "is JSON but no index of safetensors shards, or is damaged"
    if source.size > lib.FSTEP_MAX_HEADER:
        raise Malformed(complaint)
    places: Any = _json_object(source.read(0, source.size), complaint).get("weight_map")
    if not _maps_text_to_text(places):
        raise Malformed(complaint)
    names: dict[str, set[str]] = {}
    for name, shard in places.items():
        names.setdefault(os.path.normpath(shard), set()).add(name)
    for shard in names:  # links may lead anywhere, as they do in Hugging Face's cache
        if os.path.isabs(shard) or os.pardir in PurePath(shard).parts:
            raise Malformed(f"names the shard {shard!r}, which is outside its folder")
    folder = os.path.dirname(path) or os.curdir
    return {os.path.join(folder, shard): held for shard, held in names.items()}


def _json_object(data: bytes, complaint: str) -> dict[str, Any]:
    def refuse(constant: str = "") -> NoReturn:
        raise Malformed(complaint) from None

    try:
        value = json.loads(data.decode(), parse_constant=refuse)
        if b"\\u" in data:  # Python alone takes half of a surrogate pair
            json.dumps(value, ensure_ascii=False).encode()
    except (ValueError, RecursionError):
        refuse()
    return value if isinstance(value, dict) else refuse()


def _maps_text_to_text(value: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(each, str) for each in value.values())


def _listed(name: str, fields: Any, start: int) -> Listed:
    match fields:
        case {"dtype": str(code), "shape": list(shape), "data_offsets": [begin, end]} if all(
            type(number) is int and number >= 0 for number in (*shape, begin, end)
        ):
            listed = Listed(name, code, tuple(shape), start + begin, start + end)
        case _:
            raise Malformed(f"is damaged: {name!r} has no valid dtype, shape and offsets")
    if code not in _BITS:
        raise _unreadable(listed)
    if len(shape) > _MAX_RANK or 8 * math.prod(filter(None, shape)) > sys.maxsize:
        raise Malformed(f"is damaged: {name!r} has an absurd shape")
    if math.prod(shape) * _BITS[code] != 8 * (end - begin):
        raise Malformed(f"is damaged: the shape of {name!r} does not agree with its offsets")
    return listed


def _check_places(tensors: list[Listed], start: int, size: int) -> None:
    """Every byte after the header belongs to exactly one tensor."""
    reached = start
    for tensor in sorted(tensors, key=lambda tensor: (tensor.begin, tensor.end)):
        if tensor.end > size:
            raise Malformed(f"is truncated: {tensor.name!r} does not end within it")
        if tensor.begin != reached:
            fault = "overlaps another tensor" if tensor.begin < reached else "follows a gap"
            raise Malformed(f"is damaged: {tensor.name!r} {fault}")
        reached = tensor.end
    if reached < size:
        raise Malformed(f"is damaged: it has {size - reached:,} bytes after its last tensor")


def _unreadable(listed: Listed) -> Malformed:
    return Malformed(f"holds {listed.name!r} as {listed.dtype!r}, which firmstep cannot read")


def widen(array: Array) -> Array:
    """Float32 for a 16-bit float, which is exact. Any other array stays as it is."""
    if array.dtype == BFLOAT16:
        bits = array.view(np.uint16).astype(np.uint32)
        bits <<= 16
        return bits.view(np.float32)
    return array.astype(np.float32) if array.dtype == np.float16 else array


def _tensor(source: Source, listed: Listed, values: bool) -> Array:
    if listed.dtype in DTYPES:
        return source.array(listed.begin, listed.shape, DTYPES[listed.dtype], values)
    if values:
        raise _unreadable(listed)
    return placeholder(listed.begin, np.dtype([(listed.dtype.lower(), np.uint8)]), listed.shape)


def load_weights(path: str, *, values: bool = True) -> Checkpoint:
    """Float32 tensors become parameters, the others frozen, and the metadata properties."""
    with opened(path) as source:
        metadata, tensors = read_header(source)
        found = Checkpoint(properties={name: text for name, text in metadata.items() if name})
        for listed in tensors:
            array = _tensor(source, listed, values)
            (found.params if listed.dtype == "F32" else found.frozen)[listed.name] = array
    return found


def weights_for(path: str, trained: Container[str], frozen: Container[str]) -> Checkpoint:
    """A plain file does not say what is trained, so all is frozen. `trained` is widened.

    A tensor of a type that cannot be loaded is left out, unless it is one of those named.
    """
    found = Checkpoint()
    with opened(path) as source:
        for listed in read_header(source)[1]:
            if listed.name in trained:
                found.frozen[listed.name] = widen(_tensor(source, listed, values=True))
            elif listed.name in frozen or listed.dtype in DTYPES:
                found.frozen[listed.name] = _tensor(source, listed, values=True)
    return found


def names_no_framework(properties: Mapping[str, Property]) -> bool:
    """There is a property "format", which cannot be the metadata's."""
    return properties.get("format", "pt") not in _FRAMEWORKS


def _metadata(properties: Mapping[str, Property]) -> dict[str, str]:
    metadata = {name: str(value) for name, value in properties.items()}
    if names_no_framework(properties):
        if RENAMED_FORMAT in metadata:
            raise InvalidArgument(f"the properties 'format' and {RENAMED_FORMAT!r} would collide")
        metadata[RENAMED_FORMAT] = metadata.pop("format")
    return {"format": "pt", **metadata}


def save_weights(checkpoint: Checkpoint, path: str) -> None:
    """Parameters and frozen tensors, with the properties as text in the metadata."""
    tensors = checkpoint.params | checkpoint.frozen
    if checkpoint.nominal:
        raise InvalidArgument("a nominal checkpoint has no weights")
    if _METADATA in tensors:
        raise InvalidArgument(f"plain safetensors cannot hold a tensor named {_METADATA!r}")
    names = sorted(tensors, key=lambda name: -tensors[name].itemsize)  # for alignment
    header: dict[str, Any] = {_METADATA: _metadata(checkpoint.properties)}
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
