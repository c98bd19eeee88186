"""Exceptions, raw status codes, copying, docstrings and imports."""

import copy
import doctest
import importlib
import pickle
from pathlib import Path

import numpy as np
import pytest

import firmstep
from firmstep.lowlevel import ffi, lib
from support.optimizers import ones, run_python

#: The folders that need more than NumPy.
EXTRAS = {"torch", "executorch", "ort", "_tracing", "from_torch", "from_onnx"}
CODES = {
    firmstep.InvalidState: 0x02,
    firmstep.InvalidArgument: 0x12,
    firmstep.NonFiniteGradient: 0x12,
    firmstep.NotFound: 0x20,
    firmstep.MemoryAllocationFailed: 0x21,
    firmstep.AccessFailed: 0x22,
    firmstep.InvalidExternalData: 0x24,
}


@pytest.mark.parametrize(("kind", "code"), CODES.items())
def test_each_exception_has_executorchs_code_and_crosses_processes(kind, code):
    error = pickle.loads(pickle.dumps(kind("why")))
    assert (type(error), str(error), error.code) == (kind, "why", firmstep.Status(code))
    assert isinstance(error, firmstep.Error)


def test_a_misspelt_keyword_is_named_with_the_optimizer():
    with pytest.raises(TypeError, match=r"^AdamW\(\) has no keyword argument 'budgte'"):
        firmstep.AdamW([np.ones(2, np.float32)], budgte=4096)


def test_exceptions_are_also_the_built_in_ones():
    assert issubclass(firmstep.NonFiniteGradient, firmstep.InvalidArgument)
    assert issubclass(firmstep.InvalidArgument, ValueError)
    error = pickle.loads(pickle.dumps(firmstep.MemoryAllocationFailed("why", 2, 1)))
    assert isinstance(error, MemoryError)
    assert (error.required, error.available) == (2, 1)


@pytest.mark.parametrize("kind", ["status", "reason"])
def test_every_status_and_reason_has_its_own_text(kind):
    values = [*ffi.typeof(f"fstep_{kind}").elements, 0x7F]
    texts = [ffi.string(getattr(lib, f"fstep_{kind}_text")(value)).decode() for value in values]
    assert len(set(texts)) == len(texts)
    assert texts[-1] == f"unknown {kind}"


def test_raw_status_codes_through_lowlevel():
    name, sizes = ffi.new("char[]", b"w"), ffi.new("size_t[]", [2])
    weights, slopes = ffi.new("float[]", [1, 1]), ffi.new("float[]", [1, float("inf")])
    parameter = ffi.new("fstep_tensor *", (name, weights, lib.FSTEP_FLOAT32, 1, sizes))
    gradient = ffi.new("fstep_tensor *", (name, slopes, lib.FSTEP_FLOAT32, 1, sizes))
    config = ffi.new("fstep_config *", [lib.fstep_sgd()])
    group = ffi.new("fstep_group_spec *", ({"lr": 0.5}, parameter, 1))
    layout, error = ffi.new("fstep_layout *"), ffi.new("fstep_error *")
    assert lib.fstep_plan(config, group, 1, layout, error) == 0x00
    assert layout.total == firmstep.plan({"w": (2,)}, "sgd").nbytes

    arena, made = ffi.new("char[]", layout.total), ffi.new("fstep_optimizer **")
    assert lib.fstep_create(config, group, 1, arena, layout.total - 1, made, error) == 0x21
    assert (error.required, error.available) == (layout.total, layout.total - 1)
    assert lib.fstep_create(config, group, 1, arena, layout.total, made, error) == 0x00
    assert lib.fstep_commit(made[0], 1, error) == 0x02
    assert lib.fstep_step(made[0], gradient, 1, ffi.NULL, error) == 0x12
    assert (error.reason, ffi.string(error.subject)) == (lib.FSTEP_NONFINITE_GRADIENT, b"w")
    slopes[1] = -1
    assert lib.fstep_step(made[0], gradient, 1, ffi.NULL, error) == 0x00
    assert list(weights) == [0.5, 1.5]


@pytest.mark.parametrize("duplicate", [pickle.dumps, copy.copy, copy.deepcopy])
def test_nothing_that_points_into_the_arena_can_be_pickled_or_copied(duplicate):
    opt = firmstep.AdamW([ones(1)])
    with pytest.raises(TypeError, match="cannot be pickled or copied"):
        duplicate(opt)
    with pytest.raises((TypeError, AttributeError)):
        duplicate(opt.groups[0])


def test_repr_shows_the_essentials():
    opt = firmstep.SGD([ones(1), ones(2)], lr=0.5, budget="4KiB", backend="scalar")
    opt.step({})
    assert repr(opt) == f"<firmstep.SGD: 2 tensors, step 1, {opt.memory.used} B of 4 KiB, scalar>"
    assert repr(opt.groups[0]).startswith("Group(lr=0.5, momentum=0.0,")


def test_the_examples_in_docstrings_are_right(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    package = Path(firmstep.__file__).parent
    files = [
        path.relative_to(package) for path in package.rglob("*.py") if ">>>" in path.read_text()
    ]
    names = [".".join(path.with_suffix("").parts) for path in files if not EXTRAS & {*path.parts}]
    results = [doctest.testmod(importlib.import_module(f"firmstep.{name}")) for name in names]
    assert sum(result.failed for result in results) == 0
    assert all(result.attempted for result in results)
    assert sum(result.attempted for result in results) >= 15


def test_importing_firmstep_imports_no_framework():
    loaded = run_python("print(*sys.modules)").split()
    assert "firmstep" in loaded
    assert not {"torch", "onnx", "executorch", "safetensors", "sklearn"} & set(loaded)


@pytest.mark.parametrize("name", ["weight_decay", "schedule", "threads", "budget", "nonfinite"])
def test_an_assignment_that_would_have_no_effect_is_refused(name):
    with pytest.raises(AttributeError, match=name):
        setattr(firmstep.AdamW([ones(1)]), name, 1)


def test_a_command_that_lacks_its_framework_names_the_extra(tmp_path):
    (tmp_path / "model.pte").write_bytes(b"....ET12")
    output = run_python(f"""
    from firmstep.cli import main
    sys.modules.update(torch=None, executorch=None)
    print(main(["train", "{tmp_path}/model.pte", "data.npz", "--json"]))
    """)
    assert "`executorch` extra" in output and output.endswith("1\n")
