"""Runs a program over examples, for `eval` and `predict`."""

from collections.abc import Iterable, Iterator

import numpy as np

from .._base.errors import InvalidArgument
from .._base.tensors import Array
from .._engine.classes import probabilities
from .._engine.image import Image
from .._engine.session import ProgramSession

_BATCHES_AT_ONCE = 32
_QUIET_SECONDS = 1  # a shorter run shows no bar


def outputs_for(
    session: ProgramSession, arrays: list[Array], examples: Array, progress: bool
) -> Iterator[Array]:
    """A row for each example, a few batches at a time. `arrays` are a prediction's inputs."""
    from tqdm import tqdm

    size = _BATCHES_AT_ONCE * session.module.batch_sizes[-1]
    with tqdm(total=len(examples), unit="row", delay=_QUIET_SECONDS, disable=not progress) as bar:
        for start in range(0, len(examples), size):
            rows = examples[start : start + size]
            output = session.predict(*(array[rows] for array in arrays))
            if output.shape[:1] != rows.shape:
                raise InvalidArgument("the model's output does not have a row for each example")
            output = output.reshape(len(rows), -1)
            if not (finite := np.isfinite(output)).all():
                first = rows[finite.all(axis=1).argmin()]
                raise InvalidArgument(f"the model gives NaN or infinity for example {first + 1}")
            yield output
            bar.update(len(rows))


def likeliest_classes(image: Image, outputs: Iterable[Array]) -> tuple[Array, Array]:
    """Each example's class, and its probability. Those of all classes might not fit in memory."""
    classes, chances = [], []
    for part in outputs:
        of_all = probabilities(image, part)
        classes.append(of_all.argmax(axis=1))
        chances.append(of_all.max(axis=1))
    return np.concatenate(classes), np.concatenate(chances)
