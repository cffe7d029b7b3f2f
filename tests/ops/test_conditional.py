"""Conditional nodes in CUDA graphs."""

import pytest
import torch

from tests.ops.twins import junk_state, kernels

pytestmark = pytest.mark.gpu


@pytest.fixture
def state():
    state = junk_state(torch.float32)
    if not kernels.stages.conditional.available(state.pool.device):
        assert kernels.stages.conditional.driver.CUDA_VERSION < 13000
        pytest.skip("needs CUDA 13")
    return state


def test_a_graph_skips_its_body_only_in_replays_without_rows(state):
    (before, body, after), graph = torch.zeros(3, device="cuda"), torch.cuda.CUDAGraph()

    def tick():
        before.add_(1)
        with kernels.unless_empty(state):
            body.add_(before)
        after.copy_(body)

    state.counts.computed.fill_(0)
    tick()
    assert after == 1  # an eager tick skips nothing
    with torch.cuda.graph(graph):
        tick()
    for rows, wanted in [(0, 1), (5, 1 + 3), (0, 4), (1, 4 + 5)]:
        state.counts.computed.fill_(rows)
        graph.replay()
        assert after == wanted


def test_an_error_in_a_body_ends_its_capture(state):
    total, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    with kernels.unless_empty(state):
        total.add_(1)
    with pytest.raises(ZeroDivisionError), torch.cuda.graph(graph), kernels.unless_empty(state):
        total.add_(1)
        raise ZeroDivisionError
    assert not torch.cuda.is_current_stream_capturing()
    assert total.add_(1) == 2
