import pytest
import torch

from loopserve.ops.state import Stage
from tests.ops.twins import DEVICE, DTYPES, MARKS, compare, in_bucket, junk_batch, put

pytestmark = MARKS


@pytest.mark.parametrize("stage", Stage)
@pytest.mark.parametrize("stepped", [0, 5, 270])
def test_select(stage, stepped):
    batch = junk_batch(torch.float32, script_rows=300, outer_layers=2)
    rows, sizes = batch.rows, torch.tensor([3, 1, 7, 2, 4, 6])
    count, batch.table[:] = stepped + int(sizes.sum()), torch.randint(300, batch.table.shape)

    def by_tile(most, *of_tiles):
        return torch.cat([torch.randint(most, (stepped,)), torch.tensor(of_tiles).repeat_interleave(sizes)])

    position = torch.cat([torch.randint(-1, 8, (stepped,)), torch.arange(count - stepped)])
    put(rows.position, position)
    put(rows.depth, by_tile(3, 0, 2, 1, 0, 3, 3))
    put(rows.parked, by_tile(2, 0, 0, 0, 0, 0, 0))
    put(rows.ends, by_tile(2, 0, 0, 0, 0, 1, 1) * (position >= 0))
    for view in (rows.slot, rows.token, rows.home, rows.record, rows.plane):
        put(view, torch.randint(4, (count,)))
    put(rows.tile_start, stepped + sizes.cumsum(0) - sizes)
    put(rows.tile_rows, sizes)
    for view, value in ((batch.counts.stepped, stepped), (batch.counts.computed, count), (batch.counts.tiles, 6)):
        view.fill_(value)
    compare(batch, lambda ops: ops.select(batch, stage))
    assert int(batch.stage_counts.tiles) == (4 if stage == Stage.CORE else 2)


@pytest.mark.parametrize(
    ("dtype", "width"), [*((dtype, 40) for dtype in DTYPES), pytest.param(torch.bfloat16, 5280, marks=pytest.mark.gpu)]
)
def test_the_state_that_goes_round_the_loop(dtype, width):
    batch = in_bucket(junk_batch(dtype, outer_layers=2, hidden_size=width), 16)
    batch.counts.computed.fill_(9)
    put(batch.rows.position, torch.randint(5000, (9,)))
    for view in (batch.rows.home, batch.rows.twin):
        put(view, torch.randperm(30, device=DEVICE)[:9])
    batch.residual[:9].normal_()
    compare(batch, lambda ops: ops.start_state(batch, 0.6))
    compare(batch, lambda ops: ops.recall(batch))
    batch.residual[:9].normal_()
    compare(batch, lambda ops: ops.keep_state(batch))
    assert batch.recalled[:9].isfinite().all()
    assert (batch.gate > 0).sum() == 9
