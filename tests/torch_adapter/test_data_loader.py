"""`fit` resumes with torch's own DataLoader."""

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from core.session_model import Regression, data, weights
from firmstep import AdamW, InvalidExternalData, Session

X, Y = map(torch.from_numpy, data())


def loader(y=Y, **options):
    return DataLoader(TensorDataset(X, y), batch_size=8, shuffle=True, **options)


def train(source, path, epochs):
    module = Regression()
    session = Session(module, AdamW(module.parameters))
    return session.fit(source, epochs=epochs, checkpoint=path), weights(module)


@pytest.mark.parametrize(
    "options", [{}, {"drop_last": True}, {"num_workers": 1, "persistent_workers": True}]
)
def test_a_shuffling_loader_is_known_by_its_rows(tmp_path, options):
    torch.manual_seed(0)
    first = train(loader(**options), tmp_path / "run", 2)
    assert train(loader(**options), tmp_path / "run", 2) == first
    with pytest.raises(InvalidExternalData, match="differs in its data"):
        train(loader(-Y, **options), tmp_path / "run", 2)
    with pytest.warns(UserWarning, match="not be an unbroken run's"):
        train(loader(**options), tmp_path / "run", 3)


@pytest.mark.filterwarnings("error")
def test_a_loader_that_is_seeded_by_the_epoch_gives_the_same_bits(tmp_path):
    def source(epoch):
        return loader(generator=torch.Generator().manual_seed(epoch))

    train(source, tmp_path / "run", 2)
    assert train(source, tmp_path / "run", 4) == train(source, None, 4)
