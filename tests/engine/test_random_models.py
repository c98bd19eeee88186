"""Random models train as in torch, with the same bits at every budget.

`make fuzz` tries many more, with tests/fuzz/random_models.py.
"""

import pytest

from engine.random_models.cases import FRONT_ENDS, Case


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_random_models(front_end):
    cases = [Case(front_end, seed, wide=seed % 8 == 7) for seed in range(24)]
    fair = [case for case in cases if case.is_a_fair_test()]
    assert len(fair) >= 16
    for case in fair:
        print(case)
        case.check()
