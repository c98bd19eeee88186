"""Fusion, recomputation and staging keep to orders that few models put to the test."""

from firmstep._compiler.fuse import fuse
from firmstep._compiler.recompute import Passes, recompute
from firmstep._compiler.shapes import Rows
from firmstep._compiler.stages import Slicing, find_stages
from firmstep._compiler.steps import Access, Apply, Buffer, Step, map_step

SIZE = 1 << 14


def vectors(count):
    return [Access(Buffer(SIZE), 0, (1,)) for _ in range(count)]


def exp(into, x):
    return map_step((SIZE,), into, Apply("exp", (x,)))


def test_a_write_is_not_fused_ahead_of_a_read_of_the_old_value():
    x, first, old, reader = vectors(4)
    steps = [exp(first, x), Step("product", (SIZE,), (reader,), (old, old, old)), exp(old, x)]
    assert fuse(steps, [a.buffer for a in (first, old, reader)]) == steps


def test_recomputing_one_result_of_a_step_leaves_its_other_alone():
    x, kept, dropped, loss, gradient = vectors(5)
    forward = [Step("pick", (SIZE,), (kept, dropped), (x,)), exp(loss, kept)]
    backward = map_step((SIZE,), gradient, Apply("add", (kept, dropped)))
    passes = Passes([*forward, backward], loss.buffer, [gradient.buffer])
    _, _, again, last = recompute(passes, [kept.buffer])
    assert again.repeats and last.reads == [kept, again.writes[1]]
    assert kept not in again.writes


def test_a_value_that_the_backward_pass_writes_to_is_never_recomputed():
    x, value, loss, gradient = vectors(4)
    forward = [Step("product", (SIZE,), (value,), (x, x, x)), exp(loss, value)]
    steps = [*forward, exp(value._replace(offset=1), loss), exp(gradient, value)]
    assert recompute(Passes(steps, loss.buffer, [loss.buffer, gradient.buffer]), []) == steps


def test_slices_take_turns_only_at_the_first_loop_of_a_sum():
    rows = Rows(4)
    x, y = (Access(Buffer(8 * SIZE), 0, (2 * SIZE, SIZE, 1)) for _ in range(2))
    first = map_step((rows, 2, SIZE), y, Apply("exp", (x,)))
    total = Step("map", (rows, 2, SIZE), (Access(Buffer(SIZE), 0, (0, 0, 1)),), (y,), ("sum",))
    assert len(find_stages([first, total], Slicing.IN_TURN)) == 1
    assert len(find_stages([first, total.looping([1, 0, 2])], Slicing.IN_TURN)) == 2


def test_a_step_that_reads_a_neighbours_slice_starts_a_new_stage():
    x, y, z = (Access(Buffer(5 * SIZE), 0, (SIZE, 1)) for _ in range(3))
    first = map_step((4, SIZE), y, Apply("exp", (x,)))
    for offset, stages in ((0, 1), (1, 2)):
        second = map_step((4, SIZE), z, Apply("exp", (y._replace(offset=offset),)))
        assert len(find_stages([first, second], Slicing.IN_TURN)) == stages
