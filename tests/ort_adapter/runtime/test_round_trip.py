"""The real onnxruntime-training-cpu loads what we write, and resumes from it."""

from dataclasses import replace

import numpy as np
import pytest
from onnxruntime import OrtValue
from onnxruntime.training import api

import firmstep
from firmstep import Checkpoint, ort
from ort_adapter.traces import FILES, NAMES, Trace, assert_close, assert_same


def training_graph(name):
    return FILES / ("frozen_training_model.onnx" if name == "frozen" else "training_model.onnx")


def train_in_onnx_runtime(name, source, steps, target):
    trace, state = Trace(name), api.CheckpointState.load_checkpoint(source)
    module = api.Module(training_graph(name), state)
    optimizer = api.Optimizer(trace.graph, module)
    scheduler = api.LinearLRScheduler(optimizer, 12, 3, 0.02)  # total first, whatever it says
    for index in steps:
        assert optimizer.get_learning_rate() == trace.data["lr"][index]
        module(*trace.batch(index))
        optimizer.step()
        scheduler.step()
        module.lazy_reset_grad()
    api.CheckpointState.save_checkpoint(state, target, include_optimizer_state=True)


def train_in_firmstep(name, source, steps, target, **options):
    trace, checkpoint = Trace(name), ort.load_checkpoint(source)
    module = ort.Module(training_graph(name), checkpoint)
    opt = trace.optimizer(module.parameters)
    opt.restore(checkpoint)
    session = firmstep.Session(module, opt)
    for index in steps:
        session.train_step(*trace.batch(index))
    with pytest.warns(ort.DataLossWarning):
        ort.save_checkpoint(opt.checkpoint(), target, **options)


@pytest.mark.parametrize("external_data", [False, True])
@pytest.mark.parametrize("name", NAMES)
def test_a_run_moves_to_firmstep_and_back_on_one_trajectory(name, external_data, tmp_path):
    start, there, back, end, unbroken = (tmp_path / f"{index}.ckpt" for index in range(5))
    module = ort.Module(training_graph(name), FILES / "initial.ckpt")
    ort.save_checkpoint(Checkpoint(params=module.parameters, frozen=module.frozen), start)
    train_in_onnx_runtime(name, start, range(10), unbroken)

    train_in_onnx_runtime(name, start, range(4), there)
    train_in_firmstep(name, there, range(4, 7), back, external_data=external_data)
    train_in_onnx_runtime(name, back, range(7, 10), end)

    moved, straight = ort.load_checkpoint(end), ort.load_checkpoint(unbroken)
    assert_close(moved.params, straight.params)
    assert_close(moved.params, Trace(name).tensors("param", 9))
    assert_close(moved.frozen, straight.frozen, 0)
    assert moved.groups[0].step_count == 10
    for param, state in straight.groups[0].state.items():
        for key, value in state.items():
            np.testing.assert_allclose(moved.groups[0].state[param][key], value, rtol=0, atol=1e-6)


@pytest.mark.parametrize("external_data", [False, True])
def test_it_loads_every_type_that_we_write_and_we_read_its_copy(external_data, tmp_path):
    types = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f4", "f8"]
    checkpoint = Checkpoint(
        params={'"重み"': np.float32([[1, 2, 3], [4, 5, 6]]).T, "scalar": np.array(7, np.float32)},
        frozen={code: np.arange(3).astype(code) for code in types} | {"none": np.ones((3, 0))},
        properties={"epoch": -(2**40), "zero": 0, "loss": 0.25, "note": "héllo", "empty": ""},
    )
    ort.save_checkpoint(checkpoint, tmp_path / "ours", external_data=external_data)
    state = api.CheckpointState.load_checkpoint(tmp_path / "ours")
    tensors = dict(state.parameters)
    assert_close({k: v.data for k, v in tensors.items()}, checkpoint.params | checkpoint.frozen, 0)
    assert {k for k, v in tensors.items() if v.requires_grad} == set(checkpoint.params)
    assert dict(state.properties) == checkpoint.properties
    api.CheckpointState.save_checkpoint(state, tmp_path / "theirs")
    assert_same(ort.load_checkpoint(tmp_path / "theirs"), checkpoint)


def test_it_completes_our_nominal_checkpoint(tmp_path):
    trace, full = Trace("adamw_custom"), ort.load_checkpoint(FILES / "initial.ckpt")
    ort.save_checkpoint(replace(full, nominal=True), tmp_path / "c")
    module = api.Module(training_graph(""), api.CheckpointState.load_checkpoint(tmp_path / "c"))
    with pytest.raises(RuntimeError, match="nominal"):
        module(*trace.batch(0))
    flat = np.concatenate([array.ravel() for array in trace.tensors("init").values()])
    module.copy_buffer_to_parameters(OrtValue.ortvalue_from_numpy(flat)._ortvalue, False)
    assert module(*trace.batch(0)) == pytest.approx(trace.data["loss"][0])
