"""Makes small ONNX files from text, and runs them in onnxruntime."""

import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper, parser

import firmstep

ROWS = 6


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def labels(classes):
    return np.arange(ROWS) % classes


def make_model(text, opset=17, **tensors):
    """A tuple stands for random values of that shape."""
    domains = f'"" : {opset}, "ai.onnx.ml" : 1, "custom" : 1'
    model = parser.parse_model(f"<ir_version: 9, opset_import: [{domains}]> model {text}")
    for seed, (name, value) in enumerate(tensors.items()):
        array = normal(*value, seed=seed) * np.float32(0.5) if isinstance(value, tuple) else value
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    return model


def write(folder, text, opset=17, **tensors):
    onnx.save(make_model(text, opset, **tensors), folder / "model.onnx")
    return folder / "model.onnx"


def run(path, *inputs):
    """Its last output, row by row if it was exported for one. A ZipMap becomes an array."""
    session = onnxruntime.InferenceSession(path)
    ports = session.get_inputs()
    step = 1 if ports[0].shape[0] == 1 else len(inputs[0])
    parts = []
    for start in range(0, len(inputs[0]), step):
        fed = {port.name: x[start : start + step] for port, x in zip(ports, inputs, strict=True)}
        result = session.run(None, fed)[-1]
        parts.append([[*row.values()] for row in result] if isinstance(result, list) else result)
    return np.concatenate(parts)


def assert_predicts_like(session, path, *inputs):
    """For all the rows, for a short batch and for one row."""
    expected = run(path, *inputs)
    for rows in (len(expected), 3, 1):
        got = session.predict(*(x[:rows] for x in inputs))
        assert got.shape == expected[:rows].shape
        np.testing.assert_allclose(got, expected[:rows], 2e-5, 2e-6)


def assert_fine_tunes(path, batch, folder, **options):
    """It predicts as onnxruntime does, learns, and is saved as a model that predicts as we do."""
    session = firmstep.compile(path, batch, **options).session(lr=1e-2)
    assert_predicts_like(session, path, *batch[:-1])
    losses = [session.train_step(*batch) for _ in range(8)]
    assert losses[-1] < losses[0]
    session.module.save(folder / "trained.onnx")
    onnx.checker.check_model(folder / "trained.onnx")
    assert_predicts_like(session, folder / "trained.onnx", *batch[:-1])
    return session
