"""Weights that hold NaN or infinity never replace a good checkpoint."""

import numpy as np
import pytest

import firmstep
from firmstep import Checkpoint
from firmstep.lowlevel import ffi, lib
from support.checkpoints import patch, sections, trained
from support.optimizers import STATE_DTYPES, f32, ones


@pytest.fixture
def good(tmp_path):
    path = tmp_path / "run.fstep"
    trained().save(path)
    before = path.read_bytes()
    yield path
    assert (path.read_bytes(), [*tmp_path.iterdir()]) == (before, [path])


@pytest.mark.parametrize("weights_only", [False, True])
@pytest.mark.parametrize("state_dtype", STATE_DTYPES)
@pytest.mark.parametrize("ruin", [np.nan, np.inf, -np.inf])
def test_save_names_the_parameter(good, ruin, state_dtype, weights_only):
    params = {"fine": ones(3), "w": ones(50, 7).T}
    opt = firmstep.AdamW(params, state_dtype=state_dtype)
    for place in [(0, 0), (3, 20), (6, 49)]:
        params["w"][place] = ruin
        with pytest.raises(firmstep.InvalidExternalData, match="'w' holds NaN or infinity"):
            opt.save(good, weights_only=weights_only)
        params["w"][place] = 1


def test_save_checkpoint_refuses_too(good):
    with pytest.raises(firmstep.InvalidExternalData, match="'w' holds NaN or infinity"):
        firmstep.save_checkpoint(Checkpoint(params={"w": f32([1, np.nan])}), good)


def test_frozen_tensors_and_properties_may_hold_anything(tmp_path):
    largest = np.finfo(np.float32).max
    opt = firmstep.SGD({"w": f32([largest, -largest])}, frozen={"mask": f32([-np.inf, np.nan])})
    opt.save(tmp_path / "run.fstep", properties={"best": np.inf})
    np.testing.assert_equal(firmstep.load_checkpoint(tmp_path / "run.fstep").frozen, opt.frozen)


def test_a_file_that_already_holds_nan_still_opens(tmp_path):
    path, opt = tmp_path / "old.fstep", trained()
    opt.save(path)
    manifest, data = sections(path.read_bytes())
    patch(path, data - manifest, "<f", np.nan)
    for load in (lambda: opt.load(path), lambda: opt.restore(firmstep.load_checkpoint(path))):
        opt.params["w"][0, 0] = 0
        load()
        assert np.isnan(opt.params["w"][0, 0])


@pytest.mark.parametrize(("start", "stride", "saved"), [(0, 8, True), (4, -8, True), (1, 8, False)])
def test_only_the_elements_of_a_strided_record_count(start, stride, saved):
    values = ffi.new("float[]", [1, 1, 1, np.nan, 1, 1])
    name, sizes = ffi.new("char[]", b"w"), ffi.new("size_t[]", [3])
    strides = ffi.new("ptrdiff_t[]", [stride])
    tensor = name, values + start, lib.FSTEP_FLOAT32, 1, sizes, strides
    record = ffi.new("fstep_record *", {"kind": lib.FSTEP_PARAMETER, "tensor": tensor})
    memory, buffer = ffi.new("char[]", 1000), ffi.new("char[]", 128)
    medium = ffi.new("fstep_medium *", lib.fstep_memory_medium(memory, 1000))
    medium.buffer, medium.buffer_size = buffer, 128
    summary = ffi.new("fstep_summary *")
    status = lib.fstep_save_records(summary, record, 1, medium, ffi.NULL, ffi.NULL)
    assert (status == lib.FSTEP_OK) == saved
