"""`fit` takes data as people hold it, and says where it is at fault."""

import numpy as np
import pytest

import firmstep
from core.session_model import FixedBuffers, Regression, data, weights
from firmstep import AdamW, InvalidArgument, Session

X, Y = data()
BATCHES = [(X[start : start + 8], Y[start : start + 8]) for start in range(0, 50, 8)]


def session_for(module, accumulate=1, **options):
    return Session(module, AdamW(module.parameters, lr=0.05, **options), accumulate=accumulate)


def outcome(kind, *data, **options):
    session = session_for(kind(), 4)
    return session.fit(*data, **options), weights(session.module)


@pytest.mark.parametrize("kind", [Regression, FixedBuffers])
def test_every_form_of_the_same_batches_trains_alike(kind):
    cut = {"batch_size": 8, "shuffle": False}
    expected = outcome(kind, X, Y, epochs=2, **cut)
    assert outcome(kind, (X, Y), epochs=2, **cut) == expected
    for source in (BATCHES, tuple(BATCHES), tuple(map(list, BATCHES)), lambda _: iter(BATCHES)):
        assert outcome(kind, source, epochs=2) == expected
    assert outcome(kind, iter(BATCHES), progress=True) == outcome(kind, X, Y, **cut)


def test_a_batch_may_be_one_array():
    module = Regression()
    module.forward_backward = lambda x: Regression.forward_backward(module, x, x[:, :3])
    session_for(module).fit([X[:10], X[10:20]])
    assert module.seen == X[:20, 0].reshape(2, 10).tolist()


def test_calls_of_one_epoch_each_equal_one_call():
    once, thrice = session_for(Regression()), session_for(Regression())
    assert [thrice.fit(X, Y)[0] for _ in range(3)] == once.fit(X, Y, epochs=3)
    numbers = []
    once.fit(lambda epoch: numbers.append(epoch) or BATCHES, epochs=2)
    assert numbers == [3, 4]


def test_pending_batches_are_applied_before_fit_and_none_outlives_a_failed_one():
    session, twin = session_for(Regression(), 4), session_for(Regression(), 4)
    for each in (session, twin):
        each.train_step(X, Y)
    twin.flush()
    assert session.fit(X, Y) == twin.fit(X, Y)
    with pytest.raises(InvalidArgument, match=r"item 1 of a batch .*after 2 of its batches"):
        session.fit([*BATCHES[:2], (X, "labels")])
    assert not session.pending_batches


@pytest.mark.parametrize("accumulate", [1, 3])
def test_a_bad_number_is_traced_to_its_row(accumulate):
    x, y = data(40_000)
    y[30_001, 2] = np.nan
    with pytest.raises(firmstep.NonFiniteGradient, match=r"epoch 1.*data 1 holds nan in row 30001"):
        session_for(Regression(), accumulate).fit(x, np.asfortranarray(y), batch_size=4000)


def test_float64_data_is_named_as_the_cause():
    with pytest.raises(InvalidArgument, match=r"'w'.*the data is float64, so convert"):
        session_for(Regression()).fit(X.astype(float), Y)


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ((X, Y[1:]), {}, r"one length, not of \[50, 49\]"),
        ((), {}, "one length"),
        ((iter(X), Y), {}, "data 0 must be an array"),
        ((X, np.ma.masked_less(Y, 0)), {}, "data 1 has masked values"),
        (([(X, np.ma.masked_less(Y, 0))],), {}, "item 1 of a batch has masked values"),
        ((X[:7], Y[:7]), {}, "7 rows .* too few"),
        ((X, Y), {"batch_size": 4}, "batches of 8"),
        ((X, Y), {"batch_size": 0}, "batch_size"),
        ((X, Y), {"epochs": 1.5}, "epochs"),
        ((X, Y), {"seed": -1}, "seed"),
        (({"x": X, "y": Y},), {}, "not this dict"),
        (([{"x": X, "y": Y}],), {}, "item 0 of a batch .* not dict"),
        (([X, Y],), {}, "batches of 8, not of 50"),
        ((BATCHES[::-1],), {}, "batches of 8, not of 2"),
        ((BATCHES[-1:],), {}, "no batch of 8 rows"),
        (([],), {}, "no batch"),
        ((BATCHES,), {"shuffle": True}, "apply to arrays"),
        ((BATCHES,), {"batch_size": 8}, "apply to arrays"),
        (((batch for batch in BATCHES),), {"epochs": 2}, "generator is used up"),
    ],
)
def test_bad_input_is_named(arrays, options, message):
    session = session_for(FixedBuffers())
    with pytest.raises(InvalidArgument, match=message):
        session.fit(*arrays, **options)
    assert not session.optimizer.step_count
