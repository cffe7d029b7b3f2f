import warnings

import pytest
import torch

ON_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.cuda.empty_cache()  # other test processes share the card


@pytest.fixture(params=["default", "portable", "triton"] if ON_HOPPER else ["default"])
def each_kernel(request, monkeypatch, choose_kernels):
    """On Hopper, also runs the test with the CUDA kernels of other cards, and with those for a card without NVRTC."""
    from loopserve.ops.triton import launch

    if ON_HOPPER:
        choose_kernels("portable" if request.param == "portable" else "")
        if request.param == "triton":
            monkeypatch.setattr(launch.build, "available", lambda _: False)
        with warnings.catch_warnings(action="ignore"):
            card = launch.gpu_info(torch.device("cuda", 0))
        assert card.architecture == {"default": "90a", "portable": "90", "triton": ""}[request.param]
