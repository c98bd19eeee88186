"""Runs a program over examples, for `eval` and `predict`."""

import numpy as np

from .._base.errors import InvalidArgument
from .._base.tensors import Array
from .._engine.session import ProgramSession

_BATCHES_AT_ONCE = 32
_QUIET_SECONDS = 1  # a shorter run shows no bar


def outputs_for(
    session: ProgramSession, arrays: list[Array], examples: Array, progress: bool
) -> Array:
    """`arrays` are the inputs that a prediction reads. The result has a row for each example."""
    from tqdm import tqdm

    size, parts = _BATCHES_AT_ONCE * session.module.batch_sizes[-1], []
    with tqdm(total=len(examples), unit="row", delay=_QUIET_SECONDS, disable=not progress) as bar:
        for start in range(0, len(examples), size):
            rows = examples[start : start + size]
            output = session.predict(*(array[rows] for array in arrays))
            if output.shape[:1] != rows.shape:
                raise InvalidArgument("the model's output does not have a row for each example")
            parts.append(output.reshape(len(rows), -1))
            bar.update(len(rows))
    outputs = np.concatenate(parts)
    if (bad := np.flatnonzero(~np.isfinite(outputs).all(axis=1))).size:
        raise InvalidArgument(f"the model gives NaN or infinity for example {examples[bad[0]] + 1}")
    return outputs
