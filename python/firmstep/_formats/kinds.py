"""Tells what a file is from its first bytes, to read it, to name it, or to spare it."""

import contextlib
import os
import re
from typing import NamedTuple

from .._base.errors import InvalidArgument
from .._base.files import FilePath, expand

OPENING_BYTES = 64


class Kind(NamedTuple):
    title: str
    signature: bytes
    """A regular expression for its first bytes."""
    advice: str = ""
    """For someone who gave it to a reader of weights."""
    suffix: str | None = None
    """If it has one to itself."""

    def __str__(self) -> str:
        return f"{self.title}; {self.advice}" if self.advice else self.title


_FOR_PLAN = "for `firmstep plan`, "
_TO_ONNX = "to plan or train it, "
_FROM_PROGRAM = "for its weights, use firmstep.load_program(...).session().module"
_FROM_KERAS = _TO_ONNX + 'load it in Keras and call model.export("model.onnx", format="onnx")'
_FROM_EXECUTORCH = (
    "save the PyTorch model's weights with the safetensors library, or plan a training program "
    "in Python: firmstep.plan(firmstep.executorch.Module(...).parameters)"
)
_FROM_TENSORS = "save its tensors with the safetensors library"

CHECKPOINT = Kind("a firmstep checkpoint", rb'.{8}\{"__firmstep__\.manifest"', suffix=".fstep")
# The top half of its header's length is zero. The low half may spell anything.
SAFETENSORS = Kind("a safetensors file", rb".{4}\0{4}[{ \t\r\n]")
ORT_CHECKPOINT = Kind("an ONNX Runtime checkpoint", rb".{4}ODTC")
PROGRAM = Kind("a firmstep program", rb"\x89FPROG\r\n", _FROM_PROGRAM, ".fprog")
PTE = Kind("an ExecuTorch program", rb".{4}ET\d\d", _FROM_EXECUTORCH, ".pte")
PTD = Kind("an ExecuTorch data file", rb".{4}FT\d\d", _FROM_EXECUTORCH, ".ptd")
# Its first field, the IR version, and the tag of the next.
ONNX = Kind(
    "an ONNX model",
    rb"\x08[\x01-\x3f][\x12\x1a\x22\x28\x32\x3a\x42]",
    "`firmstep plan` lists its tensors, and `firmstep train` takes it as the model",
    ".onnx",
)
JSON = Kind("a JSON file", rb'\s*\{\s*"', "only `firmstep plan` reads an index of shards")
PARQUET = Kind("a Parquet table", rb"PAR1")
GZIP = Kind("compressed with gzip", rb"\x1f\x8b\x08", "unpack it first")
EMPTY = Kind("empty", rb"\Z")

WEIGHT_FILES = CHECKPOINT, SAFETENSORS, ORT_CHECKPOINT
"""What firmstep loads tensors from."""

#: The first that matches counts, so those that begin with an arbitrary number come first.
_KINDS = (
    *WEIGHT_FILES,
    PROGRAM,
    PTE,
    PTD,
    Kind(
        "a model in ONNX Runtime's own format",
        rb".{4}ORTM",
        _FOR_PLAN + "give its checkpoint, or the .onnx that it was made from",
    ),
    Kind(
        "a TensorFlow Lite model",
        rb".{4}TFL3",
        _TO_ONNX + "run `python -m tf2onnx.convert --tflite model.tflite --output model.onnx`",
    ),
    Kind(
        "a Keras model",
        rb"PK\x03\x04.{26}(metadata\.json|config\.json|model\.weights\.)",
        _FROM_KERAS,
    ),
    Kind("an HDF5 file, as from Keras", rb"\x89HDF", _FROM_KERAS),
    Kind("a zip archive, as from torch.save or numpy.savez", rb"PK\x03\x04", _FROM_TENSORS),
    Kind(
        "a pickle, as from an older torch.save", rb"\x80[\x02-\x05][\x8a\x95c}\](]", _FROM_TENSORS
    ),
    Kind("a NumPy array", rb"\x93NUMPY", _FROM_TENSORS),
    Kind("a GGUF model", rb"GGUF", "give the safetensors that it was made from"),
    PARQUET,
    GZIP,
    Kind("a web page", rb"(?i:\s*<(!doctype )?html)", "download the raw file"),
    ONNX,
    JSON,
    EMPTY,
)


def kind_of(opening: bytes) -> Kind | None:
    """Given the first OPENING_BYTES of a file, or all of a shorter one."""
    return next((kind for kind in _KINDS if re.match(kind.signature, opening, re.DOTALL)), None)


def check_replaceable(path: FilePath, kind: Kind) -> None:
    """Saving a file of this kind must not destroy another kind. A damaged one goes by its name."""
    path = expand(path)
    if not os.path.isfile(path):
        return
    found = None
    with contextlib.suppress(OSError), open(path, "rb") as file:
        found = kind_of(file.read(OPENING_BYTES))
    if found in (kind, EMPTY):
        return
    if found or os.path.splitext(os.path.realpath(path))[1] != kind.suffix:
        what = found.title if found else "a file of an unknown kind"
        raise InvalidArgument(
            f"{path} is {what}, which would be lost under {kind.title}; "
            "save under another name, or remove it first"
        )
