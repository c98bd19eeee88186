"""Whatever the budget and the threads, a random model's plan is sound and gives the same bits."""

from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from engine.compare import Probe
from engine.plans import Planner, small_scale
from engine.test_torch_random_graphs import Step, programs, run

THREADS = st.sampled_from([2, 1, 3, 8])
MECHANISMS = ["slices", "threads", "local memory", "turns", "in place", "repeats"]


@st.composite
def models(draw):
    model, x = draw(programs())
    last = Step("f(x)", layer=nn.Dropout(draw(st.sampled_from([0.3, 0]))))
    steps = list(model.layers)
    # Earlier values are found by their number, so the dropout joins a step that is there.
    at = draw(st.integers(0, len(steps) - 1))
    steps[at] = Then(steps[at], last)
    return Probe(run, x.shape[1:], *steps), x


class Then(nn.Sequential):
    def forward(self, values):
        return self[1]([self[0](values)])


def test_random_plans():
    seen = Counter()

    @settings(max_examples=25)
    @given(models(), THREADS, THREADS, st.floats(0.05, 0.9), st.integers(1, 3))
    def check(case, planned_threads, threads, share, few):
        model, x = case
        planner = Planner(model, [x])
        fastest = planner.plan(None, planned_threads)
        least = planner.refusal(0, planned_threads).required
        assert least <= fastest.plan.nbytes
        assert planner.refusal(least - 1, planned_threads).required == least
        between = least + int(share * (fastest.plan.nbytes - least))
        for budget in (None, between, least):
            program = planner.plan(budget, planned_threads) if budget else fastest
            assert program.plan.nbytes <= (budget or program.plan.nbytes)
            for rows in (len(x), few):
                seen.update(planner.assert_same_formulas(program, rows, threads))
                planner.assert_same_bits(program, rows, threads)
            seen["repeats"] += bool(program.image.notes["plan"]["recomputed layers"])

    with small_scale():
        check()
    assert [name for name in MECHANISMS if seen[name] < 3] == [], seen
