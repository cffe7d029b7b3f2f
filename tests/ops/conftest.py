import pytest
import torch

ON_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability()[0] == 9


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.cuda.empty_cache()  # other test processes share the card


@pytest.fixture(params=["default", "triton"] if ON_HOPPER else ["default"])
def each_kernel(request, monkeypatch):
    """On Hopper, runs the test with the CUDA kernels and again with the Triton kernels that other cards use."""
    from loopserve.ops.triton import attention, gemm, launch, mamba

    if ON_HOPPER:
        card = launch.gpu_info(torch.device("cuda", 0))
        assert card.runs_cuda
        for module in (attention, gemm, mamba):
            monkeypatch.setattr(module, "gpu_info", lambda _: card._replace(runs_cuda=request.param == "default"))
