"""Which tensors are taken, without a copy, and how the others are refused."""

import array
import ctypes
import gc
import weakref

import numpy as np
import pytest

from firmstep import SGD, AdamW, InvalidArgument, plan
from support.optimizers import STATE_DTYPES, f32, ones, refused

WRONG_DTYPES = ["float16", "float64", "int32", "uint32", ">f4", "complex64", "bool", "O", "S4"]


class OnlyDLPack:
    def __init__(self, values):
        self.__dlpack__ = values.__dlpack__
        self.__dlpack_device__ = values.__dlpack_device__


def misaligned(count):
    return np.frombuffer(bytearray(4 * count + 1), np.float32, offset=1)


def test_gradients_are_paired_by_index_not_by_address():
    w = 0 * ones(2, 3)
    SGD([w], lr=1).step([f32([[1, 2], [3, 4], [5, 6]]).T])
    assert (-w).tolist() == [[1, 3, 5], [2, 4, 6]]


def test_a_gradient_may_be_broadcast_and_may_serve_two_parameters():
    a, b = 0 * ones(2, 3), 0 * ones(3, 2).T
    gradient = np.broadcast_to(f32([1, 2, 3]), (2, 3))
    SGD([a, b], lr=1).step([gradient, gradient])
    assert (-a).tolist() == (-b).tolist() == [[1, 2, 3]] * 2


def test_each_step_reads_its_own_gradients_whatever_came_before():
    opt = SGD({"a": 0 * ones(2, 2), "b": 0 * ones(2, 2)}, lr=1)
    expected = {name: w.copy() for name, w in opt.params.items()}
    forms = [np.copy, np.transpose, np.flipud, memoryview, OnlyDLPack, lambda g: None]
    rng, held = np.random.default_rng(0), []
    for _ in range(400):
        values = {name: f32(rng.integers(0, 9, (2, 2))) for name in rng.permutation(["a", "b"])}
        form = forms[rng.integers(len(forms))]
        held.append({name: form(g) for name, g in values.items()})  # so each has a new address
        opt.step(held[-1])
        for name, g in held[-1].items():
            if g is not None:
                expected[name] -= g if isinstance(g, np.ndarray) else values[name]
            assert (opt.params[name] == expected[name]).all()


@pytest.mark.parametrize(
    "make", [lambda: array.array("f", [1, 1]), lambda: (ctypes.c_float * 2)(1, 1)]
)
def test_any_float32_buffer_is_updated_in_place(make):
    w = make()
    SGD([w], lr=0.25).step([make()])
    assert list(w) == [0.75, 0.75]


@pytest.mark.parametrize("state_dtype", STATE_DTYPES)
def test_empty_and_scalar_tensors(state_dtype):
    params = {"none": ones(0), "flat": ones(3, 0), "scalar": ones()}
    opt = AdamW(params, lr=0.1, weight_decay=0, state_dtype=state_dtype)
    opt.step({"none": ones(0), "flat": ones(3, 0), "scalar": np.float32(1)})
    assert params["scalar"] == pytest.approx(0.9, abs=1e-6)
    assert opt.state["scalar"]["exp_avg"].shape == ()
    assert opt.state["flat"] == {"step": 1}
    assert plan({"none": (0,), "flat": (3, 0)}, state_dtype=state_dtype).state_bytes == 0


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        *[(np.ones(4, dtype), "must be float32") for dtype in WRONG_DTYPES],
        (np.frombuffer(bytes(16), np.float32), "read-only"),
        (np.float32(1), "read-only"),
        ([1.0, 2.0], "must be a float32 array"),
        (None, "must be a float32 array"),
        (ones(8)[::2], "must be dense"),
        (ones(4)[::-1], "must be dense"),
        (ones(4, 4)[:, :3], "must be dense"),
        (np.lib.stride_tricks.as_strided(ones(4), (2, 2), (4, 4)), "must be dense"),
        (misaligned(4), "aligned"),
        (ones(*[1] * 9), "more than 8 dimensions"),
    ],
)
def test_a_bad_parameter_is_refused_by_name(tensor, message):
    with pytest.raises(InvalidArgument, match=f"parameter 'bad'.*{message}"):
        AdamW({"good": ones(2), "bad": tensor})
    opt = AdamW({"w": ones(2)}, budget="8KiB")
    with refused(opt, match=f"parameter 'bad'.*{message}"):
        opt.add_group({"good": ones(2), "bad": tensor})


@pytest.mark.parametrize(
    ("gradient", "message"),
    [
        *[(np.ones((2, 3), dtype), "must be float32") for dtype in WRONG_DTYPES],
        *[(ones(*shape), "shape") for shape in [(2, 2), (2, 4), (3, 2), (6,), (2, 3, 1), (), (0,)]],
        (misaligned(6).reshape(2, 3), "aligned"),
        (np.lib.stride_tricks.as_strided(ones(9), (2, 3), (14, 4)), "aligned"),
        ([[1.0] * 3] * 2, "must be a float32 array"),
        (1.0, "must be a float32 array"),
    ],
)
def test_a_bad_gradient_is_refused_by_name(gradient, message):
    opt = AdamW({"good": ones(2), "bad": ones(2, 3)}, weight_decay=0.5)
    opt.step({"good": ones(2), "bad": ones(2, 3)})
    for call in (opt.step, opt.step, opt.bind):
        with refused(opt, match=f"gradient 'bad'.*{message}"):
            call({"good": ones(2), "bad": gradient})


@pytest.mark.parametrize(
    ("gradients", "message"),
    [
        ({"a": ones(2), "c": ones(2)}, "'c' matches no parameter"),
        ([ones(2)], "1 gradients for 2 parameters"),
        ([("a", ones(2)), ("a", ones(2))], "same name"),
        (ones(2, 2), "dict of names to arrays, or a list"),
        (None, "bind"),
    ],
)
def test_gradients_that_do_not_match_the_parameters_are_refused(gradients, message):
    opt = AdamW({"a": ones(2), "b": ones(2)})
    with refused(opt, match=message):
        opt.step(gradients)


def test_named_gradients_go_by_name_even_when_the_names_are_numbers():
    opt = SGD({"1": f32([0]), "0": f32([0])}, lr=1)
    opt.step([("0", f32([1])), ("1", f32([2]))])
    opt.step([("0", f32([4]))])
    assert (opt.params["0"], opt.params["1"]) == (-5, -2)


@pytest.mark.parametrize("params", [[], {}, iter([]), ones(2, 2), "w", [{"lr": 1}], {1.5: ones(1)}])
def test_params_in_no_known_form_are_refused(params):
    with pytest.raises(InvalidArgument):
        SGD(params)


@pytest.mark.parametrize(("start", "stop"), [(4, 12), (0, 8), (8, 16), (6, 7), (0, 16), (11, 13)])
def test_overlapping_memory_is_refused(start, stop):
    memory = ones(16)
    clash = memory[start:stop]
    with pytest.raises(InvalidArgument, match="'b' shares memory with a parameter"):
        SGD({"a": memory[4:12], "b": clash})
    opt = SGD({"a": memory[4:12], "b": ones(clash.size)}, budget="4KiB")
    with refused(opt, match="'c' shares memory"):
        opt.add_group({"c": clash})
    for gradient in (clash, clash[::-1]):
        with refused(opt, match="gradient 'b' shares memory with a parameter"):
            opt.step({"b": gradient})


def test_memory_that_only_touches_is_accepted():
    memory = ones(32)
    SGD([memory[8:16], memory[16:24]], lr=0.5).step([memory[7::-1], memory[24:]])
    assert memory.tolist() == [1] * 8 + [0.5] * 16 + [1] * 8


def test_nothing_may_share_memory_with_the_arena():
    arena = np.zeros(2048, np.float32)
    with pytest.raises(InvalidArgument, match="'w' shares memory with the optimizer's arena"):
        AdamW({"w": arena[-2:]}, arena=arena)
    opt = AdamW({"w": arena[:2]}, arena=arena[2:-2])
    opt.step({"w": arena[-2:]})
    with refused(opt, match="arena"):
        opt.step({"w": opt.state["w"]["exp_avg"]})


def test_names_are_any_text_up_to_the_limit():
    names = ['a"b\\', "слой.权重", "x" * 1024, "é" * 512, "params", " ", "a", "ab"]
    opt = SGD({name: f32([0]) for name in names}, lr=1)
    opt.step({name: f32([names.index(name)]) for name in sorted(names)})
    assert opt.groups[0].names == list(opt.state) == names
    assert [-opt.params[name][0] for name in names] == list(range(len(names)))


@pytest.mark.parametrize("name", ["", "x" * 1025, "é" * 513, "a\0b", "\ud800", "w"])
def test_a_bad_or_repeated_name_is_refused(name):
    opt = SGD({"w": ones(1)}, budget="8KiB")
    with refused(opt, match="name|twice"):
        opt.add_group({"fine": ones(1), name: ones(1)})


def test_the_optimizer_keeps_alive_what_it_points_at_and_nothing_else():
    arrays = [ones(50_000) for _ in range(5)]
    w, added, bound, arena, passed = (weakref.ref(array) for array in arrays)
    opt = SGD({"w": arrays[0]}, lr=0.25, arena=arrays[3])
    opt.add_group({"added": arrays[1]})
    opt.bind({"w": arrays[2], "added": arrays[2]})
    opt.step({"w": arrays[4]})
    del arrays
    gc.collect()
    assert passed() is None
    opt.step()
    assert (set(w()), set(added())) == ({0.5}, {0.75})
    assert bound() is not None
    assert arena() is not None
    opt.bind(None)
    assert bound() is None
    del opt
    assert w() is added() is arena() is None


def test_reshaping_an_array_after_registering_it_changes_nothing():
    w = 0 * ones(2, 3)
    opt = SGD({"w": w}, lr=1)
    w.resize((3, 2))
    opt.step({"w": f32([[1, 2, 3], [4, 5, 6]])})
    assert (-w).tolist() == [[1, 2], [3, 4], [5, 6]]


def test_borrowed_buffers_cannot_be_resized_under_the_optimizer():
    w, gradient, arena = array.array("f", [1]), array.array("f", [1]), bytearray(4096)
    opt = SGD([w], arena=arena)
    opt.bind([gradient])
    for buffer in (w, gradient, arena):
        with pytest.raises(BufferError):
            buffer.append(0)


def test_a_view_of_the_state_is_live_read_only_and_outlives_the_optimizer():
    opt = SGD([ones(2, 3).T], momentum=0.5)
    view, group = opt.state[0]["momentum_buffer"], opt.groups[0]
    opt.step([f32([[1, 2], [3, 4], [5, 6]])])
    del opt
    gc.collect()
    assert group.momentum == 0.5
    del group
    assert view.tolist() == [[1, 2], [3, 4], [5, 6]]
    assert not view.flags.writeable


@pytest.mark.parametrize("call", ["step", "bind"])
def test_a_gradient_of_another_shape_is_refused_with_both_shapes(call):
    opt = SGD({"w": np.zeros((2, 3), np.float32)})
    with pytest.raises(InvalidArgument, match=r"'w'.*\(3, 2\).*parameter, \(2, 3\)"):
        getattr(opt, call)({"w": np.zeros((3, 2), np.float32)})
