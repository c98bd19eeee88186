"""Cutting a log into windows, and holding some out."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import firmstep
from commands.models import ACTIVITIES, sensor_log, write_csv, write_linear
from firmstep.cli._windows import hold_out, windows

TABLE = np.arange(60, dtype=np.float32).reshape(20, 3)


@pytest.mark.parametrize(
    ("shape", "by_column"), [((4, 3), False), ((3, 4), True), ((12,), False), ((3, 1, 4), True)]
)
def test_a_window_takes_the_models_shape_and_no_memory(shape, by_column):
    cut = [TABLE[start : start + 4] for start in range(0, 17, 2)]
    found = windows(TABLE, 4, 2, shape)
    np.testing.assert_array_equal(found, [(w.T if by_column else w).reshape(shape) for w in cut])
    assert np.shares_memory(found, TABLE)


@pytest.mark.parametrize(("window", "shape"), [(3, (3, 3)), (4, (2, 6))])
def test_a_shape_that_does_not_show_the_axis_of_time_is_refused(window, shape):
    with pytest.raises(firmstep.InvalidArgument, match="does not show where"):
        windows(TABLE, window, 1, shape)


@given(st.integers(2, 9), st.integers(1, 9), st.integers(20, 70))
def test_just_the_windows_that_share_no_row_with_validation_are_trained_on(window, stride, run):
    starts = np.arange(0, 600 - window + 1, stride)
    classes, spans = starts // run % 3, np.stack([starts, starts + window - 1], axis=1)
    training, held = hold_out(np.arange(len(starts)), classes, 0.25, 0, spans)
    rows = [set(range(start, start + window)) for start in starts]
    held_rows = set().union(*(rows[index] for index in held))
    assert training.tolist() == [i for i, each in enumerate(rows) if not each & held_rows]
    np.testing.assert_allclose(np.bincount(classes[held]), np.bincount(classes) / 4, atol=0.5)


def test_rows_are_held_out_at_random_from_each_class():
    classes = np.repeat([0, 1, 2], [80, 10, 1])
    (training, held), other = (hold_out(np.arange(91), classes, 0.2, s, None) for s in (0, 1))
    assert sorted([*training, *held]) == list(range(91))
    assert np.bincount(classes[held]).tolist() == [16, 2]
    assert held.tolist() != other[1].tolist()


def test_a_model_trains_on_windows_of_one_class_and_remembers_them(run):
    write_linear("w.onnx", [3, 5], 3)
    write_csv("long.csv", log := sensor_log(rows=192))
    line = "train w.onnx long.csv --label activity --loss cross_entropy --window 5 --stride 2"
    trained = run(f"{line} --epochs 10 --lr 0.05 --validation 0.25 --output w.fprog")
    assert trained["accuracies"][-1] == 1
    starts = range(0, 188, 2)
    assert run("eval w.fprog long.csv")["examples"] == sum(s % 16 <= 11 for s in starts)
    table = np.array([row[1:4] for row in log])
    scores = (
        firmstep.load_program("w.fprog").session().predict([table[s : s + 5].T for s in starts])
    )
    predicted = run("predict w.fprog long.csv")
    assert predicted["columns"] == ["activity", "probability", "first_row", "last_row"]
    assert [(name, first, last) for name, _, first, last in predicted["rows"]] == [
        (sorted(ACTIVITIES)[best], s + 1, s + 5)
        for best, s in zip(scores.argmax(axis=1), starts, strict=True)
    ]
