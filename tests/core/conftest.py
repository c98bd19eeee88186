import pytest

from support.checkpoints import trained


@pytest.fixture
def path(tmp_path):
    """A checkpoint of three steps."""
    trained().save(tmp_path / "run.fstep")
    return tmp_path / "run.fstep"
