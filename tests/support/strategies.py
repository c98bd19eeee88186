"""Hypothesis strategies for settings, shapes and layouts."""

from hypothesis import strategies as st

import firmstep
from support.optimizers import laid_out

seeds = st.integers(0, 2**32 - 1)
shapes = st.lists(st.integers(0, 5), max_size=4).map(tuple) | st.tuples(st.integers(1, 700))
shapes_by_name = st.dictionaries(st.sampled_from("abcde"), shapes, min_size=1, max_size=4)
max_grad_norms = st.sampled_from([None, 0.5, 5.0, 1e3])
kinds = st.sampled_from(["AdamW", "SGD", "Adam"]).map(lambda name: getattr(firmstep, name))

schedules = st.none() | st.builds(
    lambda kind, warmup, rest: kind(warmup_steps=warmup, total_steps=warmup + rest),
    st.sampled_from([firmstep.ConstantSchedule, firmstep.LinearSchedule, firmstep.CosineSchedule]),
    st.integers(0, 3),
    st.integers(1, 8),
)


@st.composite
def settings_for(draw, kind):
    settings = {
        "lr": draw(st.floats(1e-3, 0.2)),
        "weight_decay": draw(st.just(0) | st.floats(1e-3, 0.5)),
        "maximize": draw(st.booleans()),
        "schedule": draw(schedules),
    }
    if kind is not firmstep.SGD:
        return settings | {
            "betas": (draw(st.floats(0, 0.95)), draw(st.floats(0.5, 0.9999))),
            "eps": 10 ** draw(st.floats(-10, -1)),
            "amsgrad": draw(st.booleans()),
            "variant": draw(st.sampled_from(["torch", "huggingface"])),
            "correct_bias": draw(st.booleans()),
        }
    momentum = draw(st.just(0) | st.floats(0.01, 0.99))
    nesterov = momentum > 0 and draw(st.booleans())
    dampening = 0 if nesterov else draw(st.floats(0, 1))
    return settings | {"momentum": momentum, "nesterov": nesterov, "dampening": dampening}


def any_dense_layout(rng, values):
    return laid_out(values, rng.permutation(values.ndim))


def any_layout(rng, values):
    """With gaps and reversed axes too."""
    steps = list(rng.choice([1, 1, 1, -1, 2, -3], values.ndim))
    return laid_out(values, rng.permutation(values.ndim), steps)
