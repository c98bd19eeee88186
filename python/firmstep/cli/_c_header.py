"""Writes a plan as a C header. The target's compiler does the sum, with its own pointer size."""

import math
from collections import Counter

from .._optimizer.plan import Plan

_HEADER = """\
/* Written by `firmstep plan --c-header`.
 * {title}. */
#ifndef FIRMSTEP_PLAN_H
#define FIRMSTEP_PLAN_H

#include "firmstep.h"

/* Exact on any target, provided that the tensors keep their names and shapes.
 * A term is: how many tensors * (rank, name length, weights, moments, state dtype). */
#define FIRMSTEP_ARENA_BYTES \\
    ({terms})
{check}
#endif"""

_CHECK = """
#ifdef __cplusplus
static_assert({assertion});
#else
_Static_assert({assertion});
#endif
"""


def c_header(
    need: Plan, shapes: dict[str, tuple[int, ...]], groups: int, moments: int, budget: int | None
) -> str:
    """No text from the model gets into the header: of a name, only the length matters."""
    alike = Counter((len(s), len(name.encode()), math.prod(s)) for name, s in shapes.items())
    dtype = f"FSTEP_{need.state_dtype.upper()}"
    terms = [f"FSTEP_FIXED_BYTES({groups})"] + [
        f"{count} * FSTEP_TENSOR_BYTES({rank}, {length}, {weights}, {moments}, {dtype})"
        for (rank, length, weights), count in alike.items()
    ]
    assertion = f'FIRMSTEP_ARENA_BYTES <= {budget}, "the optimizer needs more than its budget"'
    return _HEADER.format(
        title=str(need).partition("\n")[0],
        terms=" + \\\n     ".join(terms),
        check="" if budget is None else _CHECK.format(assertion=assertion),
    )
