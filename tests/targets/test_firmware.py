"""The example, and the limits that the manual states. Instruction counts do not vary by run."""

import re
import sys

import pytest
from cross import CORTEX_M4F, ROOT, call
from firmware import API, USES, Footprint
from stack_depth import deepest_stacks

import firmstep


@pytest.fixture(scope="module")
def core(tmp_path_factory):
    return Footprint(tmp_path_factory.mktemp("footprint"))


def test_the_example_learns_through_a_power_cut(tmp_path):
    folder = ROOT / "examples/firmware"
    output = call("make", "-C", folder, f"BUILD={tmp_path}", f"PYTHON={sys.executable}")
    first, second = output.split("second boot")
    assert "power lost" in first
    first, second = (re.findall(r"step (\d+): (\d+) of 400", boot) for boot in (first, second))
    assert first[-1] == second[0] != first[0]
    assert int(first[0][1]) <= 0.6 * 400 and int(second[-1][1]) >= 0.93 * 400
    assert "ends with the same" in output
    assert firmstep.load_checkpoint(tmp_path / "flash.bin").params["8.weight"].shape == (10, 144)


def test_what_is_unused_drops_out(core):
    unused = "adam$|adam_|sgd|int8|bfloat16|encoded$|crc|fstep_save|fstep_load|_text|in_parallel"
    everything, kept = core.symbols(API), core.symbols(USES["float32 AdamW"])
    for pattern in unused.split("|"):
        assert any(re.search(pattern, name) for name in everything)
    assert not [name for name in kept if re.search(unused, name)]


def test_flash_and_static_data(core):
    adamw = core.flash(USES["float32 AdamW"])
    assert adamw.with_lto <= 6.25 * 1024
    assert adamw.ours <= 6.5 * 1024
    assert core.flash(USES["int8 AdamW"]).ours <= 7.75 * 1024
    assert core.flash(USES["float32 AdamW, flash store"]).ours <= 15.75 * 1024
    assert core.flash(API).static_data == 0


def test_stack_and_instructions(core):
    bounds, steps = core.stacks(), core.steps()
    assert max(step.stack for step in steps.values()) <= bounds["fstep_step"]
    assert max(bounds.values()) <= 1024
    assert 20 < steps["AdamW"].instructions_per_weight <= 36
    assert 5 < steps["SGD"].instructions_per_weight <= 14


def test_a_tensor_of_any_rank_takes_at_most_96_bytes(core):
    assert core.records()["tensor of rank 8"] <= 96


def test_the_stack_bound_refuses_a_call_that_it_cannot_follow(tmp_path):
    (tmp_path / "call.c").write_text("int apply(int (*unknown)(void)) { return unknown() + 1; }")
    (built,) = CORTEX_M4F.compile([tmp_path / "call.c"], tmp_path / "o", "-fcallgraph-info=su")
    with pytest.raises(LookupError, match="what apply may call"):
        deepest_stacks([built.with_suffix(".ci")])
