from dataclasses import replace

import pytest
import torch

from loopserve.ops import QkvWeights, reference
from loopserve.ops.reference.int8 import quantize
from loopserve.ops.state import Bucket
from loopserve.ops.tiles import GpuInfo
from loopserve.planning.plan import PROMPT_TILE
from tests.ops.twins import (
    DEVICE,
    DTYPES,
    MARKS,
    TOLERANCE,
    compare,
    in_bucket,
    junk_state,
    kernels,
    noise,
    put,
    same_bits,
)

pytestmark = [*MARKS, pytest.mark.usefixtures("each_kernel")]

REAL = {"num_heads": 16, "num_kv_heads": 16, "head_dim": 128}
each_format = pytest.mark.parametrize("int8", [False, True], ids=["16 bits", "int8"])


def fill_page_tables(state, lengths, first_record=1):
    """Give depth 2 of each slot scattered records, with noise in layer 1. The rest of the pool stays NaN."""
    records = first_record + torch.randperm(len(state.pool) - first_record, device=DEVICE)[: sum(lengths)]
    kv = noise(len(records), *state.pool.shape[2:], dtype=state.query.dtype)
    if state.pool_scales is None:
        state.pool[records, 1] = kv
    else:
        state.pool[records, 1], state.pool_scales[records, 1] = quantize(kv * (0.2 + torch.rand_like(kv[..., :1])))
    for slot, own in enumerate(records.split(lengths)):
        put(state.page_table[slot, 2], own)


def set_rows(state, decoding, chunks=()):
    """`decoding` lists (slot, position), and `chunks` lists (slot, start, stop)."""
    rows, starts, sizes = list(decoding), [], []
    for slot, start, stop in chunks:
        for first in range(start, stop, PROMPT_TILE):
            starts.append(len(rows) + first - start)
            sizes.append(min(PROMPT_TILE, stop - first))
        rows += [(slot, position) for position in range(start, stop)]
    slot, position = torch.tensor(rows).T
    put(state.rows.position, position)
    put(state.rows.table_start, slot * state.page_table.stride(0) + 2 * state.page_table.stride(1))
    put(state.rows.tile_start, starts)
    put(state.rows.tile_rows, sizes)
    state.counts.decoding.fill_(min(2, len(decoding)))
    state.counts.prompt_start.fill_(len(decoding))
    state.counts.computed.fill_(len(rows))
    state.counts.tiles.fill_(len(starts))
    return len(rows)


def attend(ops, state):
    ops.attend(state, ops.plan_attention(state), 1, 0.11)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("heads", [{}, {"num_heads": 2, "head_dim": 16}], ids=["grouped 24", "single 16"])
@each_format
def test_decode_and_prompt_rows_in_one_batch(dtype, heads, int8):
    lengths = [1, 64, 600, 150, 3]
    state = junk_state(dtype, slots=5, prefill_rows=100, positions=600, records=900, int8=int8, **heads)
    fill_page_tables(state, lengths)
    count = set_rows(state, [(0, 0), (1, 63), (1, -1), (2, 599), (2, 256)], [(3, 70, 150), (4, 0, 3)])
    state.query[:count].normal_()
    compare(state, lambda ops: attend(ops, in_bucket(state, 1)))  # a grid too small, so programs must stride
    assert state.attended[:count].isfinite().all(1).tolist() == [row != 2 for row in range(count)]
    assert not state.parts.arrived.any()


def test_tiles_of_unread_rows_are_left_out():
    state = junk_state(DTYPES[-1], slots=3, positions=64, num_heads=2, head_dim=64)
    fill_page_tables(state, [9, 30, 20])
    count = set_rows(state, [(0, 8)], [(1, 10, 30), (2, 0, 20), (1, 0, 10)])
    state.query[:count].normal_()
    state.counts.read.fill_(21)
    compare(state, lambda ops: ops.attend(state.without_unread_rows(), ops.plan_attention(state), 1, 0.11))
    assert state.attended[:count].isfinite().all(1).tolist() == [row < 21 for row in range(count)]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "heads",
    [
        REAL,
        {"num_heads": 9, "num_kv_heads": 3, "head_dim": 64},
        {"num_heads": 16, "head_dim": 128},
        {"head_dim": 96},
        {"head_dim": 80},
        {"head_dim": 192},
        {"head_dim": 256},
    ],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@each_format
def test_real_sizes(dtype, heads, int8):
    lengths = [17, 256, 257, 4097, 9000, 1500]
    state = junk_state(dtype, slots=6, prefill_rows=1100, positions=9000, records=16000, int8=int8, **heads)
    fill_page_tables(state, lengths)
    count = set_rows(state, [(slot, length - 1) for slot, length in enumerate(lengths[:5])], [(5, 477, 1500)])
    state.query[:count].normal_()
    compare(state, lambda ops: attend(ops, state))
    assert state.attended[:count].isfinite().all()


@pytest.mark.gpu
@each_format
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_attention_is_invariant_to_the_batch_and_the_chunk(int8, head_dim):
    heads = {"num_heads": 2048 // head_dim, "num_kv_heads": 8, "head_dim": head_dim}
    state = junk_state(torch.bfloat16, slots=2, prefill_rows=1000, positions=1000, records=2000, int8=int8, **heads)
    fill_page_tables(state, [1000, 1000])
    queries = noise(1000, 2048, dtype=torch.bfloat16)

    def run(start, stop, prompt):
        decoding = [(1, 700)] * 2 + ([] if prompt else [(0, position) for position in range(start, stop)])
        count = set_rows(state, decoding, [(0, start, stop)] * prompt)
        state.query[:2], state.query[2:count] = 0, queries[start:stop]
        attend(kernels, in_bucket(state, count))
        return state.attended[2:count].clone()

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
@each_format
def test_a_row_has_the_same_bits_whichever_block_takes_it(rows, longest, heads, int8):
    """The cases range from less than one task for each block to dozens, most of which are scheduled dynamically."""
    state = junk_state(torch.bfloat16, slots=rows, positions=longest, records=rows * longest, int8=int8, **heads)
    lengths = torch.randint(1, longest, (rows,)).tolist()
    fill_page_tables(state, lengths)
    queries = noise(rows, state.query.shape[1], dtype=torch.bfloat16)

    def run(slots, prompts=False):
        count = set_rows(state, [(slot, lengths[slot] - 1) for slot in slots])
        state.query[:count], state.attended[:] = queries[slots], torch.nan
        attend(kernels, replace(state, bucket=Bucket(count, prompts)))
        assert not state.parts.dealt.any() and not state.parts.arrived.any()
        return state.attended[:count].clone()

    alone = torch.cat([run([slot]) for slot in range(rows)])
    assert alone.isfinite().all()
    for prompts in (False, False, True):
        assert same_bits(run(list(range(rows)), prompts), alone)


def test_the_prefetch_list_has_the_records_after_attentions_first_parts(monkeypatch):
    monkeypatch.setattr(kernels.attention, "gpu_info", lambda _: GpuInfo(4, 0, False))
    state = junk_state(torch.float16, positions=600, records=900)
    fill_page_tables(state, [9, 600, 40])
    set_rows(state, [(0, 8), (1, 599), (1, -1), (2, 39)])
    kernels.plan_attention(state)
    wanted = torch.full_like(state.parts.upcoming, -1)  # four blocks start on two parts; a row's own record is new
    wanted[:343], wanted[512:551] = state.page_table[1, 2, 256:599], state.page_table[2, 2, :39]
    assert torch.equal(state.parts.upcoming, wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("decoding", [0, 1])
@each_format
def test_attention_reads_no_record_before_the_qkv_gemm_has_written_it(decoding, int8):
    """With PDL, attention starts while the GEMM runs. Rebuilt rows read many new records, and a decode row one."""
    state = junk_state(torch.bfloat16, positions=400, records=500, hidden_size=2048, int8=int8, **REAL)
    fill_page_tables(state, [200, 200])
    count = set_rows(state, [(0, position) for position in range(199 if decoding else 150, 200)], [(1, 190, 200)])
    state.counts.decoding.fill_(decoding)
    put(state.rows.record, state.page_table.view(-1)[state.rows.table_start[:count] + state.rows.position[:count]])
    state.normed[:count].normal_()
    sized, weight = in_bucket(state, 64), noise(6144, 2048, dtype=torch.bfloat16, scale=0.03)
    kernels.rotary(sized)
    kernels.plan_attention(sized)
    for _ in range(3):
        (state.pool_scales if int8 else state.pool)[state.rows.record[:count], 1] = state.query[:count] = torch.nan
        torch.cuda._sleep(10**7)  # so that both kernels are queued before either starts
        kernels.project_qkv(sized, QkvWeights(weight), 1)
        kernels.attend(sized, None, 1, 0.11)
        assert state.attended[:count].isfinite().all()


@pytest.mark.gpu
def test_a_pool_past_two_billion_elements():
    state = junk_state(
        torch.bfloat16, positions=400, records=45000, num_layers=24, hidden_size=64, copies_kv=True, **REAL
    )
    beyond = 2**32 // state.pool.stride(0) + 1
    fill_page_tables(state, [400], first_record=beyond)
    count = set_rows(state, [(0, 399)], [(0, 300, 360)])
    put(state.rows.record, state.page_table[0, 2, state.rows.position[:count]])
    state.normed[:count].normal_()
    weight = noise(6144, 64, dtype=torch.bfloat16, scale=0.2)
    before, results = state.pool[beyond:, 1].clone(), []
    for ops in (reference, kernels):
        state.pool[beyond:, 1] = before
        state.attended.fill_(torch.nan)
        ops.rotary(state)
        ops.project_qkv(state, QkvWeights(weight), 1)
        attend(ops, state)
        results.append((state.pool[state.rows.record[:count], 1], state.attended[:count].clone()))
    torch.testing.assert_close(results[1], results[0], rtol=0, atol=4 * TOLERANCE[torch.bfloat16])

    spare = beyond - 1
    for view, value in ((state.rows.last, 1), (state.rows.slot, 0), (state.rows.depth, 2), (state.slots.max_loops, 4)):
        view[0] = value
    state.page_table[0, 3, 399] = spare
    kernels.copy_skipped(state)
    assert same_bits(state.pool[spare], state.pool[state.rows.record[0]])
    assert state.pool[:spare, 1].isnan().all()
