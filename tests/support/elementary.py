"""Inputs for the elementary functions and fused(), and the C program that evaluates them."""

import numpy as np

from support.native import ROOT

FUNCTIONS = ROOT / "tests/engine/elementary.c"
MAIN = ROOT / "tests/engine/elementary_main.c"

# As in those files.
ROWS = 1024
RESULTS = (
    *("exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf", "sin", "cos", "floor", "round"),
    "fused",
)

LARGEST = np.finfo(np.float32).max
SPECIAL = np.float32([0, 2.0**-149, 2.0**-126, 0.5, 1, 1.5, LARGEST, np.inf, np.nan])
SPECIAL = np.concatenate([SPECIAL, -SPECIAL])


def lanes_flag(backend):
    return f'-DLANES_HEADER="{ROOT}/runtime/src/lanes/{backend}.h"'


def any_floats(rng, *shape):
    return rng.integers(2**32, size=shape, dtype=np.uint32).view(np.float32)


def arguments(count):
    """`count` bit patterns, as many everyday values, and those around every edge of a formula."""
    rng = np.random.default_rng(0)
    everyday = rng.normal(size=count) * rng.choice([0.3, 1, 3, 50, 3e5], count)
    exp_ends = np.log([float(LARGEST), 2.0**-126, 2.0**-149, 2.0**-150])
    turns = rng.integers(1, 2**20 / (np.pi / 2), 100) * np.pi / 2
    powers = 2.0 ** np.arange(-149, 128)
    edges = np.float32([*SPECIAL, *exp_ends, *turns, *powers, 2.5, 10, 104, np.pi, 0.5**0.5])
    around = (edges.view(np.int32)[:, None] + np.arange(-2, 3, dtype=np.int32)).view(np.float32)
    return np.concatenate([any_floats(rng, count), np.float32(everyday), *around, *-around])


@np.errstate(all="ignore")
def triples(count):
    """Columns a, b and c, with `count` rows of each kind that a fused multiply-add finds hard."""
    rng = np.random.default_rng(1)
    a, b, c = any_floats(rng, 3, count)
    sign = rng.choice([-1, 1], count)

    # The product is a hair less than half of c's last place.
    large = np.where(np.arange(count) < 8, LARGEST, c)
    place = np.maximum(np.frexp(large)[1] - 24, -149)
    hair = rng.integers(1, 200, count) * 2.0**-23
    nearly_half = np.ldexp(1 + hair, place // 2), np.ldexp(sign * (1 - hair), (place - 1) // 2)

    # The product has about 25 bits, so it often lies halfway between two floats, and c decides.
    odd = rng.integers(2**11, 2**12, (2, count)) * 2 + 1
    halfway = odd[0], odd[1] // 2 * sign, rng.normal(size=count) * 2.0**-40

    special = np.reshape(np.meshgrid(SPECIAL, SPECIAL, SPECIAL), (3, -1))
    kinds = (a, b, c), (a, b, -a * b), (*nearly_half, large), halfway, special
    return np.hstack([np.float32(kind) for kind in kinds])


def evaluate(program, run, columns):
    """Each function's results by name. One column stands for three of the same."""
    count = columns.shape[-1]
    padded = np.pad(np.broadcast_to(columns, (3, count)), [(0, 0), (0, -count % ROWS)])
    padded.reshape(3, -1, ROWS).swapaxes(0, 1).copy().tofile(program.with_name("inputs"))
    run(program)
    blocks = np.fromfile(program.with_name("outputs"), np.float32).reshape(-1, len(RESULTS), ROWS)
    return {name: blocks[:, i].ravel()[:count] for i, name in enumerate(RESULTS)}


def bits(values):
    """With one pattern for every NaN, whose sign and payload differ among CPUs."""
    return np.where(np.isnan(values), np.float32(np.nan), values).view(np.uint32)


def assert_same_bits(found, expected):
    for name in RESULTS:
        np.testing.assert_array_equal(bits(found[name]), bits(expected[name]), err_msg=name)
