"""Fuzzes the readers of ONNX Runtime's files with atheris. Arguments go to libFuzzer.

Any exception but firmstep's own is a finding, and so is a checkpoint that changes when it is
written and read again.
"""

import contextlib
import io
import sys
import warnings
from pathlib import Path

import atheris
import numpy as np

import firmstep

with atheris.instrument_imports(include=["firmstep.ort", "firmstep._formats"]):
    from firmstep._formats.source import Malformed, Source
    from firmstep.ort import _graph, _load, _module, _optimizer, _save, _storable

FILES = Path(__file__).parents[1] / "ort_adapter/files"
EXTERNAL_DATA = bytes(range(256)) * 4


def read(data):
    source = Source(io.BytesIO(data))
    return _load.read_checkpoint(source, lambda: Source(io.BytesIO(EXTERNAL_DATA)))


def write(checkpoint):
    file = io.BytesIO()
    _save.Layout(_storable.as_stored(checkpoint)[0], external=False).write(file)
    return file.getvalue()


def as_checkpoint(data):
    written = write(read(data))
    try:
        assert write(read(written)) == written
    except (Malformed, firmstep.Error) as error:
        raise AssertionError("we refuse what we wrote") from error


def as_graph(data):
    graph = _graph.read_graph(Source(io.BytesIO(data)))
    with contextlib.suppress(firmstep.Error):
        _module._match("graph", graph, dict.fromkeys(graph.inputs, np.ones(3, np.float32)))
    kind, settings = _optimizer._translate(graph.nodes)
    kind([np.ones(1, np.float32)], threads=1, **settings)


def test_one_input(data):
    with contextlib.suppress(Malformed, firmstep.Error):
        (as_checkpoint if data[4:8] == b"ODTC" else as_graph)(data)


if __name__ == "__main__":
    warnings.simplefilter("error")
    warnings.simplefilter("ignore", _storable.DataLossWarning)
    seeds = [str(path) for path in FILES.iterdir() if path.suffix in (".ckpt", ".onnx", ".ort")]
    atheris.Setup([*sys.argv, f"-seed_inputs={','.join(seeds)}"], test_one_input)
    atheris.Fuzz()
