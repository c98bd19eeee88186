"""A session steps as a loop written by hand would, inside the optimizer's budget."""

import numpy as np
import pytest

import firmstep
from core.session_model import FixedBuffers, Regression, data, weights
from firmstep import SGD, AdamW, InvalidArgument, Session

X, Y = data()


def session_for(module, accumulate=1, **options):
    return Session(module, AdamW(module.parameters, lr=0.05, **options), accumulate=accumulate)


@pytest.mark.parametrize("kind", [Regression, FixedBuffers])
def test_train_step_equals_the_loop_by_hand(kind):
    schedule = firmstep.CosineSchedule(warmup_steps=1, total_steps=6)
    session, twin = session_for(kind(), schedule=schedule), Regression()
    optimizer = AdamW(twin.parameters, lr=0.05, schedule=schedule)
    for start in range(0, 40, 8):
        batch = X[start : start + 8], Y[start : start + 8]
        loss, gradients = twin.forward_backward(*batch)
        optimizer.step(gradients)
        assert session.eval_step(*batch) == loss
        assert session.train_step(*batch) == loss
        session.optimizer.bind({"b": np.ones(3, np.float32)})  # must not mislead the session
    assert weights(session.module) == weights(twin)


def test_eval_step_prefers_evaluate():
    module = Regression()
    module.evaluate = lambda x, y: np.float32(len(x))
    assert session_for(module).eval_step(X, Y) == 50
    assert not module.seen


def test_eval_step_leaves_the_buffers_alone():
    module = Regression()
    module.buffers = {"mean": (mean := np.zeros(5))}
    module.forward_backward = lambda x: (np.add(mean, x.mean(0), out=mean).sum(), {})
    assert session_for(module).eval_step(X) == pytest.approx(X.mean(0).sum())
    assert not mean.any()


@pytest.mark.parametrize("keys", [("w", "b"), (0, 1)])
def test_a_module_may_put_new_arrays_in_its_gradients(keys):
    module, twin = Regression(), Regression()
    module.gradients = {} if "w" in keys else [None, None]

    def forward_backward(x, y):
        loss, gradients = Regression.forward_backward(module, x, y)
        module.gradients[keys[0]], module.gradients[keys[1]] = gradients.values()
        return loss, module.gradients

    module.forward_backward = forward_backward
    assert session_for(module).fit(X, Y, epochs=2) == session_for(twin).fit(X, Y, epochs=2)


def test_a_load_drops_the_pending_batches():
    session, twin = session_for(Regression(), 2), session_for(Regression(), 2)
    start = session.optimizer.checkpoint()
    session.train_step(X, -Y)
    session.optimizer.restore(start)
    for each in (session, twin):
        each.train_step(X[:10], Y[:10])
        each.train_step(X[10:], Y[10:])
    assert weights(session.module) == weights(twin.module) != weights(Regression())


@pytest.mark.parametrize("kind", [Regression, FixedBuffers])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_only_the_optimizers_parameters_train(kind, accumulate):
    module = kind()
    optimizer = SGD({"b": module.parameters["b"]}, lr=0.1, budget="8KiB")
    session = Session(module, optimizer, accumulate=accumulate)
    session.fit(X, Y)
    assert module.parameters["b"].all() and not module.parameters["w"].any()
    optimizer.add_group({"w": module.parameters["w"]})
    session.fit(X, Y)
    assert module.parameters["w"].all()


def test_an_optimizer_over_copies_is_refused():
    module = Regression()
    with pytest.raises(InvalidArgument, match="'w' is not the module's"):
        Session(module, AdamW({name: value.copy() for name, value in module.parameters.items()}))
    with pytest.raises(InvalidArgument, match="forward_backward"):
        Session(object(), AdamW(module.parameters))


@pytest.mark.parametrize("budget", [None, "8KiB"])
def test_accumulated_batches_equal_one_large_batch(budget):
    small, large = Regression(), Regression()
    options = {"lr": 0.1, "momentum": 0.9, "max_grad_norm": 1.5, "budget": budget}
    session = Session(small, SGD(small.parameters, **options), accumulate=4)
    session.fit(X, Y, epochs=3, batch_size=5, shuffle=False)  # 4, 4, then 2 batches a step
    Session(large, SGD(large.parameters, **options)).fit(
        X, Y, epochs=3, batch_size=20, shuffle=False
    )
    assert session.optimizer.step_count == 9
    for name, value in large.parameters.items():
        np.testing.assert_allclose(small.parameters[name], value, atol=1e-6)


def test_two_sessions_take_turns_with_the_arenas_one_sum():
    module, alone = Regression(), Regression()
    first, reference = session_for(module, 2, budget="4KiB"), session_for(alone, 2)
    first.train_step(X[:5], Y[:5])
    second = Session(module, first.optimizer, accumulate=2)
    with pytest.raises(firmstep.InvalidState, match="flush"):
        second.train_step(X, Y)
    first.train_step(X[5:], Y[5:])
    second.train_step(X, Y)
    reference.train_step(X[:5], Y[:5])
    reference.train_step(X[5:], Y[5:])
    assert module.parameters["w"].tobytes() == alone.parameters["w"].tobytes()


def test_the_sum_is_planned_to_the_byte_and_lies_in_the_arena():
    module = Regression()
    need = firmstep.plan(module.parameters, accumulate=2)
    assert need.accumulation_bytes == 128 and "sum of gradients" in str(need)
    tight = AdamW(module.parameters, budget=need.nbytes - 1)
    before = tight.memory
    with pytest.raises(firmstep.MemoryAllocationFailed, match="accumulate=1") as failure:
        Session(module, tight, accumulate=2)
    assert (failure.value.required, tight.memory) == (need.nbytes, before)

    arena = bytearray(need.nbytes)
    session = session_for(module, 2, arena=arena)
    session.train_step(X, Y)
    assert module.forward_backward(X, Y)[1]["w"].tobytes() in arena
    assert Session(module, session.optimizer, accumulate=3).optimizer.memory.used == need.nbytes
    with pytest.raises(firmstep.MemoryAllocationFailed):
        session.optimizer.add_group({"more": np.zeros(1, np.float32)})
    with pytest.raises(InvalidArgument, match="arena"):
        session.optimizer.step({"b": session.optimizer.state["b"]["exp_avg"]})


@pytest.mark.parametrize(
    "bad", [{"b": np.ones(3)}, {"b": np.ones(1, np.float32)}, {"c": np.ones(3, np.float32)}]
)
def test_accumulation_neither_casts_nor_broadcasts(bad):
    module = Regression()
    session = Session(module, SGD(module.parameters, lr=1, weight_decay=0.5), accumulate=2)
    module.parameters["w"][:] = 1
    module.forward_backward = lambda gradients: (0, gradients)
    session.train_step({"b": np.full(3, 2, np.float32)})
    with pytest.raises(InvalidArgument, match=f"'{next(iter(bad))}'"):
        session.train_step({"w": np.ones((5, 3), np.float32), **bad})
    session.train_step([None, np.full(3, 4, np.float32)])
    assert (module.parameters["b"] == -3).all()
    assert (module.parameters["w"] == 1).all()  # missing is not zero: no decay


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_bad_batch_costs_only_its_own_step(accumulate):
    x = X.copy()
    x[0, 0] = np.nan
    session, clean = (session_for(Regression(), accumulate, nonfinite="skip") for _ in range(2))
    losses = session.fit(x, Y, batch_size=5, shuffle=False)
    clean.fit(X[5 * accumulate :], Y[5 * accumulate :], batch_size=5, shuffle=False)
    assert weights(session.module) == weights(clean.module) and np.isfinite(losses).all()
    with pytest.raises(firmstep.NonFiniteGradient):
        session_for(Regression(), accumulate).fit(x, Y)


def test_footprint():
    state = firmstep.plan(Regression().parameters).nbytes
    for budget in (None, "8KiB"):
        footprint = session_for(FixedBuffers(), 2, budget=budget).footprint
        assert (*footprint, footprint.total) == (72, 1000, state, 128, 1128 + state)
    assert f"{1128 + state:,} B" in str(footprint)
    footprint = session_for(Regression()).footprint
    assert footprint.total == 72 + state and "without the engine" in str(footprint)


def test_fit_learns_and_shuffles_by_seed_and_epoch(capsys):
    def orders(**options):
        session = session_for(Regression())
        losses = session.fit(X, Y, epochs=40, batch_size=16, **options)
        assert len(losses) == 40 and losses[-1] < losses[0] / 100
        return np.concatenate(session.module.seen).reshape(40, 50)

    first = orders()
    assert not capsys.readouterr().err
    assert (np.sort(first) == np.sort(X[:, 0])).all() and (first[0] != first[1]).any()
    assert (first != orders(seed=1)).any() and (orders(shuffle=False) == X[:, 0]).all()
    assert (first == orders(progress=True)).all()
    assert "160/160" in capsys.readouterr().err


def test_a_module_of_fixed_batch_size_gets_whole_batches():
    session = session_for(FixedBuffers())
    session.fit(X, Y)
    assert [len(batch) for batch in session.module.seen] == [8] * 6
