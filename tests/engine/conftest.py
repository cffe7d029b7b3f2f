import pytest

from loopserve.worker import offload
from loopserve.worker.platform import choose_platform
from tests.doubles import SimulatedGpu


@pytest.fixture
def make_gpu(gpu_name, monkeypatch):
    """A device with graphs and memory of its own. Unless `stable`, it cannot keep addresses across a release."""
    monkeypatch.setattr(offload, "SLAB_BYTES", 2**18)  # so that small models span several slabs

    def make(stable=True):
        if gpu_name == "simulated":
            return SimulatedGpu(stable)
        card = choose_platform("cuda")
        assert card.maps_memory
        card.maps_memory = stable
        return card

    return make
