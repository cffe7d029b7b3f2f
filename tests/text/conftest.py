import pytest

from tests.text import samples


@pytest.fixture(scope="session")
def byte_level(tmp_path_factory):
    return samples.load(tmp_path_factory.mktemp("byte_level"), samples.byte_level())


@pytest.fixture(scope="session", params=samples.KINDS)
def pair(request, tmp_path_factory):
    """Each kind of tokenizer, with the library's own as its oracle."""
    oracle = samples.KINDS[request.param]()
    return samples.load(tmp_path_factory.mktemp(request.param), oracle), oracle
