"""The limits that the manual states for a whole step on a Cortex-M4F. They do not vary by run."""

import pytest
from firmware_training import USES, measure

KIB = 1024


@pytest.mark.parametrize(
    ("case", "instructions", "ram"),
    [
        ("mlp", 0.28e6, 44 * KIB),
        ("convnet, int8 state", 23e6, 96 * KIB),
        ("ds_cnn, last block", 200e6, 236 * KIB),  # it links, with its batch, in 256 KiB
    ],
)
def test_instructions_and_ram(tmp_path, case, instructions, ram):
    run, _ = measure(case, tmp_path)
    assert instructions / 2 < run.instructions <= instructions
    assert run.arena + run.stack <= ram
    assert run.predictor_arena < run.arena * 2 / 3


def test_the_convnet_fits_a_small_part(tmp_path):
    run, device = measure("convnet", tmp_path)
    assert 8e6 < run.instructions <= 20e6
    assert run.arena + run.stack <= 128 * KIB and 0 < run.stack <= 2 * KIB
    linker = device.linker()
    training = linker.flash(USES["training"])
    assert training.ours + training.libgcc + training.libc <= 20 * KIB
    assert linker.flash(USES["training, verified"]).ours <= 20 * KIB
    assert training.static_data == 0
