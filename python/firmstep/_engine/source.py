"""Finds the ONNX model that a program was compiled from, to write its weights back into."""

from typing import TYPE_CHECKING

from .._base.errors import InvalidArgument
from .._base.files import FilePath
from .image import Image

if TYPE_CHECKING:
    from .._formats.onnx_file import OnnxFile


def source_model(image: Image, path: FilePath | None) -> "OnnxFile":
    """A program keeps only a checksum of it, because a program may have to fit in flash."""
    if "onnx source" not in image.notes:
        raise InvalidArgument(
            f"{image.origin} was not compiled from an ONNX file, so it cannot be saved as one; "
            "save it as .fprog, or use copy_to and export the torch model"
        )
    if path is None and image.source is None:
        raise InvalidArgument(
            f"{image.origin} does not hold its ONNX model; "
            "give the file that it was compiled from, as source="
        )
    from .._formats.onnx_file import OnnxFile

    model: OnnxFile = image.source if path is None else OnnxFile(path)
    trained = {tensor.name for tensor in image.with_role("weight")}
    if path is not None and model.fingerprint(trained) != image.notes["onnx source"]:
        raise InvalidArgument(
            f"{image.origin} was not compiled from {path}: its graph or a frozen tensor differs"
        )
    return model
