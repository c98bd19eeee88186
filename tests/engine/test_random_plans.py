"""Whatever the budget and the threads, a random model's plan is sound and gives the same bits."""

from collections import Counter

from hypothesis import Phase, assume, given, settings
from hypothesis import strategies as st

from engine.plans import small_scale
from engine.random_models.cases import Case
from firmstep._compiler.stages import Slicing

THREADS = st.sampled_from([2, 1, 3, 8])
MECHANISMS = ["slices", "threads", "local memory", "turns", "in place", "repeats"]


@st.composite
def cases(draw):
    case = Case("torch", draw(st.integers(0, 1000)), length=draw(st.integers(2, 6)))
    assume(len(case.batch[0]) > 2 and case.is_a_fair_test())
    if draw(st.booleans()):
        case.add_dropout()
    return case


def test_random_plans():
    seen = Counter()

    @settings(max_examples=16, phases=[Phase.generate])  # a seed does not shrink
    @given(cases(), THREADS, THREADS, st.floats(0.05, 0.9), st.integers(0, 2))
    def check(case, planned_threads, threads, share, missing):
        planner, x = case.planner(), case.batch[0]
        rows = len(x) - missing
        fastest = planner.plan(None, planned_threads)
        least = planner.refusal(0, planned_threads).required
        assert least <= fastest.plan.nbytes
        assert planner.refusal(least - 1, planned_threads).required == least
        between = least + int(share * (fastest.plan.nbytes - least))
        fitted = {budget: planner.plan(budget, planned_threads) for budget in (between, least)}
        assert all(program.plan.nbytes <= budget for budget, program in fitted.items())
        for program in (fastest, *fitted.values(), planner.smallest(Slicing.FINEST)):
            seen.update(planner.assert_same_formulas(program, rows, threads))
            for count in (len(x), 1):
                planner.assert_same_bits(program, count, threads)
            seen["repeats"] += bool(program.image.notes["plan"]["recomputed layers"])

    with small_scale():
        check()
    assert [name for name in MECHANISMS if not seen[name]] == [], seen
