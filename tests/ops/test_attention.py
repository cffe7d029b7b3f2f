from dataclasses import replace

import pytest
import torch

from loopserve.ops import reference
from loopserve.ops.state import PROMPT_TILE, Bucket
from loopserve.ops.weights import Projection
from tests.ops.twins import (
    DEVICE,
    DTYPES,
    MARKS,
    TOLERANCE,
    compare,
    in_bucket,
    junk_batch,
    kernels,
    noise,
    put,
    same_bits,
)

pytestmark = [*MARKS, pytest.mark.usefixtures("each_kernel")]

REAL = {"num_heads": 16, "num_kv_heads": 16, "head_dim": 128}


def fill_tables(batch, lengths, first_record=1):
    """Scattered records of layer 1, for depth 2 of each slot. The rest of the pool stays NaN."""
    records = first_record + torch.randperm(len(batch.pool) - first_record, device=DEVICE)[: sum(lengths)]
    batch.pool[records, 1] = noise(len(records), *batch.pool.shape[2:], dtype=batch.pool.dtype)
    for slot, own in enumerate(records.split(lengths)):
        put(batch.table[slot, 2], own)


def set_rows(batch, decoding, chunks=()):
    """`decoding` lists (slot, position), and `chunks` lists (slot, start, stop)."""
    rows, starts, sizes = list(decoding), [], []
    for slot, start, stop in chunks:
        for first in range(start, stop, PROMPT_TILE):
            starts.append(len(rows) + first - start)
            sizes.append(min(PROMPT_TILE, stop - first))
        rows += [(slot, position) for position in range(start, stop)]
    slot, position = torch.tensor(rows).T
    put(batch.rows.position, position)
    put(batch.rows.plane, slot * batch.table.stride(0) + 2 * batch.table.stride(1))
    put(batch.rows.tile_start, starts)
    put(batch.rows.tile_rows, sizes)
    batch.counts.live.fill_(min(2, len(decoding)))
    batch.counts.stepped.fill_(len(decoding))
    batch.counts.computed.fill_(len(rows))
    batch.counts.tiles.fill_(len(starts))
    return len(rows)


def attend(ops, batch):
    ops.attend(batch, ops.plan_attention(batch), 1, 0.11)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("heads", [{}, {"num_heads": 2, "head_dim": 16}], ids=["grouped 24", "single 16"])
def test_decode_and_prompt_rows_in_one_batch(dtype, heads):
    lengths = [1, 64, 600, 150, 3]
    batch = junk_batch(dtype, slots=5, script_rows=100, positions=600, records=900, **heads)
    fill_tables(batch, lengths)
    count = set_rows(batch, [(0, 0), (1, 63), (1, -1), (2, 599), (2, 256)], [(3, 70, 150), (4, 0, 3)])
    batch.query[:count].normal_()
    compare(batch, lambda ops: attend(ops, in_bucket(batch, 1)))  # a grid too small, so programs must stride
    assert batch.attended[:count].isfinite().all(1).tolist() == [row != 2 for row in range(count)]
    assert not batch.parts.arrived.any()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "heads",
    [
        REAL,
        {"num_heads": 9, "num_kv_heads": 3, "head_dim": 64},
        {"num_heads": 16, "head_dim": 128},
        {"head_dim": 96},
        {"head_dim": 80},
        {"head_dim": 256},
    ],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_real_sizes(dtype, heads):
    lengths = [17, 256, 257, 4097, 9000, 1500]
    batch = junk_batch(dtype, slots=6, script_rows=1100, positions=9000, records=16000, **heads)
    fill_tables(batch, lengths)
    count = set_rows(batch, [(slot, length - 1) for slot, length in enumerate(lengths[:5])], [(5, 477, 1500)])
    batch.query[:count].normal_()
    compare(batch, lambda ops: attend(ops, batch))
    assert batch.attended[:count].isfinite().all()


@pytest.mark.gpu
def test_a_row_has_the_same_bits_in_any_batch_and_chunk():
    batch = junk_batch(torch.bfloat16, slots=2, script_rows=1000, positions=1000, records=2000, **REAL)
    fill_tables(batch, [1000, 1000])
    queries = noise(1000, 2048, dtype=torch.bfloat16)

    def run(start, stop, prompt):
        decoding = [(1, 700)] * 2 + ([] if prompt else [(0, position) for position in range(start, stop)])
        count = set_rows(batch, decoding, [(0, start, stop)] * prompt)
        batch.query[:2], batch.query[2:count] = 0, queries[start:stop]
        attend(kernels, in_bucket(batch, count))
        return batch.attended[2:count].clone()

    for prompt in (False, True):
        whole = run(0, 1000, prompt)
        assert whole.isfinite().all()
        for start, stop in ((0, 1), (999, 1000), (13, 140), (250, 777)):
            assert same_bits(run(start, stop, prompt), whole[start:stop])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "longest", "heads"),
    [
        *((*size, REAL) for size in ((4, 9000), (16, 3000), (64, 200), (64, 3000), (128, 20), (256, 900))),
        (64, 3000, {"num_heads": 32, "num_kv_heads": 8, "head_dim": 64}),
        (128, 3000, {"num_heads": 16, "num_kv_heads": 2, "head_dim": 128}),
        (32, 3000, {"num_heads": 15, "num_kv_heads": 15, "head_dim": 96}),
    ],
)
def test_a_row_has_the_same_bits_whichever_block_takes_it(rows, longest, heads):
    """From less than a task for each block to dozens, most of which are dealt as the blocks ask for them."""
    batch = junk_batch(torch.bfloat16, slots=rows, positions=longest, records=rows * longest, **heads)
    lengths = torch.randint(1, longest, (rows,)).tolist()
    fill_tables(batch, lengths)
    queries = noise(rows, batch.query.shape[1], dtype=torch.bfloat16)

    def run(slots, prompts=False):
        count = set_rows(batch, [(slot, lengths[slot] - 1) for slot in slots])
        batch.query[:count], batch.attended[:] = queries[slots], torch.nan
        attend(kernels, replace(batch, bucket=Bucket(count, prompts)))
        assert not batch.parts.dealt.any() and not batch.parts.arrived.any()
        return batch.attended[:count].clone()

    alone = torch.cat([run([slot]) for slot in range(rows)])
    assert alone.isfinite().all()
    for prompts in (False, False, True):
        assert same_bits(run(list(range(rows)), prompts), alone)


def test_the_product_is_told_of_the_records_that_attention_reads_after_its_first(monkeypatch):
    monkeypatch.setattr(kernels.attention, "card", lambda _: kernels.launch.Card(4, 0, False))
    batch = junk_batch(torch.float16, positions=600, records=900)
    fill_tables(batch, [9, 600, 40])
    set_rows(batch, [(0, 8), (1, 599), (1, -1), (2, 39)])
    kernels.plan_attention(batch)
    wanted = torch.full_like(batch.parts.upcoming, -1)  # four blocks start on two parts; a row's own record is new
    wanted[:343], wanted[512:551] = batch.table[1, 2, 256:599], batch.table[2, 2, :39]
    assert torch.equal(batch.parts.upcoming, wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("live", [0, 1])
def test_attention_reads_no_record_before_the_product_has_written_it(live):
    """A kernel starts while the one before it runs. Rebuilt rows attend to many new records, a live row to one."""
    batch = junk_batch(torch.bfloat16, positions=400, records=500, hidden_size=2048, **REAL)
    fill_tables(batch, [200, 200])
    count = set_rows(batch, [(0, position) for position in range(199 if live else 150, 200)], [(1, 190, 200)])
    batch.counts.live.fill_(live)
    put(batch.rows.record, batch.table.view(-1)[batch.rows.plane[:count] + batch.rows.position[:count]])
    batch.normed[:count].normal_()
    sized, weight = in_bucket(batch, 64), noise(6144, 2048, dtype=torch.bfloat16, scale=0.03)
    kernels.rotary(sized)
    kernels.plan_attention(sized)
    for _ in range(3):
        batch.pool[batch.rows.record[:count], 1] = batch.query[:count] = torch.nan
        torch.cuda._sleep(10**7)  # so that both kernels are queued before either starts
        kernels.project_qkv(sized, Projection(weight), 1)
        kernels.attend(sized, None, 1, 0.11)
        assert batch.attended[:count].isfinite().all()


@pytest.mark.gpu
def test_a_pool_past_two_billion_elements():
    batch = junk_batch(
        torch.bfloat16, positions=400, records=45000, num_layers=24, hidden_size=64, copies_kv=True, **REAL
    )
    beyond = 2**32 // batch.pool.stride(0) + 1
    fill_tables(batch, [400], first_record=beyond)
    count = set_rows(batch, [(0, 399)], [(0, 300, 360)])
    put(batch.rows.record, batch.table[0, 2, batch.rows.position[:count]])
    batch.normed[:count].normal_()
    weight = noise(6144, 64, dtype=torch.bfloat16, scale=0.2)
    before, results = batch.pool[beyond:, 1].clone(), []
    for ops in (reference, kernels):
        batch.pool[beyond:, 1] = before
        batch.attended.fill_(torch.nan)
        ops.rotary(batch)
        ops.project_qkv(batch, Projection(weight), 1)
        attend(ops, batch)
        results.append((batch.pool[batch.rows.record[:count], 1], batch.attended[:count].clone()))
    torch.testing.assert_close(results[1], results[0], rtol=0, atol=4 * TOLERANCE[torch.bfloat16])

    spare = beyond - 1
    for view, value in ((batch.rows.last, 1), (batch.rows.slot, 0), (batch.rows.depth, 2), (batch.slots.max_loops, 4)):
        view[0] = value
    batch.table[0, 3, 399] = spare
    kernels.copy_skipped(batch)
    assert same_bits(batch.pool[spare], batch.pool[batch.rows.record[0]])
    assert batch.pool[:spare, 1].isnan().all()
