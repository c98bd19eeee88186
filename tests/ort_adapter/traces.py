"""ONNX Runtime's recorded runs, and the comparisons that the tests share."""

from pathlib import Path

import numpy as np

import firmstep
from firmstep import ort

FILES = Path(__file__).with_name("files")
NAMES = sorted(path.stem.removeprefix("trace_") for path in FILES.glob("trace_*.npz"))
RATES = {"lr": 0.02, "schedule": firmstep.LinearSchedule(warmup_steps=3, total_steps=12)}


class Trace:
    def __init__(self, name):
        with np.load(FILES / f"trace_{name}.npz") as file:
            self.data = dict(file)
        self.graph = FILES / f"optimizer_{'adamw_custom' if name == 'frozen' else name}.onnx"
        self.step5 = FILES / f"step5_{name}.ckpt"

    def tensors(self, kind, index=...):
        return {str(n): self.data[f"{kind}/{n}"][index].copy() for n in self.data["names"]}

    def batch(self, index):
        return self.data["x"][index], self.data["y"][index]

    def optimizer(self, params=None, **keywords):
        params = params or self.tensors("init")
        return ort.optimizer_from_graph(self.graph, params, **RATES, **keywords)


def assert_close(actual, expected, tolerance=1e-6):
    assert actual.keys() == expected.keys()
    for name, array in expected.items():
        assert (actual[name].dtype, actual[name].shape) == (array.dtype, array.shape), name
        if tolerance:
            np.testing.assert_allclose(actual[name], array, rtol=0, atol=tolerance, err_msg=name)
        else:
            assert actual[name].tobytes() == array.tobytes(), name


def assert_same(actual, expected):
    """Two checkpoints."""
    assert_close(actual.params, expected.params, 0)
    assert_close(actual.frozen, expected.frozen, 0)
    assert {k: repr(v) for k, v in actual.properties.items()} == {
        k: repr(v) for k, v in expected.properties.items()
    }
    assert (actual.algorithm, actual.nominal) == (expected.algorithm, expected.nominal)
    for ours, theirs in zip(actual.groups, expected.groups, strict=True):
        assert repr(ours) == repr(theirs)
        assert ours.state.keys() == theirs.state.keys()
        for name, state in theirs.state.items():
            pair = ({k: np.asarray(v) for k, v in s.items()} for s in (ours.state[name], state))
            assert_close(*pair, 0)
