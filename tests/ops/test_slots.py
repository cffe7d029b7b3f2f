import pytest
import torch

from loopserve.ops import reference
from loopserve.ops.state import PICK_WORDS, SCRATCH_RECORD, ExitRule
from loopserve.tasks import DROPPED, GOES_ON, GUESS, SAMPLE
from tests.ops.twins import DEVICE, MARKS, compare, junk_batch, kernels, put

pytestmark = MARKS


def random_tick(fronts, scripted, copies_kv, coda, width=1, wave=1):
    """Slots at mixed depths, some of them stopped, and scripted rows in one more slot."""
    live = fronts * width
    batch = junk_batch(
        torch.float32,
        slots=fronts + 2,
        wave=wave,
        script_rows=scripted,
        records=8 * live + 256,
        copies_kv=copies_kv,
        num_layers=1,
        outer_layers=int(coda),
    )
    slots, waves, rows, count = batch.slots, batch.waves, batch.rows, fronts + 1
    homes = count * wave
    max_loops = torch.randint(1, 5, (count,))
    left = (torch.rand(homes) < 0.2) * (coda or wave > 1)
    for view, values in (
        (slots.running, (torch.rand(count) < 0.8) * torch.randint(1, wave + 1, (count,))),
        (waves.token, torch.randint(3, (homes,))),
        (waves.guess, torch.randint(-1, 3, (homes,))),
        (waves.guessed_at, torch.randint(1, 4, (homes,))),
        (slots.position, torch.randint(10, 14, (count,))),
        (slots.max_loops, max_loops),
        (waves.depth, torch.randint(4, (homes,)) % max_loops.repeat_interleave(wave) + left),
        (slots.min_loops, torch.randint(1, 3, (count,))),
        (waves.survival, torch.rand(homes)),
        (slots.threshold, torch.rand(count) * 1.3),
        (waves.held, torch.randint(2, (homes,))),
        (waves.left, left),
        (slots.delay, torch.randint(2, (count,))),
        (slots.trace_end, torch.randint(8, 14, (count,))),
        (slots.last_position, torch.randint(13, 20, (count,))),
        (slots.stop_count, torch.randint(3, (count,))),
        (batch.stops, torch.randint(8, batch.stops[:count].shape)),
        (batch.trace, torch.randint(1, 5, batch.trace[:count].shape)),
        (rows.slot, torch.randperm(count)[:fronts].repeat(width)),
    ):
        put(view, values)
    records = torch.randperm(len(batch.pool) - 1, device=DEVICE).int() + 1
    batch.grants[:live] = records[: 4 * live].view(live, 4)[:, : batch.grants.shape[1]]
    running, place = rows.slot[:live], torch.arange(live, device=DEVICE) // fronts
    batch.table[running, :, slots.position[running] + place] = records[4 * live : 8 * live].view(live, 4)
    batch.table[count] = records[8 * live :].view(4, 64)
    batch.pool.normal_()

    script = slice(live, live + scripted)
    slots.max_loops[count], slots.stop_count[count], slots.last_position[count] = 4, 0, 50
    rows.slot[script], rows.position[script] = count, torch.arange(scripted, device=DEVICE)
    rows.depth[script], rows.last[script] = torch.randint(4, (scripted,)), torch.randint(2, (scripted,))
    rows.task[script] = torch.randint(2, (scripted,)) * 2
    rows.parked[script], rows.ends[script] = torch.randint(2, (scripted,)) * coda * (1 - rows.last[script].cpu()), 0
    rows.task[live + scripted - 1] = SAMPLE
    for view, value in zip(batch.counts, (live, live + scripted // 2, live + scripted), strict=False):
        view.fill_(value)
    batch.counts.fronts.fill_(fronts)
    return batch


@pytest.mark.parametrize("copies_kv", [False, True], ids=["alias", "copy"])
@pytest.mark.parametrize("live", [1, 7, 260])
@pytest.mark.parametrize(("rule", "coda"), [(ExitRule.HAZARD, False), (ExitRule.NONE, False), (ExitRule.CHANGE, True)])
def test_bookkeeping(live, copies_kv, rule, coda):
    batch = random_tick(live, 9, copies_kv, coda)
    compare(batch, lambda ops: ops.open_rows(batch))
    stopped = batch.slots.running[batch.rows.slot[:live]] == 0
    idle = (stopped | (batch.rows.parked[:live] != 0)).tolist()
    assert (batch.rows.record[:live] == SCRATCH_RECORD).tolist() == idle
    assert (batch.rows.home[:live] == len(batch.table)).tolist() == idle

    batch.gate[: live + 9].normal_()
    compare(batch, lambda ops: ops.decide(batch, rule))
    put(batch.report.token, torch.randint(8, (int(batch.report.picks),)))
    compare(batch, lambda ops: ops.advance(batch))
    if copies_kv:
        compare(batch, lambda ops: ops.copy_skipped(batch))


@pytest.mark.parametrize("copies_kv", [False, True], ids=["alias", "copy"])
@pytest.mark.parametrize(("fronts", "width", "wave"), [(32, 4, 4), (40, 2, 3), (40, 1, 4)])
def test_waves(fronts, width, wave, copies_kv):
    batch, live = random_tick(fronts, 9, copies_kv, False, width, wave), fronts * width
    compare(batch, lambda ops: ops.open_rows(batch))
    empty = batch.report.fates[:live] == DROPPED
    assert len(batch.rows.adjusted[:live].unique()) == live
    batch.gate[: live + 9].normal_()
    compare(batch, lambda ops: ops.decide(batch, ExitRule.HAZARD))
    assert (batch.rows.task[:live] == GUESS).any() == (width > 1)

    picked = batch.report.row[: int(batch.report.picks)].clamp(max=live - 1)
    followers = batch.rows.token[(picked + fronts) % live]
    put(batch.report.token, torch.where(torch.rand_like(followers.float()) < 0.7, followers, 5))
    compare(batch, lambda ops: ops.advance(batch))
    fates = batch.report.fates[:live].view(width, fronts)
    assert ((fates[1:] > GOES_ON) <= (fates[:-1] > GOES_ON)).all()
    assert ((fates[1:] == DROPPED) >= (fates[:-1] == DROPPED)).all()
    assert int(batch.slots.running[batch.rows.slot[:fronts]].max()) == width
    if width > 1:
        assert (fates[1] > GOES_ON).any(), "no wave gave two tokens"
        assert ((fates.flatten() == DROPPED) & ~empty).any(), "no guess failed"
    if copies_kv:
        compare(batch, lambda ops: ops.copy_skipped(batch))


@pytest.mark.parametrize(("waited", "scripted_end", "due"), [(0, 0, False), (30, 0, True), (0, 1, True)])
def test_parked_rows_end_once_they_have_waited_or_a_coda_runs_anyway(waited, scripted_end, due):
    batch = random_tick(30, 9, False, coda=True)
    batch.counts.waited.fill_(waited)
    batch.rows.ends[33], batch.gate[:] = scripted_end, 9
    kernels.open_rows(batch)
    compare(batch, lambda ops: ops.decide(batch, ExitRule.CHANGE))
    left = batch.rows.last[:30] | batch.rows.parked[:30]
    assert left.any()
    assert batch.rows.ends[:30].tolist() == (left * due).tolist()
    assert int(batch.counts.waited) == int(left.sum()) * (not due)


@pytest.mark.parametrize("count", [0, 5, 4500])
def test_messages(count):
    def host(*shape):
        return torch.full(shape, -1, dtype=torch.int32, pin_memory=DEVICE == "cuda")

    down, addresses, values = host(3, 9001), torch.randperm(5000)[:count], torch.randint(2**31, (count,))
    put(down[2], torch.cat([torch.tensor([count]), addresses, values]))
    outbox = torch.randint(2**31, (9 + 200 * PICK_WORDS,), dtype=torch.int32, device=DEVICE)
    outbox[0] = picks = min(count, 150)
    for ops in (reference, kernels):
        words = torch.full((5000,), -1, dtype=torch.int32, device=DEVICE)
        up, turn = host(3, len(outbox)), torch.tensor([2], dtype=torch.int32, device=DEVICE)
        ops.receive(down, turn, words)
        ops.send(outbox, 9, up, turn)
        assert int(turn) == 0
        assert words[addresses].tolist() == values.tolist()
        assert (words != -1).sum() == count
        assert (
            up[up != -1].tolist()
            == up[2, : 9 + picks * PICK_WORDS].tolist()
            == outbox[: 9 + picks * PICK_WORDS].tolist()
        )
