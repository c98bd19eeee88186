"""What goes into a checkpoint comes out again."""

import re
import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.numpy import load_file

import firmstep
from firmstep import Checkpoint, GroupRecord
from support.checkpoints import SHAPES, outcome, patch, sections, tensors, train, trained
from support.optimizers import KINDS, STATE_DTYPES, bits, f32, laid_out, ones, refused

STORED = Path(__file__).with_name("checkpoints")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.fstep"


def by_file(source, target, path):
    source.save(path)
    target.load(path)


def by_memory(source, target, path):
    target.restore(source.checkpoint())


def by_tools(source, target, path):
    source.save(path)
    firmstep.save_checkpoint(firmstep.load_checkpoint(path), path)
    target.load(path)


@pytest.mark.parametrize("carry", [by_file, by_memory, by_tools])
@pytest.mark.parametrize("state_dtype", STATE_DTYPES)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("steps", [0, 5])
def test_a_resumed_run_equals_an_unbroken_one(path, kind, state_dtype, carry, steps):
    schedule = firmstep.CosineSchedule(warmup_steps=2, total_steps=12)
    keywords = {"lr": 0.05, "schedule": schedule, "max_grad_norm": 3, "state_dtype": state_dtype}
    resumed = trained(kind, 2, seed=9, lr=0.7, weight_decay=0.3, state_dtype=state_dtype)
    carry(trained(kind, steps, **keywords), resumed, path)
    assert outcome(train(resumed, 5)) == outcome(trained(kind, steps + 5, **keywords))


@pytest.mark.parametrize("state_dtype", STATE_DTYPES)
@pytest.mark.parametrize("threads", [1, 2])
def test_order_and_layout_change_neither_file_nor_result(path, state_dtype, threads):
    shapes = {"big": (3, 401, 173), "small": (4, 2, 3)}  # "big" is shared among threads
    keywords = {"state_dtype": state_dtype, "threads": threads}
    plain = trained(shapes=shapes, **keywords)
    plain.save(path)
    for order in [(0, 1, 2), (2, 0, 1)]:
        params = {name: laid_out(ones(*shapes[name]), order) for name in reversed(shapes)}
        other = firmstep.AdamW(params, **keywords)
        for carry in (by_file, by_memory):
            carry(plain, other, path)
            assert outcome(train(other, 1)) == outcome(trained(steps=4, shapes=shapes, **keywords))
    permuted = {name: laid_out(w, (1, 2, 0)) for name, w in tensors(0, shapes).items()}
    train(KINDS["adamw"](permuted, **keywords), 3).save(path.with_name("permuted"))
    assert path.with_name("permuted").read_bytes() == path.read_bytes()


@settings(max_examples=60)
@given(st.lists(st.sampled_from([1, 2, 5, 31, 64]), min_size=1, max_size=4), st.randoms())
def test_frozen_tensors_of_any_strides(tmp_path_factory, shape, random):
    shape[0] = min(shape[0], 400_000 // int(np.prod(shape[1:])))  # up to three buffers' worth
    order = random.sample(range(len(shape)), len(shape))
    steps = tuple(slice(None, None, random.choice([1, -1, 2])) for _ in shape)
    dtype = random.choice([np.int32, np.int32, np.float64])
    source, target = (np.zeros(shape, dtype).transpose(order)[steps] for _ in range(2))
    source[...] = np.arange(source.size).reshape(source.shape)
    path = tmp_path_factory.mktemp("strides") / "file"
    for carry in (by_file, by_memory):
        target[...] = 0
        carry(trained(frozen={"f": source}), trained(frozen={"f": target}), path)
        np.testing.assert_array_equal(target, source)
    np.testing.assert_array_equal(load_file(path)["f"], source)


def grouped(**keywords):
    w, b, scalar, _ = tensors(0).values()
    groups = [
        {"params": {"w": w, "scalar": scalar}},
        {"params": {}},
        {"params": {"b": b}, "lr": 0.2},
    ]
    return firmstep.AdamW(groups, **keywords)


def test_each_group_and_tensor_keeps_its_own_progress(path):
    opt, resumed = train(grouped(), 2), grouped()
    opt.step({"b": ones(37)})
    opt.groups[2].update(lr=0.125, betas=(0.5, 0.6), variant="huggingface", correct_bias=False)
    opt.groups[1].step_count = 2**40
    by_file(opt, resumed, path)
    assert outcome(resumed) == outcome(opt)
    assert (resumed.state["w"]["step"], resumed.state["b"]["step"]) == (2, 3)
    assert (resumed.groups[2].lr, resumed.groups[2].initial_lr) == (0.125, 0.2)


def test_deferred_state_is_reserved_only_for_what_the_file_has(path):
    opt = firmstep.AdamW(tensors(0), defer_state=True)
    opt.step({"b": ones(37)})
    opt.save(path)
    exact = firmstep.AdamW(tensors(1), defer_state=True, budget=opt.memory.used)
    exact.load(path)
    assert (outcome(exact), exact.memory.used) == (outcome(opt), opt.memory.used)
    short = firmstep.AdamW(tensors(1), defer_state=True, budget=opt.memory.used - 1)
    with refused(short, firmstep.MemoryAllocationFailed) as caught:
        short.load(path)
    assert caught.value.required == opt.memory.used
    eager = trained()
    eager.load(path)
    assert not eager.state["w"]["exp_avg_sq"].any()


def test_momentum_that_is_turned_off_keeps_its_buffer(path):
    opt = trained("momentum")
    opt.groups[0].momentum = 0
    resumed = firmstep.SGD(tensors(1), budget="8KiB")
    by_file(opt, resumed, path)
    for each in (opt, resumed):
        each.groups[0].momentum = 0.5
    assert outcome(train(resumed, 2)) == outcome(train(opt, 2))


NAMES = st.text(st.characters(codec="utf-8", exclude_characters="\0"), min_size=1, max_size=12)


@settings(max_examples=40)
@given(st.lists(NAMES, min_size=1, max_size=4, unique=True))
def test_safetensors_shows_each_parameter_under_its_name(tmp_path_factory, names):
    path = tmp_path_factory.mktemp("names") / "file"
    shapes = dict.fromkeys([*names, 'a"b\\c\n\x7f重み🙂', "x" * 1024], (2, 3))
    opt, resumed = trained(shapes=shapes), trained(shapes=shapes, seed=1)
    by_file(opt, resumed, path)
    assert outcome(resumed) == outcome(opt)
    opened = load_file(path)
    for name, values in opt.params.items():
        np.testing.assert_array_equal(opened[name], values, strict=True)
        moment = opened[f"__firmstep__.moment1.{name}"]
        np.testing.assert_array_equal(moment, opt.state[name]["exp_avg_sq"], strict=True)


@pytest.mark.parametrize("state_dtype", STATE_DTYPES)
def test_names_that_the_format_uses_do_no_harm(path, state_dtype):
    ours = ["manifest", "checksums", "moment0.w", "tensor.__metadata__", "property.w"]
    shapes = dict.fromkeys(["w", "__metadata__", *(f"__firmstep__.{n}" for n in ours)], (3,))
    opt, resumed = (trained(shapes=shapes, seed=s, state_dtype=state_dtype) for s in (0, 1))
    opt.properties["w"] = 1
    by_file(opt, resumed, path)
    assert outcome(resumed) == outcome(opt)
    assert len(load_file(path)) == 3 * len(shapes) + 3


def test_frozen_tensors_load_in_place_or_are_added(path):
    dtypes = ["bool", "int8", "float16", "uint64", "float32", "int16", "float64", "int32"]
    frozen = {dtype: (np.arange(15).reshape(3, 5) % 7).astype(dtype)[::-1, ::2] for dtype in dtypes}
    trained(frozen=frozen).save(path, frozen={"more": np.int64(7)})
    mine = np.zeros((3, 3), np.float16).T
    opt = trained(frozen={"float16": mine})
    opt.load(path)
    assert np.shares_memory(opt.frozen["float16"], mine)
    for found in (opt.frozen, load_file(path), firmstep.load_checkpoint(path).frozen):
        for name, values in {**frozen, "more": np.array(7)}.items():
            np.testing.assert_array_equal(found[name], values, strict=True)


@pytest.mark.parametrize("carry", [by_file, by_memory])
def test_a_frozen_numpy_scalar_is_replaced_since_it_cannot_be_filled(path, carry):
    source, opt = trained(), trained()
    source.frozen["mean"], opt.frozen["mean"] = np.float64(3), np.float64(0)
    carry(source, opt, path)
    assert opt.frozen == {"mean": 3}


def test_a_read_only_frozen_tensor_must_already_be_right(path):
    trained(frozen={"table": np.frombuffer(b"abc", np.uint8)}).save(path)
    trained(frozen={"table": b"abc"}).load(path)
    opt = trained(frozen={"table": b"abd"}, steps=1)
    with refused(opt, match="'table' is read-only"):
        opt.load(path)


def test_properties_keep_their_types_and_are_replaced(path):
    properties = {"low": -(2**63), "loss": 0.1, "inf": np.inf, 'a"': "é\0\n", "empty": "", "w": 2}
    opt = trained()
    opt.properties.update(properties, loss=5, flag=True, half=np.float32(0.5))
    opt.save(path, properties={"loss": 0.1})
    assert opt.properties["loss"] == 5
    opt.properties["stale"] = 1
    opt.load(path)
    expected = {**properties, "flag": 1, "half": 0.5}
    assert {k: (v, type(v)) for k, v in opt.properties.items()} == {
        k: (v, type(v)) for k, v in expected.items()
    }


@pytest.mark.parametrize("saved_alone", [False, True])
def test_weights_load_alone_whichever_of_them_were_trained(path, saved_alone):
    source = trained(shapes={"w": (4,), "b": (2,)}, frozen={"base": f32([1, 2])})
    source.save(path, weights_only=saved_alone, properties={"epoch": 3})
    assert any("moment" in name for name in load_file(path)) != saved_alone
    opt = trained("momentum", shapes={"w": (4,), "base": (2,)}, frozen={"b": ones(2)})
    states = [state for _, state in bits(opt).values()], opt.groups[0].settings
    opt.load(path, weights_only=True)
    for name, values in {**opt.params, **opt.frozen}.items():
        np.testing.assert_array_equal(values, {**source.params, **source.frozen}[name])
    assert ([state for _, state in bits(opt).values()], opt.groups[0].settings) == states
    assert opt.properties == {}


@pytest.mark.parametrize(("saved", "wanted"), [("float32", "int8"), ("bfloat16", "float32")])
def test_state_changes_its_dtype_only_on_request(path, saved, wanted):
    source, opt = trained(state_dtype=saved), trained(seed=1, state_dtype=wanted)
    source.save(path)
    with refused(opt, firmstep.InvalidExternalData, f"{saved}, not {wanted}; pass convert_state"):
        opt.load(path)
    opt.load(path, convert_state=True)
    for key in ("exp_avg", "exp_avg_sq"):
        tolerance = 1 / 16 if wanted == "int8" else 0
        np.testing.assert_allclose(opt.state["b"][key], source.state["b"][key], rtol=tolerance)


@pytest.mark.parametrize("by_way_of_a_file", [False, True])
def test_what_a_checkpoint_does_not_know_stays_the_optimizers_own(path, by_way_of_a_file):
    schedule = firmstep.LinearSchedule(total_steps=8)
    keywords = {"eps": 1e-3, "schedule": schedule, "max_grad_norm": 2}
    source, opt = trained(lr=0.5, **keywords), trained(seed=1, steps=1, **keywords)
    moments = {name: dict(list(state.items())[1:]) for name, state in source.state.items()}
    group = GroupRecord(step_count=3, initial_lr=0.5, state=moments)
    checkpoint = Checkpoint(params=dict(source.params), groups=[group])
    if by_way_of_a_file:
        firmstep.save_checkpoint(checkpoint, path)
        opt.load(path)
    else:
        opt.restore(checkpoint)
    assert outcome(opt) == outcome(source)


def test_one_group_without_settings_gives_every_group_its_step_count():
    opt = train(grouped(), 2)
    params = {name: ones(*values.shape) for name, values in opt.params.items()}
    opt.restore(Checkpoint(params=params, groups=[GroupRecord(step_count=7, initial_lr=0.5)]))
    assert [(g.step_count, g.lr) for g in opt.groups] == [(7, 1e-3), (7, 1e-3), (7, 0.2)]
    assert opt.state["b"]["step"] == 7
    assert not opt.state["b"]["exp_avg"].any()


def test_a_checkpoint_without_groups_or_values_starts_afresh():
    opt = trained()
    opt.restore(Checkpoint(params=tensors(5)))
    assert outcome(opt) == outcome(trained(seed=5, steps=0))
    nominal = Checkpoint(params=dict.fromkeys(SHAPES, f32([])), nominal=True)
    opt.restore(replace(nominal, properties={"a": 1}))
    assert (outcome(opt), opt.properties) == (outcome(trained(seed=5, steps=0)), {"a": 1})


def the_stored_run(state_dtype):
    """Its numbers are exact, so that it does not depend on NumPy's generators."""
    params = {"w": f32(np.arange(40).reshape(5, 8) / 8), "b": f32([1, -2, 3])}
    schedule = firmstep.LinearSchedule(warmup_steps=1, total_steps=10)
    keywords = {"state_dtype": state_dtype, "frozen": {"ids": np.int16([4, 5, 6])}}
    opt = firmstep.AdamW(params, 0.25, schedule=schedule, max_grad_norm=64, **keywords)
    opt.properties.update(epoch=2, loss=0.5, note="héllo")
    for step in range(3):
        opt.step({name: values - step for name, values in params.items()})
    return opt


def loaded(stored, state_dtype):
    keywords = {"state_dtype": state_dtype, "frozen": {"ids": np.int16([0, 0, 0])}}
    opt = firmstep.AdamW({"w": ones(5, 8), "b": ones(3)}, **keywords)
    opt.load(stored)
    return opt


@pytest.mark.parametrize(("state_dtype", "version"), [("bfloat16", 1), ("int8", 2)])
def test_small_state_of_version_1_opens_whole_and_goes_on_like_float32(path, state_dtype, version):
    stored = STORED / f"version1-{state_dtype}.fstep"
    opt, exact = loaded(stored, state_dtype), the_stored_run("float32")
    opt.save(path)
    assert struct.unpack_from("<I", path.read_bytes(), sections(path.read_bytes())[0] + 8) == (
        version,
    )
    patch(path, 8, "<I", 1)
    assert path.read_bytes() == stored.read_bytes()

    restored = loaded(stored, state_dtype)
    restored.restore(firmstep.load_checkpoint(stored))
    assert outcome(train(restored, 5)) == outcome(train(opt, 5))
    for name, w in train(exact, 5).params.items():
        assert opt.params[name] == pytest.approx(w, abs=0.1)  # they move by up to 1.4
        assert opt.state[name]["exp_avg_sq"] == pytest.approx(
            exact.state[name]["exp_avg_sq"], rel=0.25
        )


def test_adam_is_saved_as_version_2_which_earlier_releases_know_to_refuse(path):
    trained("adam").save(path)
    assert struct.unpack_from("<I", path.read_bytes(), sections(path.read_bytes())[0] + 8) == (2,)
    assert firmstep.load_checkpoint(path).algorithm == "adam"


@pytest.mark.parametrize(("state_dtype", "version"), [("float32", 1), ("int8", 2)])
def test_a_stored_file_stays_readable_and_is_what_we_write(path, state_dtype, version):
    stored, expected = STORED / f"version{version}-{state_dtype}.fstep", the_stored_run(state_dtype)
    opt = firmstep.AdamW({"b": ones(3), "w": ones(5, 8)}, state_dtype=state_dtype)
    opt.load(stored)
    assert (outcome(opt), opt.properties) == (outcome(expected), expected.properties)
    expected.save(path)
    patch(path, 0, "8s", b"firmstep")  # with zlib's CRCs
    assert path.read_bytes() == stored.read_bytes()


def test_small_tensors_do_not_each_cost_a_system_call(tmp_path):
    def reads():
        return int(re.search(r"syscr: (\d+)", Path("/proc/self/io").read_text())[1])

    shapes = {f"t{index}": (index % 29,) for index in range(2000)} | {"large": (100_001,)}
    source, opt = trained(shapes=shapes, steps=1), trained(shapes=shapes, steps=0, seed=1)
    source.save(tmp_path / "c")
    before = reads()
    opt.load(tmp_path / "c")
    assert reads() - before < 500
    assert outcome(opt) == outcome(source)
