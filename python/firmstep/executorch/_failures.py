"""Finds out why ExecuTorch has failed on a batch. Its exception gives only a status code."""

import bisect
import io
import re
import sys
import threading
from collections.abc import Callable
from contextlib import redirect_stderr
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

Method = Callable[[list[Tensor]], Any]

# Two threads must not swap sys.stderr at once. ExecuTorch holds the GIL, so this delays nobody.
_REDIRECTING = threading.RLock()


def call(method: Method, inputs: list[Tensor]) -> Any:
    """What ExecuTorch logs about a failure goes into the RuntimeError, and is not printed."""
    with _REDIRECTING, redirect_stderr(io.StringIO()) as log:
        try:
            result = method(inputs)
        except RuntimeError as error:
            lines = re.findall(r".*(?:Check|KernelCall) failed.*", log.getvalue())
            raise RuntimeError(" ".join(lines) or str(error)) from error
    if log.tell():
        print(log.getvalue(), end="", file=sys.stderr)
    return result


class BadValue(NamedTuple):
    input: int
    row: int
    value: float


def find_bad_value(method: Method, inputs: list[Tensor]) -> BadValue | None:
    """The value that makes a method fail, found by running it with zeros in place of some.

    That takes a few runs, but works for any program and however it derives its indices.
    """
    trial = list(inputs)

    def fails(index: int, kept: int) -> bool:
        trial[index] = torch.zeros_like(inputs[index])
        trial[index].view(-1)[:kept] = inputs[index].view(-1)[:kept]
        try:
            call(method, trial)
        except RuntimeError:
            return True
        return False

    integers_first = sorted(range(len(inputs)), key=lambda i: inputs[i].is_floating_point())
    for index in integers_first:
        if not fails(index, kept=0):
            values = inputs[index].view(-1)
            place = bisect.bisect_left(range(1, values.numel()), True, key=partial(fails, index))
            row = place // inputs[index].shape[1:].numel()
            return BadValue(index, row, values[place].item())
    return None
