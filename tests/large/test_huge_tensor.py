"""One tensor of more than 2^31 bytes. Each case takes up to 4.3 GB of memory."""

import numpy as np
import pytest

from firmstep import SGD, AdamW, NonFiniteGradient

COUNT = 2**29 + 4133
MARKED = [0, 2**29 - 1, 2**29, COUNT - 1]


@pytest.mark.parametrize(
    ("kind", "options", "stride"),
    [(SGD, {"momentum": 0.9}, 1), (AdamW, {"state_dtype": "int8"}, -1)],
)
def test_a_step_reaches_every_part_of_it(kind, options, stride):
    w, gradient = np.zeros(COUNT, np.float32), np.zeros(COUNT, np.float32)[::stride]
    opt = kind([w], lr=0.5, **options)
    gradient[-1] = np.nan
    with pytest.raises(NonFiniteGradient):
        opt.step([gradient])
    gradient[MARKED] = [1, -1, 1, -1]
    assert opt.step([gradient]).grad_norm == 2
    assert w[MARKED] == pytest.approx([-0.5, 0.5, -0.5, 0.5], abs=1e-6)
    assert np.count_nonzero(w) == len(MARKED)
