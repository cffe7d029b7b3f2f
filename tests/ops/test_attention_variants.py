"""Attention with a sliding window, a gate, and prompts that attend both ways."""

from dataclasses import replace

import pytest
import torch

from loopserve.ops import QkvWeights
from loopserve.planning.shapes import SlidingShape
from tests.ops.test_attention import each_format, fill_page_tables, set_rows
from tests.ops.twins import (
    DEVICE,
    DTYPES,
    MARKS,
    as_int8,
    compare,
    in_bucket,
    junk_state,
    kernels,
    noise,
    put,
    same_bits,
)

pytestmark = [*MARKS, pytest.mark.usefixtures("each_kernel")]

DORY = {"num_heads": 16, "num_kv_heads": 4, "head_dim": 256}
HRM_TEXT = {"num_heads": 12, "num_kv_heads": 12, "head_dim": 128}
SLIDING_LAYER = 3  # the second of the second page


def sliding_state(dtype, window, lengths, **sizes):
    """Each record's second page is the one that `fill_page_tables` filled, and its first is junk."""
    sliding, records = SlidingShape(window=window, layers=2, sliding_pages=1), sum(lengths)
    sizes |= {"slots": len(lengths), "positions": max(lengths), "records": records, "num_layers": 4}
    state = junk_state(dtype, sliding=sliding, gates_attention=True, **sizes)
    fill_page_tables(state, lengths)
    ids = 1 + torch.randperm(sum(lengths), device=DEVICE).int()
    for slot, own in enumerate(ids.split(lengths)):
        state.record_pages[1, own] = state.page_table[slot, 2, : len(own)]
        put(state.page_table[slot, 2], own)
    state.rows.record.zero_()
    return state.for_sliding_layers()


def forget(state, slot, position):
    """Make junk of the pages that are out of this position's reach."""
    pages = state.record_pages[1, state.page_table[slot, 2, : max(0, position + 1 - state.sliding_window)]]
    (state.pool if state.pool_scales is None else state.pool_scales)[pages] = torch.nan


def attend(ops, state, layer=SLIDING_LAYER):
    ops.attend(state, ops.plan_attention(state), layer, 0.11)


@pytest.mark.parametrize(
    ("dtype", "window", "longest", "heads", "int8"),
    [
        (torch.float32, 300, 420, {}, False),
        (torch.float16, 5, 70, {}, True),
        *(
            pytest.param(torch.bfloat16, window, 9000, heads, int8, marks=pytest.mark.gpu)
            for window, heads in (
                (1024, DORY),
                (8500, DORY),
                (100, HRM_TEXT),
                (4096, {"head_dim": 192, "num_heads": 12}),
            )
            for int8 in (False, True)
        ),
    ],
)
def test_rows_read_their_window_and_nothing_before_it(dtype, window, longest, heads, int8):
    state = sliding_state(dtype, window, [3, longest, longest], int8=int8, **heads)
    decoding = [(0, 2), (1, -1), (1, longest - 1), (1, longest - 2), (1, longest - 3)]
    count = set_rows(state, decoding, [(2, longest - 66, longest), (0, 0, 3)])
    forget(state, 1, longest - 3)
    forget(state, 2, longest - 66)
    state.query[:count].normal_()
    compare(state, lambda ops: attend(ops, state), ignore=["counts.parts"])
    assert state.attended[:count].isfinite().all(1).tolist() == [row != 1 for row in range(count)]


@pytest.mark.gpu
@each_format
@pytest.mark.parametrize("window", [100, 700])
def test_a_window_is_invariant_to_the_batch_and_the_chunk(int8, window):
    state = sliding_state(torch.bfloat16, window, [1000], prefill_rows=1000, int8=int8, **DORY)
    queries = noise(1000, state.query.shape[1], dtype=torch.bfloat16)

    def run(start, stop, prompt):
        count = set_rows(state, [(0, at) for at in range(start, stop) if not prompt], [(0, start, stop)] * prompt)
        state.query[:count] = queries[start:stop]
        attend(kernels, in_bucket(state, count))
        return state.attended[:count].clone()

    for prompt in (False, True):
        whole = run(0, 1000, prompt)
        assert whole.isfinite().all()
        for start, stop in ((999, 1000), (300, 301), (13, 140), (250, 777)):
            assert same_bits(run(start, stop, prompt), whole[start:stop])


@pytest.mark.parametrize(
    ("dtype", "heads"), [(torch.float32, {}), pytest.param(torch.bfloat16, HRM_TEXT, marks=pytest.mark.gpu)]
)
def test_a_prompt_row_sees_its_whole_prompt_and_a_rebuilt_row_does_not(dtype, heads):
    state = junk_state(dtype, positions=100, gates_attention=True, prefix_lm=True, **heads)
    fill_page_tables(state, [75, 90])
    put(state.slots.prompt_length, [70, 90])
    count = set_rows(state, [(0, 70), (0, 71)], [(0, 0, 70), (1, 89, 90)])
    state.query[:count].normal_()
    compare(state, lambda ops: attend(ops, state, 1))
    both_ways = state.attended[:count].clone()
    attend(kernels, replace(state, prefix_lm=False), 1)
    changed = (both_ways != state.attended[:count]).any(1).tolist()
    assert changed == [False] * 2 + [True] * 69 + [False] * 2


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("normed", [False, True], ids=["plain", "with norms and gains"])
@each_format
def test_the_gate_is_not_rotated_and_new_kv_goes_to_its_page(dtype, normed, int8):
    state = in_bucket(sliding_state(dtype, 5, [9], int8=int8, head_dim=32), 16)
    count = set_rows(state, [(0, 3), (0, -1), (0, 8)])
    put(state.rows.record, [state.page_table[0, 2, 3], 0, state.page_table[0, 2, 8]])
    state.normed[:count].normal_()
    weight = noise(state.query.shape[1] + state.pool[0, 0].numel(), 40, dtype=dtype, scale=0.1)
    more = (noise(2, 32, dtype=dtype), 1e-5, noise(state.query.shape[1], dtype=dtype), 0.7) if normed else ()
    projection = QkvWeights(as_int8(weight) if int8 else weight, None, *more)

    def project(ops):
        ops.rotary(state)
        ops.plan_attention(state)
        ops.project_qkv(state, projection, SLIDING_LAYER)

    before = state.pool.clone()
    compare(state, project, ignore=["counts.parts", "new_kv", *["pool"] * int8])
    written = (before != state.pool).logical_and_(state.pool == state.pool).flatten(2).any(2).nonzero().tolist()
    assert written == sorted([page, 1] for page in (0, *state.record_pages[1, state.rows.record[[0, 2]]].tolist()))
