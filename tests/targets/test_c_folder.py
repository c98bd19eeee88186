"""A program's C folder builds by itself, and trains with Python's bits on every target."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from cross import AARCH64, CORTEX_M3, CORTEX_M4F, HOST, SMALL, call
from firmware_training import Device
from torch import nn

import firmstep
from engine.device import batches, program
from firmstep.cli import main

SCHEDULE = firmstep.CosineSchedule(warmup_steps=1, total_steps=9)
X = np.ones((2, 3), np.float32)


@pytest.mark.parametrize(
    ("target", "flags", "settings"),
    [
        (CORTEX_M4F, SMALL, {"max_grad_norm": 0.5, "schedule": SCHEDULE}),
        (CORTEX_M4F, ["-O2", "-fno-math-errno"], {"accumulate": 3, "state_dtype": "int8"}),
        (CORTEX_M3, SMALL, {"accumulate": 2, "optimizer": "sgd", "momentum": 0.9}),
        (AARCH64, ["-O2"], {"amsgrad": True, "betas": (0.8, 0.99), "accumulate": 2}),
        (HOST, ["-Os"], {"optimizer": "adam", "state_dtype": "bfloat16", "max_grad_norm": np.inf}),
    ],
    ids=["Cortex-M4F", "Cortex-M4F at -O2", "Cortex-M3", "AArch64", "x86-64"],
)
def test_a_whole_run_has_pythons_bits(tmp_path, target, flags, settings):
    data, session = batches(6), program().session(lr=0.01, **settings)
    Device(program(), tmp_path, lr=0.01, **settings).train(target, data, *flags)
    for batch in data:
        session.train_step(*batch)
    session.optimizer.save(tmp_path / "python.fstep")
    assert (tmp_path / "python.fstep").read_bytes() in (tmp_path / "store.bin").read_bytes()
    assert (tmp_path / "predictions.bin").read_bytes() == session.predict(data[0][0]).tobytes()


def test_cmake_builds_it_for_cpp_and_a_program_that_needs_more_is_refused(tmp_path):
    name = '*/ "\\\n#error ??/'
    model = nn.Sequential()
    model.add_module(name, nn.Linear(3, 3))
    firmstep.compile(model, (X, X), loss="mse").save_c_folder(tmp_path / "model")
    program().save(tmp_path / "other.fprog")
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.21)\nproject(user C CXX)\nadd_subdirectory(model)\n"
        f"add_executable(user {Path(__file__).with_name('two_programs.cpp')})\n"
        "target_link_libraries(user firmstep::firmstep)\n"
    )
    call("cmake", "-S", tmp_path, "-B", tmp_path / "build", "-DCMAKE_BUILD_TYPE=MinSizeRel")
    call("cmake", "--build", tmp_path / "build")
    output = call(tmp_path / "build/user", cwd=tmp_path)
    assert output == f"{name}.weight\nneeds a kernel that this build leaves out\n"
    symbols = call("nm", tmp_path / "build/user")
    assert " product" in symbols and not re.search("pick|scatter|noise|exp_tile", symbols)


def test_one_command_takes_an_onnx_model_to_firmware_and_a_dump_takes_it_back(tmp_path):
    weight = onnx.numpy_helper.from_array(np.eye(3, dtype=np.float32), "w")
    x, y = (
        onnx.helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, ["rows", 3]) for n in "xy"
    )
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node("MatMul", ["x", "w"], ["y"])], "g", [x], [y], [weight]
    )
    source, opset = tmp_path / "m.onnx", onnx.helper.make_opsetid("", 17)
    onnx.save(onnx.helper.make_model(graph, opset_imports=[opset]), source)
    options = "--loss", "mse", "--batch-size", "2", "--c-folder", str(tmp_path / "folder")
    assert main(["compile", str(source), *options]) == 0

    loaded = firmstep.load_program(tmp_path / "m.fprog")
    device = Device(loaded, tmp_path)
    for name in ("src/firmstep_model.c", "include/firmstep_model.h"):
        assert (tmp_path / "folder" / name).read_text() == (device.model / name).read_text()
    device.train(HOST, [[X, 2 * X]])
    session = loaded.session()
    session.optimizer.load(tmp_path / "store.bin")
    session.module.save(tmp_path / "trained.onnx", source=source)
    (trained,) = map(
        onnx.numpy_helper.to_array, onnx.load(tmp_path / "trained.onnx").graph.initializer
    )
    after_adamws_first_step = np.eye(3) * (1 - 1e-5) + 1e-3
    np.testing.assert_allclose(trained, after_adamws_first_step, rtol=1e-6)


def test_writing_it_again_replaces_only_its_own_files(tmp_path):
    program().save_c_folder(tmp_path)
    (tmp_path / "src/mine.c").write_text("mine")
    (tmp_path / "src/obsolete.c").write_text("from another release")
    with (tmp_path / "firmstep_files.txt").open("a") as listed:
        listed.write("src/obsolete.c\n")
    unchanged = (tmp_path / "src/engine/run.c").stat().st_ino
    program().save_c_folder(tmp_path, lr=0.125)
    assert ".lr = 0.125," in (tmp_path / "src/firmstep_model.c").read_text()
    assert (tmp_path / "src/mine.c").exists() and not (tmp_path / "src/obsolete.c").exists()
    assert (tmp_path / "src/engine/run.c").stat().st_ino == unchanged


def test_a_folder_with_the_users_own_build_is_refused(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text("mine")
    with pytest.raises(firmstep.InvalidArgument, match=r"CMakeLists\.txt was not written by"):
        program().save_c_folder(tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]
    with pytest.raises(firmstep.AccessFailed):
        program().save_c_folder(tmp_path / "CMakeLists.txt")
