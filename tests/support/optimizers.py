"""Small tools for making tensors and for seeing what an optimizer holds."""

import contextlib
import functools
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import firmstep

STATE_DTYPES = ["float32", "bfloat16", "int8"]

#: One optimizer for each path through the update kernels.
KINDS = {
    "adam": lambda params, **options: firmstep.Adam(params, **{"weight_decay": 0.1} | options),
    "adamw": functools.partial(firmstep.AdamW, weight_decay=0.1),
    "amsgrad": functools.partial(firmstep.AdamW, betas=(0.8, 0.7), amsgrad=True, maximize=True),
    "sgd": firmstep.SGD,
    "momentum": functools.partial(firmstep.SGD, momentum=0.9, dampening=0.25),
    "nesterov": functools.partial(firmstep.SGD, momentum=0.8, nesterov=True, weight_decay=0.1),
}


def f32(values):
    return np.array(values, np.float32)


def ones(*shape):
    return np.ones(shape, np.float32)


def normal(rng, shape):
    return f32(rng.standard_normal(shape))


def laid_out(values, order, steps=None):
    """A copy whose axes lie in memory in `order`, the slowest first, `steps[axis]` apart."""
    steps = steps or [1] * values.ndim
    memory = np.full([values.shape[axis] * abs(steps[axis]) for axis in order], np.nan, np.float32)
    view = memory.transpose(np.argsort(order))[(*(slice(None, None, s) for s in steps), ...)]
    view[...] = values
    return view


def bits(opt):
    """All that training has produced, in a form that does not depend on the memory layout."""
    return {
        name: (w.tobytes(), {key: np.asarray(v).tobytes() for key, v in opt.state[name].items()})
        for name, w in opt.params.items()
    }


def snapshot(opt):
    """Everything that a user can see, and every byte of the arena."""
    settings = [group.settings for group in opt.groups]
    return bits(opt), settings, opt.memory, opt.max_grad_norm, opt._handle.arena.tobytes()


@contextlib.contextmanager
def refused(opt, error=firmstep.InvalidArgument, match=None):
    """The block must raise `error` and leave `opt` untouched."""
    before = snapshot(opt)
    with pytest.raises(error, match=match) as caught:
        yield caught
    assert snapshot(opt) == before, "the refused call changed the optimizer"


def run_python(code, *arguments):
    """Runs `code` in a process of its own, with numpy and firmstep imported; returns its output."""
    script = "import os, sys\nimport numpy as np\nimport firmstep\n" + textwrap.dedent(code)
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.check_output(command, text=True, timeout=300)


def limit_address_space(headroom, kind="RLIMIT_AS"):
    """Code for `run_python` that acts as `ulimit -v` does, or as `ulimit -d`."""
    return f"""
    import resource
    pages = open("/proc/self/statm").read().split()[{0 if kind == "RLIMIT_AS" else 5}]
    resource.setrlimit(resource.{kind}, (int(pages) * resource.getpagesize() + {headroom},) * 2)
    """
