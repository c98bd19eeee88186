"""The stored formats, against a model that uses arithmetic where the kernels use bits."""

import numpy as np
import pytest

import firmstep
from firmstep.lowlevel import ffi, lib
from support.optimizers import f32, ones

MANTISSA_BITS = {"bfloat16": 7, "int8": 3}


def level_of(values, bits):
    """How many steps of a grid with 2**bits an octave lie below each size. Not rounded."""
    fraction, exponent = np.frexp(np.abs(values).astype(np.float64))
    return np.where(values == 0, 0, (exponent + 126 + 2 * fraction - 1) * 2**bits)


def value_of(level, bits):
    octave, rest = np.divmod(level, 2**bits)
    return np.where(level == 0, 0, (1 + rest / 2**bits) * 2.0 ** (octave - 127))


def bfloat16_model(values, _signed):
    level = np.floor(level_of(values, 7) + 0.5)
    stored = (level + 0x8000 * np.signbit(values)).astype("<u2").tobytes()
    return stored, np.sign(values) * value_of(level, 7)


def int8_model(values, signed):
    stored, decoded = b"", []
    for block in (values[at : at + 32] for at in range(0, len(values), 32)):
        level = level_of(block, 3)
        base = max(int(np.ceil(level.max())) - (127 if signed else 255), 0)
        code = np.maximum(np.floor(level + 0.5) - base, 0 if signed else block > 0)
        stored += (
            base.to_bytes(2, "little") + (code + 128 * np.signbit(block)).astype("u1").tobytes()
        )
        decoded += list(np.sign(block) * value_of((code + base) * (code > 0), 3))
    return stored, np.array(decoded)


def through_the_core(dtype, backend, moment, values):
    how = getattr(lib, f"fstep_{dtype}_state")(), getattr(lib, f"FSTEP_{backend.upper()}"), moment
    stored = bytearray(b"\xa5" * (lib.fstep_encoded_bytes(how[0], len(values)) + 8))
    decoded = np.full(len(values) + 1, 7, np.float32)
    source, target = (ffi.from_buffer("float[]", array) for array in (values, decoded))
    lib.fstep_encode_moment(*how, source, len(values), ffi.from_buffer(stored))
    lib.fstep_decode_moment(*how, ffi.from_buffer(stored), len(values), target)
    assert (stored[-8:], decoded[-1]) == (b"\xa5" * 8, 7)
    return stored[:-8], decoded[:-1]


@pytest.mark.parametrize("backend", firmstep.backends())
@pytest.mark.parametrize("moment", [0, 1, 2])
@pytest.mark.parametrize(("dtype", "model"), [("bfloat16", bfloat16_model), ("int8", int8_model)])
def test_bytes_and_values_equal_the_model(dtype, model, moment, backend):
    rng = np.random.default_rng(moment)
    for count in [*range(100), 1000]:
        top, spread = rng.uniform(-125, 126), rng.choice([1, 10, 50, 250])
        values = f32(2 ** rng.uniform(max(top - spread, -126), top, count))
        if count % 3 == 0:  # few digits, so that many are on the grid or halfway
            values = (values.view(np.uint32) & (0xFFF80000 if count % 2 else 0xFFFF8000)).view("f")
        values *= f32(rng.choice([0, 1, 1, 1, -1 if moment == 0 else 1], count))
        stored, decoded = through_the_core(dtype, backend, moment, values)
        expected_bytes, expected_values = model(values, moment == 0)
        assert stored == expected_bytes
        assert (decoded == expected_values).all()
        assert (through_the_core(dtype, backend, moment, decoded.copy())[1] == decoded).all()


def test_float32_is_stored_as_it_is():
    values = f32([1.1, -0.0, 3e38])
    stored, decoded = through_the_core("float32", "scalar", 0, values)
    assert stored == decoded.tobytes() == values.tobytes()


@pytest.mark.parametrize("dtype", MANTISSA_BITS)
@pytest.mark.parametrize("value", [1.0, 1.001, -1.3, 0.99999])
def test_a_step_rounds_to_a_neighbour_without_bias_over_elements_and_over_time(dtype, value):
    opt = firmstep.AdamW([ones(1000)], betas=(0, 0), state_dtype=dtype)
    history = {"exp_avg": [], "exp_avg_sq": []}
    for _ in range(300):
        opt.step([value * ones(1000)])
        for key, steps in history.items():
            steps.append(opt.state[0][key])
    for steps, true in zip(history.values(), f32([value, f32(value) ** 2]), strict=True):
        errors = level_of(np.array(steps), MANTISSA_BITS[dtype]) - level_of(
            true, MANTISSA_BITS[dtype]
        )
        assert np.abs(errors).max() < 1
        assert np.abs(errors.mean(axis=0)).max() < 0.03
        assert np.abs(errors.mean(axis=1)).max() < 0.03
