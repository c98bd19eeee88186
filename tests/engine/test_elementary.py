"""The engine's exp, log and the like against float64, and each backend against the others."""

import math
from pathlib import Path

import numpy as np
import pytest
from cross import HOST

import firmstep
from support.elementary import (
    FUNCTIONS,
    MAIN,
    arguments,
    assert_same_bits,
    bits,
    evaluate,
    lanes_flag,
    triples,
)
from support.native import SANITIZERS, build, run

VECTOR_BACKENDS = [name for name in firmstep.backends() if name != "scalar"]


def up_to_the_limit(function):
    return lambda x: np.where(abs(x) <= 2**20, function(x), np.nan)


# The true function, and a bound in units in the last place that holds for all 2^32 inputs.
REFERENCES = {
    "exp": (np.exp, 1),
    "expm1": (np.expm1, 1.6),
    "log": (np.log, 1.3),
    "log1p": (np.log1p, 1.3),
    "tanh": (np.tanh, 2.6),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 2.5),
    "erf": (lambda x: np.fromiter(map(math.erf, x.tolist()), float), 2.3),
    "sin": (up_to_the_limit(np.sin), 1.7),
    "cos": (up_to_the_limit(np.cos), 1.9),
    "floor": (np.floor, 0),
    "round": (np.rint, 0),
}


@pytest.fixture(scope="module")
def on(tmp_path_factory):
    """on[backend](columns) evaluates them. The scalar backend runs under the sanitizers."""

    def evaluator(backend):
        flags = [*SANITIZERS, "-fsanitize=float-cast-overflow"] if backend == "scalar" else ["-O2"]
        program = tmp_path_factory.mktemp(backend) / "program"
        build(program, *flags, lanes_flag(backend), FUNCTIONS, MAIN)
        return lambda columns: evaluate(program, HOST.run, columns)

    return {backend: evaluator(backend) for backend in firmstep.backends()}


@pytest.fixture(scope="module")
def x():
    return arguments(1_000_000)


@pytest.fixture(scope="module")
def scalar(on, x):
    return on["scalar"](x)


@pytest.mark.parametrize("name", REFERENCES)
@np.errstate(all="ignore")
def test_a_function_is_within_its_bound(name, x, scalar):
    function, bound = REFERENCES[name]
    found, true = scalar[name], function(np.float64(x))
    rounded = np.float32(true)
    exact = ~np.isfinite(rounded) | (rounded == 0) | (x == 0) | np.isinf(x)
    np.testing.assert_array_equal(bits(found[exact]), bits(rounded[exact]))

    last_place = np.ldexp(1.0, np.maximum(np.frexp(true)[1] - 24, -149))
    errors = np.where(exact, 0, abs(found - true) / last_place)
    assert errors.max() <= bound, f"at {x[errors.argmax()]}"


@pytest.mark.parametrize("name", ["tanh", "sigmoid", "erf", "sin", "cos"])
def test_a_bounded_function_reaches_one_and_never_passes_it(name, scalar):
    assert np.nanmax(abs(scalar[name])) == 1


@pytest.mark.parametrize("backend", VECTOR_BACKENDS)
def test_a_backend_gives_the_scalar_bits(backend, on, x, scalar):
    assert_same_bits(on[backend](x), scalar)


@np.errstate(all="ignore")
def test_the_scalar_fused_rounds_once_like_the_instruction(on):
    a, b, c = columns = triples(100_000)
    once = on[VECTOR_BACKENDS[0]](columns)["fused"]
    np.testing.assert_array_equal(bits(on["scalar"](columns)["fused"]), bits(once))

    traps = abs(once[bits(np.float32(np.float64(a) * b + c)) != bits(once)])
    assert len(traps) > 10_000, "rounding twice should go wrong on these inputs"
    assert traps.min() < 2.0**-126
    assert traps.max() == np.finfo(np.float32).max


@pytest.mark.parametrize("backend", firmstep.backends())
def test_exp_of_a_masked_score_does_not_underflow_on_its_way_to_zero(backend, tmp_path):
    source = Path(__file__).with_name("exp_underflow.c")
    program = build(tmp_path / "program", "-O2", lanes_flag(backend), source, "-lm")
    masked = [*range(-105, -400, -1), -1e4, -1e9, -3.4e38, -math.inf]
    assert set(run(program, *masked).split()) == {"clean"}
    assert run(program, -100).split() == ["underflow"]
