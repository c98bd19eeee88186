"""A checkpoint knows its data, even from a source that shuffles, samples or augments at random."""

import warnings

import numpy as np
import pytest

from core.session_model import Regression, data, weights
from firmstep import AdamW, InvalidExternalData, Session

X, Y = data(200)
ONE_LABEL_OFF = np.where(Y[170, 2] == Y, 0, Y)
BATCHES = 13


class Loader:
    """Like a DataLoader, it draws from a generator that a new process knows nothing of."""

    def __init__(self, how, x=X, y=Y, seed=0):
        self.how, self.x, self.y, self.rng = how, x, y, np.random.default_rng(seed)

    def __len__(self):
        return BATCHES - (self.how == "dropping")

    def __iter__(self):
        order = np.arange(200) if self.how == "plain" else self.rng.permutation(200)
        order = self.rng.integers(200, size=200) if self.how == "sampling" else order
        for index in range(len(self)):
            rows = order[16 * index : 16 * index + 16]
            noise = self.rng.random((len(rows), 5), np.float32) if self.how == "augmenting" else 0
            yield self.x[rows] + noise, self.y[rows]


def train(source, path, epochs=3, stop_at=None):
    module = Regression()

    def forward_backward(*batch):
        if len(module.seen) == stop_at:
            raise KeyboardInterrupt
        return Regression.forward_backward(module, *batch)

    module.forward_backward = forward_backward
    session = Session(module, AdamW(module.parameters, lr=0.05))
    try:
        losses = session.fit(source, epochs=epochs, checkpoint=path, checkpoint_every=path and 1)
    except KeyboardInterrupt:
        return None
    except InvalidExternalData:
        assert weights(module) == weights(Regression())
        raise
    return losses, weights(module)


def as_function(loader):
    return lambda epoch: (batch for batch in loader)


@pytest.fixture(autouse=True)
def no_unexpected_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        yield


#: How the first run ends: finished, at an epoch's end, within a later epoch, or within the first.
ENDS = {"finished": {}, "epoch": {"epochs": 2}, "later": {"stop_at": 30}, "first": {"stop_at": 11}}


def refused(source, path, epochs=3):
    saved = path.read_bytes()
    with pytest.raises(InvalidExternalData, match="differs in its data"):
        train(source, path, epochs)
    assert path.read_bytes() == saved


@pytest.mark.parametrize("form", [lambda loader: loader, as_function])
@pytest.mark.parametrize("end", ENDS)
@pytest.mark.parametrize("how", ["plain", "shuffling", "dropping", "sampling"])
def test_other_data_is_refused(tmp_path, form, end, how):
    train(form(Loader(how)), tmp_path / "run", **ENDS[end])
    refused(form(Loader(how, y=-Y)), tmp_path / "run")
    refused(form(Loader(how, y=Y[::-1])), tmp_path / "run")
    if how == "plain" or (how == "shuffling" and end != "first"):
        refused(form(Loader(how, y=ONE_LABEL_OFF)), tmp_path / "run")


def test_a_generator_is_checked_too(tmp_path):
    first = train(iter(Loader("shuffling")), tmp_path / "run", epochs=1)
    assert train(iter(Loader("shuffling", seed=1)), tmp_path / "run", epochs=1) == first
    refused(iter(Loader("shuffling", y=ONE_LABEL_OFF)), tmp_path / "run", epochs=1)


def test_a_finished_run_is_refused_if_no_row_shows_it_to_be_of_this_data(tmp_path):
    train(Loader("augmenting"), tmp_path / "run")
    refused(Loader("augmenting", y=-Y), tmp_path / "run")


@pytest.mark.parametrize("how", ["plain", "shuffling", "dropping", "sampling"])
def test_a_finished_run_of_the_same_data_only_loads(tmp_path, how):
    first = train(Loader(how), tmp_path / "run")
    for seed in range(10):
        assert train(Loader(how, seed=seed), tmp_path / "run") == first


@pytest.mark.parametrize("form", [lambda loader: loader, as_function])
@pytest.mark.parametrize("end", ["epoch", "later", "first"])
@pytest.mark.parametrize("how", ["shuffling", "dropping", "sampling", "augmenting"])
def test_batches_that_do_not_repeat_resume_with_a_warning(tmp_path, form, end, how):
    train(form(Loader(how)), tmp_path / "run", **ENDS[end])
    with pytest.warns(UserWarning, match="not be an unbroken run's") as caught:
        assert len(train(form(Loader(how, seed=1)), tmp_path / "run")[0]) == 3
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("how", ["plain", "shuffling", "augmenting"])
def test_a_seeded_loader_gives_the_same_bits_or_a_warning(tmp_path, how):
    unbroken = train(Loader(how), None)
    for epochs, stop_at in [(1, None), (2, None), *((3, at) for at in range(1, 39, 4))]:
        train(Loader(how), path := tmp_path / f"{epochs}-{stop_at}", epochs, stop_at)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert train(Loader(how), path) == unbroken or caught
        drawn_from_the_start = epochs == 1 or (stop_at or 99) <= 2 * BATCHES
        assert bool(caught) == (how != "plain" and not drawn_from_the_start)


def test_an_endless_source_resumes(tmp_path):
    def endless(seed):
        rng = np.random.default_rng(seed)
        return lambda epoch: iter(lambda: [a[rng.integers(200, size=8)] for a in (X, Y)], None)

    train(endless(0), tmp_path / "run", stop_at=5)
    with pytest.warns(UserWarning, match="batches differ"):
        assert train(endless(1), tmp_path / "run", stop_at=5) is None


def test_batches_need_not_line_up_in_rows(tmp_path):
    def run(scale):
        module = Regression()
        module.forward_backward = lambda x, y, s, _: Regression.forward_backward(module, x, s * y)
        batch = X, Y, np.float32(scale), np.zeros((200, 0))
        session = Session(module, AdamW(module.parameters))
        return session.fit(lambda epoch: [batch], checkpoint=tmp_path / "run")

    assert run(1) == run(1)
    with pytest.raises(InvalidExternalData, match="differs in its data"):
        run(2)
