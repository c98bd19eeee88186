"""`restore` copies straight from a checkpoint's arrays, so it must check them where they lie."""

import copy
from dataclasses import replace

import numpy as np
import pytest

import firmstep
from firmstep import Checkpoint
from support.checkpoints import outcome, train, trained
from support.optimizers import STATE_DTYPES, f32, ones, refused


def test_a_checkpoint_is_a_copy_that_can_be_restored_twice():
    opt = trained()
    checkpoint, expected = opt.checkpoint(), outcome(opt)
    for each in (checkpoint, checkpoint, copy.deepcopy(checkpoint)):
        train(opt, 2).restore(each)
        assert outcome(opt) == expected


def test_a_checkpoint_may_be_made_of_the_optimizers_own_memory():
    shapes = {"a": (3, 3), "b": (3, 3)}
    opt = trained(shapes=shapes, frozen={"f": ones(3, 3).T})
    a, b, f = opt.params["a"], opt.params["b"], opt.frozen["f"]
    group = replace(opt.checkpoint().groups[0], state={"a": opt.state["b"], "b": opt.state["a"]})
    rotated = replace(opt.checkpoint(), params={"a": b, "b": f.T}, frozen={"f": a}, groups=[group])
    expected = copy.deepcopy(rotated)
    opt.restore(rotated)
    np.testing.assert_equal((dict(opt.params), opt.frozen), (expected.params, expected.frozen))
    np.testing.assert_equal(dict(opt.state), expected.groups[0].state)


def test_a_checkpoint_may_be_another_map_of_the_parameters_file(tmp_path):
    path = tmp_path / "weights"
    f32([1, 2]).tofile(path)
    live, stored = (np.memmap(path, np.float32, mode) for mode in ("r+", "r"))
    opt = firmstep.SGD({"a": live[:1], "b": live[1:]})
    opt.restore(Checkpoint(params={"a": stored[1:], "b": stored[:1]}))
    assert live.tolist() == [2, 1]


def test_a_source_may_lie_in_a_target_that_runs_backwards_or_has_another_in_its_gaps():
    for target in (np.s_[::2], np.s_[::-2]):
        memory = np.arange(9, dtype=np.float32)
        frozen = {"wide": memory[target], "inside": memory[1:2]}
        opt = firmstep.SGD({"w": ones(1)}, frozen=frozen)
        sources = {"wide": -ones(5), "inside": memory[4:5]}
        opt.restore(Checkpoint(params={"w": ones(1)}, frozen=sources))
        assert memory.tolist() == [-1, 4, -1, 3, -1, 5, -1, 7, -1]


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("state_dtype", STATE_DTYPES)
def test_every_moment_is_checked_to_its_end(state_dtype, threads):
    keywords = {"shapes": {"w": (600_001,)}, "state_dtype": state_dtype, "threads": threads}
    source, opt = (trained("amsgrad", steps=1, seed=seed, **keywords) for seed in (0, 1))
    for key in ("exp_avg", "exp_avg_sq", "max_exp_avg_sq"):
        checkpoint = source.checkpoint()
        checkpoint.groups[0].state["w"][key].view(np.uint8)[-3:] = 0xFF  # a NaN, or a whole block
        with refused(opt, match="'w' has a moment"):
            opt.restore(checkpoint)
    opt.restore(source.checkpoint())
    assert outcome(opt) == outcome(source)


def test_a_read_only_frozen_tensor_is_compared_bit_for_bit():
    table = f32([np.nan, 0])
    table.flags.writeable = False
    opt = trained(frozen={"table": table})
    checkpoint = opt.checkpoint()
    opt.restore(checkpoint)
    as_parameter = Checkpoint(params=checkpoint.params | checkpoint.frozen)
    opt.restore(as_parameter, weights_only=True)
    assert opt.frozen["table"] is table
    for other in (f32([np.nan, -0.0]), table.view(np.int32), table[None]):
        with refused(opt, match="'table' is read-only, and differs"):
            opt.restore(replace(checkpoint, frozen={"table": other}))
