"""A sum across ranks has one order: a rank's own partial sums first, then the ranks."""

from dataclasses import replace
from functools import reduce

import pytest
import torch

from loopserve.ops import reference, tiles
from loopserve.ops.state import Bucket
from loopserve.ops.triton import branch_sums
from loopserve.planning.shapes import Capacity, ModelShape
from tests.ops.allocation import allocate_state, masks_for
from tests.ops.twins import DEVICE, ON_GPU, kernels

WIDTH, COUNT, CARD = 1100, 3, tiles.GpuInfo(132, 227 * 1024, False)

pytestmark = [pytest.mark.gpu] if ON_GPU else []


def junk(shape, dtype):
    return torch.full(shape, torch.nan if dtype.is_floating_point else 255, dtype=dtype, device=DEVICE)


@pytest.mark.parametrize(("ops", "rows"), [(reference, 4), (kernels, 4), (kernels, 192)])
def test_partial_sums_and_ranks_are_added_in_order(monkeypatch, ops, rows):
    monkeypatch.setattr(branch_sums, "gpu_info", lambda _: CARD)
    heads = {"num_heads": 1, "num_kv_heads": 1, "head_dim": 2}
    shape = ModelShape(
        vocab_size=2, hidden_size=WIDTH, intermediate_size=2, num_layers=1, max_positions=8, num_loops=1, **heads
    )
    capacity = Capacity(slots=1, positions=8, loops=1, prefill_rows=200, records=1, copies_kv=False)
    workspace, pool = allocate_state(junk, shape, capacity, torch.float32)
    state = workspace.device_state(pool, masks_for(workspace))
    state = replace(state, bucket=Bucket(rows, prompts=False))
    state.counts.computed.fill_(COUNT)
    partials = state.branch[: 1 if ops is reference else tiles.for_branch(rows, WIDTH, CARD).parallel]
    partials[:, :COUNT].normal_()

    terms = junk((4, rows, WIDTH), torch.float32)
    terms[1:, :COUNT].normal_()
    ops.export_branch(state, terms[0])
    assert torch.equal(terms[0, :COUNT], reduce(torch.add, partials[:, :COUNT]))
    ops.import_branch(state, terms)
    joined = reduce(torch.add, partials[:, :COUNT])
    assert torch.equal(joined, reduce(torch.add, terms[:, :COUNT]))
    assert not torch.equal(joined, reduce(torch.add, terms[:, :COUNT].flip(0)))
    ops.import_branch(state, terms[:0])
    assert not partials[:, :COUNT].any()
    assert state.branch[:, COUNT:].isnan().all() and terms[0, COUNT:].isnan().all()
