import pytest


@pytest.fixture
def torch_device(device):
    return "cuda" if device == "cuda" else "cpu"
