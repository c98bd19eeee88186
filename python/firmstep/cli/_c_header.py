"""Writes a plan as a C header. The target's compiler does the sum, with its own pointer size."""

from .._optimizer.plan import Plan, c_terms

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
    terms = c_terms(shapes, groups, moments, need.state_dtype)
    assertion = f'FIRMSTEP_ARENA_BYTES <= {budget}, "the optimizer needs more than its budget"'
    return _HEADER.format(
        title=str(need).partition("\n")[0],
        terms=" + \\\n     ".join(terms),
        check="" if budget is None else _CHECK.format(assertion=assertion),
    )
