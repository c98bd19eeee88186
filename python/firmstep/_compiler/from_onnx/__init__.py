"""The front end for ONNX files. It needs the onnx library, and neither torch nor onnxruntime."""

from .model import OnnxModel, read_signature

__all__ = ["OnnxModel", "read_signature"]
