"""Conditional nodes in CUDA graphs."""

import pytest
import torch

from tests.ops.twins import junk_state, kernels

pytestmark = pytest.mark.gpu


def test_a_graph_skips_its_body_only_in_replays_without_rows():
    state, graph = junk_state(torch.float32), torch.cuda.CUDAGraph()
    if not kernels.stages.conditional.available(state.pool.device):
        assert kernels.stages.conditional.driver.CUDA_VERSION < 13000
        pytest.skip("needs CUDA 13")
    before, body, after = torch.zeros(3, device="cuda")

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
