import pytest

from tests.release import samples


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    """Returns a function that makes one state of a sample the current folder, and gives its expected.json."""

    def unpack(sample, state):
        expected = samples.unpack(sample, state, tmp_path / "user")
        monkeypatch.chdir(tmp_path / "user")
        return expected

    return unpack
