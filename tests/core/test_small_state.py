"""Training with bfloat16 and int8 moments: the faults of published codecs, and the size."""

import numpy as np
import pytest

from firmstep import SGD, AdamW, plan
from support.optimizers import KINDS, f32, normal, ones
from support.reference import Reference

pytestmark = pytest.mark.parametrize("state_dtype", ["bfloat16", "int8"])


def test_bytes_a_weight(state_dtype):
    shapes, limit = [(1000, 1000), (1000,)], {"bfloat16": 4.001, "int8": 2.13}[state_dtype]
    assert plan(shapes, state_dtype=state_dtype).nbytes / 1_001_000 <= limit
    sgd = plan(shapes, "sgd", momentum=0.9, state_dtype=state_dtype)
    assert sgd.nbytes / 1_001_000 <= limit / 2 + 0.001


def test_precision_is_lowered_only_on_request(state_dtype):
    assert AdamW([ones(1)]).state_dtype == "float32"
    assert AdamW([ones(1)], state_dtype=state_dtype).state_dtype == state_dtype


@pytest.mark.parametrize("rare", [1e-1, 1e-3, 1e-5, 1e-7])
@pytest.mark.parametrize("busy_steps", [1, 300])
def test_a_rare_gradient_beside_a_large_one_makes_no_long_step(state_dtype, busy_steps, rare):
    w = 0 * ones(640)
    opt = AdamW([w], lr=0.1, weight_decay=0, state_dtype=state_dtype)
    moves = []
    for step in range(1, 301):
        before = w.copy()
        opt.step([np.tile(f32([step <= busy_steps, rare * (step == 101)]), 320)])
        moves.append(np.abs(w - before)[1::2].max())
    assert 0 < max(moves) < 0.115  # in float32, up to 0.0981


@pytest.mark.parametrize("busy_neighbour", [False, True])
def test_the_second_moment_neither_stalls_on_its_way_up_nor_down(state_dtype, busy_neighbour):
    gradient = ones(320)
    opt = AdamW([ones(320)], state_dtype=state_dtype)
    opt.bind([gradient])
    watched = np.arange(320) % 32 > 0
    for expected in (1 - 0.999**1000, (1 - 0.999**1000) * 0.999**1000):
        for _ in range(1000):
            opt.step()
        v = opt.state[0]["exp_avg_sq"][watched]
        assert v.mean() == pytest.approx(expected, rel={"bfloat16": 0.01, "int8": 0.1}[state_dtype])
        assert v == pytest.approx(expected, rel=0.35)
        gradient[:] = ~watched & busy_neighbour


@pytest.mark.parametrize("kind", ["adamw", "amsgrad", "momentum", "nesterov"])
def test_a_weight_that_never_had_a_gradient_never_moves(state_dtype, kind):
    rng = np.random.default_rng(0)
    w, idle = ones(100), rng.random(100) < 0.5
    opt = KINDS[kind]([w], lr=0.1, weight_decay=0, state_dtype=state_dtype)
    for _ in range(300):
        opt.step([normal(rng, 100) * ~idle])
    assert ((w == 1) == idle).all()
    assert not any(moment[idle].any() for key, moment in opt.state[0].items() if key != "step")


@pytest.mark.parametrize("scale", [1e-12, 1e-9, 1e-6, 1e-3, 1, 1e3, 1e6])
@pytest.mark.parametrize("kind", ["adamw", "amsgrad", "momentum"])
def test_runs_follow_full_precision_at_any_scale_of_gradient(state_dtype, kind, scale):
    rng = np.random.default_rng(0)
    params = {"w": 0 * ones(300)}
    options = {
        "adamw": {"eps": 1e-8 * scale},
        "amsgrad": {"eps": 1e-8 * scale, "amsgrad": True},
        "momentum": {"lr": 1e-3 / scale, "momentum": 0.9},
    }[kind]
    algorithm = SGD if kind == "momentum" else AdamW
    reference = Reference(algorithm, params, **options)
    opt = algorithm(params, **options, state_dtype=state_dtype)
    trend, sizes = normal(rng, 300), scale * 10 ** rng.uniform(-2, 0, 300)
    for _ in range(300):
        gradients = {"w": f32((trend + normal(rng, 300)) * sizes)}
        opt.step(gradients)
        reference.step(gradients)
    error = np.linalg.norm(params["w"] - reference.params["w"]) / np.linalg.norm(params["w"])
    assert error < {"bfloat16": 0.005, "int8": 0.06}[state_dtype]
