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


def signed_block(values):
    level = np.floor(level_of(values, 3) + 0.5)
    base = max(int(level.max()) - 127, 8)
    code = np.maximum(level - base, 0)
    decoded = np.sign(values) * value_of((code + base) * (code > 0), 3)
    return base, code + 128 * (decoded < 0), decoded


def unsigned_block(values):
    level, kept = np.floor(level_of(values, 7)) / 16, values >= 2.0**-125
    top = int(np.ceil(level.max()))
    span = top - np.floor(level[kept].min(initial=top)) + 1
    fineness = next((fineness for fineness in (3, 2, 1, 0) if span * 2**fineness <= 255), -1)
    top += top % 2 * (fineness < 0)
    base = max(top - int(255 / 2**fineness), 0)
    code = np.maximum(np.floor((level - base) * 2**fineness + 0.5), 1) * kept
    return base + fineness % 16 * 4096, code, value_of((base + code / 2**fineness) * kept, 3)


def int8_model(values, signed):
    stored, decoded = b"", []
    for at in range(0, len(values), 32):
        header, codes, block = (signed_block if signed else unsigned_block)(values[at : at + 32])
        stored += header.to_bytes(2, "little") + codes.astype("u1").tobytes()
        decoded += list(block)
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
    for count in [*range(100), *range(1000, 1020)]:
        top, spread = rng.uniform(-125, 126), rng.choice([1, 4, 8, 16, 32, 50, 64, 250])
        values = f32(2 ** rng.uniform(max(top - spread, -126), top, count))
        if count % 3 == 0:  # few digits, so that many are on the grid or halfway
            values = (values.view(np.uint32) & (0xFFF80000 if count % 2 else 0xFFFF8000)).view("f")
        values *= f32(rng.choice([0, 1, 1, 1, -1 if moment == 0 else 1], count))
        stored, decoded = through_the_core(dtype, backend, moment, values)
        expected_bytes, expected_values = model(values, moment == 0)
        assert stored == expected_bytes
        assert (decoded == expected_values).all()
        assert (through_the_core(dtype, backend, moment, decoded.copy())[1] == decoded).all()


@pytest.mark.parametrize("backend", firmstep.backends())
def test_negative_zero_and_subnormal_second_moments_are_zero_and_spoil_no_neighbour(backend):
    _, decoded = through_the_core("int8", backend, 1, f32([-0.0, 1e-40, 1.015625, 2] * 9))
    assert decoded.tolist() == [0, 0, 1.015625, 2] * 9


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
