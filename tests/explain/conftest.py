import pytest

from support.networks import recorded_network, trained_on_cue


@pytest.fixture
def cnn():
    return recorded_network("cnn")


@pytest.fixture(scope="session")
def cue_network():
    return trained_on_cue()
