"""Training with bfloat16 and int8 moments: the faults of published codecs, and the size."""

import itertools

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


def distance_against_float32(state_dtype, gradients, **options):
    """How far each weight moves, as a multiple of how far it does with float32 state."""
    gradient = 0 * ones(256)
    pair = [
        AdamW([gradient.copy()], weight_decay=0, state_dtype=dtype, **options)
        for dtype in (state_dtype, "float32")
    ]
    for opt in pair:
        opt.bind([gradient])
    for gradient[:] in gradients:
        for opt in pair:
            opt.step()
    return pair[0].params["0"] / pair[1].params["0"]


@pytest.mark.parametrize("period", [2, 21, 55, 64, 89, 100, 144, 169, 233, 377, 408, 610])
def test_periodic_gradients_move_every_weight_about_as_far_as_with_float32(state_dtype, period):
    """A block each: in step; out of step; of sizes from 1 to 10; beside a steady gradient."""
    index = np.arange(256)
    block = index // 32 % 4
    phase, size = 7 * index * (block > 0), 10 ** (index % 32 / 31 * (block == 2))
    busy = (block == 3) & (index % 32 == 0)
    cycle = [size * (busy | ((step + phase) % period == 0)) for step in range(period)]
    gradients = itertools.islice(itertools.cycle(cycle), 20_000)
    assert distance_against_float32(state_dtype, gradients, betas=(0.9, 0.9999)) == pytest.approx(
        1, abs=0.1
    )


@pytest.mark.parametrize("outlier", [1e2, 1e4, 1e6])
def test_one_outlier_does_not_stall_its_neighbours(state_dtype, outlier):
    first = np.where(np.arange(256) % 32, 1e-4, outlier)
    distance = distance_against_float32(state_dtype, [first] + [1e-4] * 999)
    assert distance == pytest.approx(1, abs=0.25)


def test_a_second_moment_that_fades_faster_than_the_first_stalls_no_weight(state_dtype):
    gradients = np.random.default_rng(0).random((5000, 256)) < 0.01
    distance = distance_against_float32(state_dtype, gradients, betas=(0.99, 0.95))
    assert 0.5 < distance.min() < distance.max() < 5


def test_beside_gradients_too_large_for_its_block_a_weight_moves_slower_never_faster(state_dtype):
    gradient = np.where(np.arange(256) % 32, 10.0 ** -(np.arange(256) // 32 + 1), 1)
    distance = distance_against_float32(state_dtype, [gradient] * 1000, eps=1e-15).reshape(8, 32)
    assert distance[:4] == pytest.approx(1, abs=0.25)
    assert 0.075 < distance.min() < distance.max() < 1.25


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
