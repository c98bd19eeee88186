"""Reading ONNX Runtime's own files, and writing what reads back the same."""

import os
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

import firmstep
from firmstep import Checkpoint, ort
from firmstep.ort import _save
from ort_adapter.traces import FILES, NAMES, Trace, assert_close, assert_same

pytestmark = pytest.mark.filterwarnings("error")


@pytest.mark.parametrize("name", NAMES)
def test_a_checkpoint_equals_its_trace(name):
    trace = Trace(name)
    checkpoint = ort.load_checkpoint(trace.step5)
    (group,) = checkpoint.groups
    assert_close(checkpoint.params, trace.tensors("param", 4), 0)
    assert (group.name, group.step_count, group.initial_lr) == ("group0", 5, np.float32(0.02))
    assert group.lr is group.settings is None
    assert checkpoint.algorithm == ("sgd" if "sgd" in name else "adamw")
    if "sgd" in name:
        assert group.state == {key: {"step": 5} for key in checkpoint.params}
        return
    for ours, theirs in (("exp_avg", "momentum0"), ("exp_avg_sq", "momentum1")):
        assert_close({k: v[ours] for k, v in group.state.items()}, trace.tensors(theirs, 4), 0)


def test_frozen_tensors_and_properties():
    checkpoint = ort.load_checkpoint(FILES / "step5_frozen.ckpt")
    initial = ort.load_checkpoint(FILES / "initial.ckpt").params
    assert_close(checkpoint.frozen, {k: initial[k] for k in ("fc1.weight", "fc1.bias")}, 0)
    assert checkpoint.properties == {
        "epoch": 7,
        "zero": 0,
        "big": -1099511627779,
        "best_loss": float(np.float32(0.1)),
        "note": "héllo ✓",
        "empty": "",
    }


def test_external_data():
    inline = ort.load_checkpoint(FILES / "step5_adamw_custom.ckpt")
    assert_same(ort.load_checkpoint(FILES / "external.ckpt"), inline)


@pytest.mark.parametrize("name", ["nominal.ckpt", "nominal_resaved.ckpt"])
def test_a_nominal_checkpoint_has_names_and_no_values(name):
    checkpoint = ort.load_checkpoint(FILES / name)
    assert checkpoint.nominal
    empty = dict.fromkeys(Trace("adamw_custom").tensors("init"), np.empty(0, np.float32))
    assert_close(checkpoint.params, empty, 0)


@pytest.mark.parametrize("external_data", [False, True])
@pytest.mark.parametrize("path", sorted(FILES.glob("*.ckpt")), ids=lambda path: path.name)
def test_each_file_survives_a_round_trip(path, external_data, tmp_path):
    checkpoint = ort.load_checkpoint(path)
    ort.save_checkpoint(checkpoint, tmp_path / "copy", external_data=external_data)
    assert sorted(os.listdir(tmp_path)) == ["copy", "copy.data"][: 1 + external_data]
    assert_same(ort.load_checkpoint(tmp_path / "copy"), checkpoint)


def test_layouts_odd_sizes_and_names_survive(tmp_path):
    grid = np.arange(24, dtype=np.float32).reshape(4, 6)
    checkpoint = Checkpoint(
        params={'"\\重み': grid.T, "strided": grid[::-1, ::2], "scalar": grid[1, 1, ...]},
        frozen={"odd": np.int8([1, -2, 3]), "wide": np.float64([0.1]), "none": grid[:0]},
        properties={"minus": -0.0, "nan": float("nan"), "least": -(2**63), "nul": "a\0b"},
    )
    ort.save_checkpoint(checkpoint, tmp_path / "c")
    loaded = ort.load_checkpoint(tmp_path / "c")
    assert_same(loaded, checkpoint)
    assert all(a.flags.aligned and a.flags.writeable for a in loaded.frozen.values())


def test_further_groups_are_carried_along(tmp_path):
    checkpoint = ort.load_checkpoint(FILES / "step5_adamw_custom.ckpt")
    checkpoint.groups.append(replace(checkpoint.groups[0], name="a", step_count=9, state={}))
    ort.save_checkpoint(checkpoint, tmp_path / "c")
    assert_same(ort.load_checkpoint(tmp_path / "c"), checkpoint)


def test_a_lone_group_gets_the_name_that_onnx_runtime_reads(tmp_path):
    checkpoint = ort.load_checkpoint(FILES / "step5_adamw_custom.ckpt")
    renamed = replace(checkpoint, groups=[replace(checkpoint.groups[0], name="body")])
    ort.save_checkpoint(renamed, tmp_path / "c")
    assert_same(ort.load_checkpoint(tmp_path / "c"), checkpoint)


def test_rounded_properties_are_listed(tmp_path):
    checkpoint = Checkpoint(properties={"exact": 0.5, "loss": 0.1, "done": True})
    with pytest.warns(ort.DataLossWarning, match=r"properties \['loss'\]"):
        ort.save_checkpoint(checkpoint, tmp_path / "c")
    loaded = ort.load_checkpoint(tmp_path / "c").properties
    assert loaded == {"exact": 0.5, "loss": float(np.float32(0.1)), "done": 1}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"frozen": {"h": np.ones(2, np.float16)}}, "cannot load 'h', which is float16"),
        ({"frozen": {"c": np.ones(2, np.complex64)}}, "cannot load 'c'"),
        ({"frozen": {"deep": np.ones((1,) * 9)}}, "'deep' has more than 8 dimensions"),
        ({"frozen": {"n" * 1025: np.ones(1)}}, "1024 bytes"),
        ({"params": {"d": np.ones(2)}}, "'d' must be float32"),
        ({"params": {"w": np.float32([1])}, "frozen": {"w": np.ones(1)}}, "'w' is both"),
        ({"properties": {"seed": 2**63}}, "'seed'.*int64"),
        ({"properties": {"huge": 1e39}}, "'huge'.*float32"),
        ({"properties": {"list": [1]}}, "'list' must be a number"),
        ({"properties": {"text": "\ud800"}}, "'text' is not valid Unicode"),
    ],
)
def test_a_value_with_no_place_is_refused_and_the_old_file_kept(fields, message, tmp_path):
    (tmp_path / "c").write_bytes(b"old")
    with pytest.raises(firmstep.InvalidArgument, match=message):
        ort.save_checkpoint(Checkpoint(**fields), tmp_path / "c")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_a_cut_between_the_two_files_leaves_the_old_checkpoint_or_the_new(tmp_path, monkeypatch):
    old, new = (ort.load_checkpoint(FILES / f"step5_{n}.ckpt") for n in ("adamw_clip", "frozen"))
    ort.save_checkpoint(old, tmp_path / "c", external_data=True)
    rename, seen = os.replace, []

    def rename_and_look(source, target):
        rename(source, target)
        seen.append(ort.load_checkpoint(tmp_path / "c"))

    monkeypatch.setattr(os, "replace", rename_and_look)
    ort.save_checkpoint(new, tmp_path / "c", external_data=True)
    assert len(seen) == 3
    for checkpoint in seen:
        assert_same(checkpoint, new)


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("last.ckpt", b"PK\3\4 from torch.save", "is a zip archive"),
        ("last.ckpt", b"notes", "an unknown kind"),
        ("last.ckpt.data", b"another program's", "belongs to no checkpoint"),
    ],
)
def test_a_file_of_another_kind_is_not_replaced(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(firmstep.InvalidArgument, match=message):
        ort.save_checkpoint(Checkpoint(), tmp_path / "last.ckpt", external_data=True)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [data]


def test_two_saves_cannot_mix_their_pairs_of_files(tmp_path, monkeypatch):
    one, other = (ort.load_checkpoint(FILES / f"step5_{n}.ckpt") for n in ("adamw_clip", "frozen"))

    def save_meanwhile(descriptor):
        monkeypatch.undo()
        with pytest.raises(firmstep.AccessFailed, match="another save of it is under way"):
            ort.save_checkpoint(other, tmp_path / "c", external_data=True)

    monkeypatch.setattr(os, "fsync", save_meanwhile)
    ort.save_checkpoint(one, tmp_path / "c", external_data=True)
    assert_same(ort.load_checkpoint(tmp_path / "c"), one)


def test_a_large_checkpoint_goes_external_and_is_never_half_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr(_save, "_MAX_INLINE_BYTES", 1000)
    checkpoint = ort.load_checkpoint(FILES / "step5_frozen.ckpt")
    ort.save_checkpoint(checkpoint, tmp_path / "c")
    assert (tmp_path / "c.data").exists()
    with pytest.raises(firmstep.InvalidArgument, match="save under a new name"):
        ort.save_checkpoint(ort.load_checkpoint(FILES / "initial.ckpt"), tmp_path / "c")
    assert_same(ort.load_checkpoint(tmp_path / "c"), checkpoint)


def test_neither_direction_makes_a_second_copy(tmp_path):
    checkpoint = Checkpoint(params={"w": np.ones(2**22, np.float32)})
    tracemalloc.start()
    try:
        ort.save_checkpoint(checkpoint, tmp_path / "c")
        assert tracemalloc.get_traced_memory()[1] < 2**20
        ort.load_checkpoint(tmp_path / "c")
        assert tracemalloc.get_traced_memory()[1] < 2**24 + 2**20
    finally:
        tracemalloc.stop()
