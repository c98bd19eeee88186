"""Backends, thread counts, layouts and ways of passing gradients never change a bit."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import firmstep
from support import strategies
from support.optimizers import KINDS, STATE_DTYPES, bits, f32, normal, ones


def as_it_is(rng, values):
    return values


def train(kind, shapes, place_params=as_it_is, place_gradients=as_it_is, **options):
    values, layouts = np.random.default_rng(0), np.random.default_rng(1)
    opt = kind({k: place_params(layouts, normal(values, s)) for k, s in shapes.items()}, **options)
    norms = []
    for _ in range(3):
        wide = {
            k: f32(normal(values, s) * 10 ** values.uniform(-8, 1, s)) for k, s in shapes.items()
        }
        norms.append(opt.step({k: place_gradients(layouts, g) for k, g in wide.items()}).grad_norm)
    return bits(opt), norms


def test_scalar_is_always_a_backend_and_the_fastest_is_the_default():
    assert firmstep.backends()[-1] == "scalar"
    assert firmstep.SGD([ones(1)]).backend == firmstep.backends()[0]
    for backend in firmstep.backends():
        assert firmstep.SGD([ones(1)], backend=backend).backend == backend


@pytest.mark.parametrize("backend", firmstep.backends())
def test_every_length_and_misalignment_writes_its_own_elements_only(backend):
    for length in range(131):
        for offset in range(16, 32):
            memory, expected = ones(length + 48), ones(length + 48)
            opt = firmstep.SGD([memory[offset : offset + length]], lr=0.5, backend=backend)
            opt.step([ones(length + offset % 5)[offset % 5 :]])
            expected[offset : offset + length] = 0.5
            assert memory.tobytes() == expected.tobytes()


@pytest.mark.parametrize("state_dtype", STATE_DTYPES)
@pytest.mark.parametrize("kind", KINDS)
def test_backends_agree_at_every_tail_length(kind, state_dtype):
    shapes = {str(length): (length,) for length in [*range(70), 511, 513, 4095, 4097]}
    options = {"state_dtype": state_dtype, "max_grad_norm": 1.0}
    runs = [train(KINDS[kind], shapes, backend=name, **options) for name in firmstep.backends()]
    assert all(run == runs[-1] for run in runs)


@pytest.mark.parametrize("kind", [firmstep.Adam, firmstep.AdamW])
def test_backends_agree_while_int8_moments_of_every_spread_fade_to_zero(kind):
    rng = np.random.default_rng(0)
    spread = np.repeat(rng.uniform(0, 20, 19), 32)[:601]
    gradient = f32(normal(rng, 601) * 10 ** -(spread * rng.random(601)))
    options = {"betas": (0.6, 0.7), "weight_decay": 0, "state_dtype": "int8"}
    runs = [kind([0 * gradient], **options, backend=name) for name in firmstep.backends()]
    for step in range(300):
        for opt in runs:
            opt.step([gradient * (step < 3)])
        assert all(bits(opt) == bits(runs[-1]) for opt in runs)
    assert not runs[0].state[0]["exp_avg_sq"].any()


@pytest.mark.parametrize("state_dtype", STATE_DTYPES)
@pytest.mark.parametrize("kind", ["adamw", "amsgrad", "nesterov"])
def test_thread_counts_agree(kind, state_dtype):
    shapes = {"a": (257, 513), "empty": (0,), "b": (5,), "c": (70_001,), "d": (4096,)}
    options = {"state_dtype": state_dtype, "max_grad_norm": 1.0}
    expected = train(KINDS[kind], shapes, threads=1, backend="scalar", **options)
    for threads in (2, 3, 100):
        assert train(KINDS[kind], shapes, threads=threads, **options) == expected


@settings(max_examples=60)
@given(st.data(), strategies.kinds, strategies.shapes_by_name, st.sampled_from(STATE_DTYPES))
def test_backend_gradient_strides_and_deferral_change_nothing(data, kind, shapes, state_dtype):
    options = data.draw(strategies.settings_for(kind))
    options |= {"state_dtype": state_dtype, "max_grad_norm": data.draw(strategies.max_grad_norms)}
    expected = train(kind, shapes, backend="scalar", **options)
    options |= {"backend": data.draw(st.sampled_from(firmstep.backends())), "defer_state": True}
    assert train(kind, shapes, place_gradients=strategies.any_layout, **options) == expected


@pytest.mark.parametrize("state_dtype", STATE_DTYPES)
@pytest.mark.parametrize("kind", KINDS)
def test_parameter_layouts_agree(kind, state_dtype):
    """The norm is left out: it is summed in the order of memory, which may change its last bit."""
    shapes = {"a": (3, 5, 7, 11), "b": (130, 67), "c": (2, 1, 9, 40), "d": (3, 2, 2, 2, 2, 2, 2, 2)}
    layouts = strategies.any_dense_layout, strategies.any_layout
    expected, _ = train(KINDS[kind], shapes, state_dtype=state_dtype)
    assert train(KINDS[kind], shapes, *layouts, state_dtype=state_dtype)[0] == expected


def test_dicts_lists_pairs_and_bound_gradients_agree():
    def run(step):
        rng = np.random.default_rng(0)
        opt = firmstep.AdamW({"a": ones(3, 4), "b": ones(3, 4)}, max_grad_norm=1)
        buffers = {"a": ones(3, 4), "b": ones(3, 4)}
        opt.bind(buffers)
        for _ in range(3):
            for buffer in buffers.values():
                buffer[...] = normal(rng, buffer.shape)
            step(opt, buffers)
        return bits(opt)

    expected = run(lambda opt, g: opt.step(g))
    assert run(lambda opt, g: opt.step()) == expected
    assert run(lambda opt, g: opt.step([g["a"].copy(), g["b"].copy()])) == expected
    assert run(lambda opt, g: opt.step(reversed(g.items()))) == expected
