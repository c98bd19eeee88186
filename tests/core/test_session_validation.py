"""`fit` measures held-out data each epoch, and goes on with new data when told to."""

import numpy as np
import pytest

import firmstep

X = np.random.default_rng(0).standard_normal((100, 3), np.float32)
Y = X @ np.array([1, -2, 3], np.float32)


class Line:
    def __init__(self):
        self.parameters = {"w": np.zeros(3, np.float32)}
        self.lasts = -1  # batches, before the power fails

    def evaluate(self, x, y):
        return np.mean((x @ self.parameters["w"] - y) ** 2)

    def forward_backward(self, x, y):
        self.lasts -= 1
        if self.lasts == -1:
            raise KeyboardInterrupt
        return self.evaluate(x, y), {"w": 2 * x.T @ (x @ self.parameters["w"] - y) / len(x)}


def session():
    line = Line()
    return firmstep.Session(line, firmstep.AdamW(line.parameters, lr=0.1))


@pytest.mark.parametrize("held_out", [(X[63:], Y[63:]), [(X[63:65], Y[63:65]), (X[65:], Y[65:])]])
def test_validation_counts_each_row_once_and_changes_no_result(held_out):
    trained, epochs, expected = session(), [], []

    def on_epoch(epoch):
        epochs.append(epoch)
        expected.append(trained.module.evaluate(X[63:], Y[63:]))

    losses = trained.fit(X[:63], Y[:63], epochs=3, validation=held_out, on_epoch=on_epoch)
    assert losses == session().fit(X[:63], Y[:63], epochs=3)
    assert [epoch[:2] for epoch in epochs] == list(enumerate(losses, 1))
    np.testing.assert_allclose([epoch.validation_loss for epoch in epochs], expected, rtol=1e-6)


def test_the_progress_bar_shows_the_figures(capsys):
    session().fit(X, Y, epochs=2, validation=(X, Y), progress=True)
    assert capsys.readouterr().err.count("validation loss") == 2


def test_a_resumed_run_gives_the_figures_of_every_epoch(tmp_path):
    resumed, unbroken, path = [], [], tmp_path / "run"
    session().fit(X, Y, epochs=2, validation=(X, Y), checkpoint=path)
    session().fit(X, Y, epochs=4, validation=(X, Y), checkpoint=path, on_epoch=resumed.append)
    session().fit(X, Y, epochs=4, validation=(X, Y), on_epoch=unbroken.append)
    assert resumed == unbroken


@pytest.mark.parametrize("held_out", [(X, Y[:5]), 0.2, []])
def test_bad_validation_data_is_refused_before_any_training(held_out):
    trained = session()
    with pytest.raises(firmstep.InvalidArgument, match="in the validation data"):
        trained.fit(X, Y, validation=held_out)
    assert trained.optimizer.step_count == 0


@pytest.mark.parametrize("lasts", [0, 1, 3])
def test_new_data_keeps_the_moments_wherever_the_power_fails(lasts, tmp_path):
    path, expected, broken, resumed = tmp_path / "run", session(), session(), session()
    session().fit(X[:50], Y[:50], epochs=2, checkpoint=path)
    expected.optimizer.load(path)
    losses = expected.fit(X[50:], Y[50:], epochs=3)

    day = {"epochs": 3, "checkpoint": path, "checkpoint_every": 2, "new_data": True}
    broken.module.lasts = lasts
    with pytest.raises(KeyboardInterrupt):
        broken.fit(X[50:], Y[50:], **day)
    assert resumed.fit(X[50:], Y[50:], **day) == losses
    assert resumed.optimizer.step_count == 10
    np.testing.assert_array_equal(resumed.module.parameters["w"], expected.module.parameters["w"])


def test_new_data_allows_no_other_difference_and_needs_data_with_a_checksum(tmp_path):
    path = tmp_path / "run"
    session().fit(X[:50], Y[:50], checkpoint=path)
    with pytest.raises(firmstep.InvalidExternalData, match="differs in its model;"):
        session().fit(X, Y, checkpoint=path, new_data=True, model_id="other")
    with pytest.raises(firmstep.InvalidArgument, match="arrays or a list"):
        session().fit(lambda epoch: [(X, Y)], checkpoint=path, new_data=True)
