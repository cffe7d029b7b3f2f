"""Rows that have the same records in a part attend to it together, and get the bits that they would get alone."""

import random
from collections import Counter
from dataclasses import replace

import pytest
import torch

from loopserve.ops.limits import MAX_PARTS, MIN_SPAN
from loopserve.ops.state import Bucket
from loopserve.ops.tiles import GpuInfo
from tests.ops.test_attention import REAL, attend, each_format, fill_page_tables, set_rows
from tests.ops.twins import MARKS, compare, junk_state, kernels, noise, put, same_bits

pytestmark = MARKS


def span_of(length):
    span = MIN_SPAN
    while span * MAX_PARTS < length:
        span *= 2
    return span


def listed(state):
    """Each entry of the work list, as its order and its rows."""
    parts, members = state.parts, state.parts.members.view(-1).tolist()
    fields = (
        view[: int(state.counts.parts)].tolist() for view in (parts.row, parts.order, parts.size, parts.first_member)
    )
    return [
        (order, members[at : at + size] if size > 1 else [row]) for row, order, size, at in zip(*fields, strict=True)
    ]


def share(state, prefixes):
    """Each (slot, other, length) gives `slot` the first records of `other`."""
    for slot, other, length in prefixes:
        state.page_table[slot, 2, :length] = state.page_table[other, 2, :length]


@pytest.mark.parametrize("seed", range(3))
def test_the_list_has_each_part_of_each_row_once_and_shares_all_that_it_can(seed):
    draw, slots, positions = random.Random(seed), 12, [1500, 9000][seed % 2]
    state = junk_state(torch.float16, slots=slots, prefill_rows=140, positions=positions, head_dim=2)
    table = torch.arange(state.page_table.numel(), dtype=torch.int32).view(state.page_table.shape)
    for slot in range(1, slots):  # a tree of prefixes
        length = draw.choice([255, 256, 512, draw.randrange(positions), positions])
        table[slot, :, :length] = table[draw.randrange(slot), :, :length]
    table[0, 3, 511] = table[0, 2, 511]  # an alias: the same record at another depth, after other records
    state.page_table.copy_(table)
    edges = [-1, 255, 256, 512, min(8191, positions - 1), min(8192, positions - 1)]
    rows = [
        (draw.randrange(slots), draw.randrange(2, 4), draw.choice([*edges, *draw.choices(range(positions), k=9)]))
        for _ in range(150)
    ]
    rows.sort(key=lambda row: row[2])
    slot, depth, position = torch.tensor(rows).T
    put(state.rows.position, position)
    put(state.rows.table_start, slot * table.stride(0) + depth * table.stride(1))
    state.counts.prompt_start.fill_(len(rows))
    members = draw.choice([2, 5, 32])
    kernels.parts.list_parts(replace(state, bucket=Bucket(64, False)), members, GpuInfo(4, 0, False))

    def content(row, order):
        slot, depth, position = rows[row]
        start, stop = (span_of(position + 1) * bound for bound in (order, order + 1))
        return (
            (depth, *table[slot, depth, start:stop].tolist()) if stop <= position else (slot, depth, start, stop, None)
        )

    wanted = [(row, order) for row, (*_, last) in enumerate(rows) for order in range(last // span_of(last + 1) + 1)]
    found = listed(state)
    assert sorted((row, order) for order, own in found for row in own) == wanted
    assert all(len({content(row, order) for row in own}) == 1 and len(own) <= members for order, own in found)
    readers = Counter(content(*part) for part in wanted)
    assert len(found) == sum(-(-count // members) for count in readers.values()) < len(wanted)
    assert state.parts.row[: len(found)].tolist() == [own[-1] for _, own in found]
    assert not state.parts.shared.any()


@pytest.mark.usefixtures("each_kernel")
@each_format
def test_shared_parts_match_the_reference(int8):
    lengths = [530, 520, 300, 513, 257, 600]
    state = junk_state(torch.float16, slots=6, positions=600, records=2800, head_dim=16, int8=int8)
    fill_page_tables(state, lengths)
    share(state, [(1, 0, 515), (2, 0, 260), (3, 0, 512), (4, 0, 256)])
    count = set_rows(state, [(slot, length - 1) for slot, length in enumerate(lengths)])
    state.query[:count].normal_()
    compare(state, lambda ops: attend(ops, state))
    assert sorted(entry for entry in listed(state) if len(entry[1]) > 1) == [(0, [0, 1, 2, 3, 4]), (1, [0, 1, 3])]
    assert state.attended[:count].isfinite().all()
    assert not state.parts.arrived.any()


@pytest.mark.gpu
@pytest.mark.usefixtures("each_kernel")
@each_format
@pytest.mark.parametrize(
    ("rows", "prefix", "heads", "dtype"),
    [
        (3, 600, REAL, torch.bfloat16),
        (100, 1100, REAL, torch.bfloat16),
        (45, 1100, REAL, torch.float16),
        (13, 17000, {"num_heads": 4, "num_kv_heads": 4, "head_dim": 96}, torch.bfloat16),
        (40, 8000, {"num_heads": 12, "num_kv_heads": 2, "head_dim": 128}, torch.bfloat16),
        (70, 1100, {"num_heads": 9, "num_kv_heads": 3, "head_dim": 64}, torch.bfloat16),
        (20, 1100, {"num_heads": 16, "num_kv_heads": 2, "head_dim": 80}, torch.bfloat16),
        (20, 1100, {}, torch.float32),
    ],
)
def test_a_row_has_the_same_bits_whether_it_shares_or_not(rows, prefix, heads, dtype, int8):
    draw = random.Random(rows)
    lengths = [prefix + draw.randrange(1, 700) for _ in range(rows)]
    state = junk_state(dtype, slots=rows, positions=max(lengths), records=sum(lengths), int8=int8, **heads)
    fill_page_tables(state, lengths)
    share(state, [(slot, 0, draw.choice([prefix, prefix, prefix // 2, 300])) for slot in range(1, rows)])
    share(state, [(slot, slot - 1, min(lengths[slot - 1 : slot + 1]) - 1) for slot in range(2, rows, 3)])
    queries = noise(rows, state.query.shape[1], dtype=dtype)

    def run(slots, prompts=False):
        count = set_rows(state, [(slot, lengths[slot] - 1) for slot in slots])
        state.query[:count], state.attended[:], state.parts.output[:] = queries[slots], torch.nan, torch.nan
        attend(kernels, replace(state, bucket=Bucket(count, prompts)))
        assert not state.parts.dealt.any() and not state.parts.arrived.any()
        return state.attended[:count].clone()

    alone = torch.cat([run([slot]) for slot in range(rows)])
    assert alone.isfinite().all()
    for prompts in (False, False, True):
        order = draw.sample(range(rows), rows)
        assert same_bits(run(order, prompts), alone[order])
        assert len(listed(state)) < sum(len(own) for _, own in listed(state))
    compare(state, lambda ops: attend(ops, state))


def blocks_of_rows(state, ends, size):
    """Each slot's last positions, with a gap where one has exited."""
    fill_page_tables(state, ends)
    return [(slot, at) for slot, end in enumerate(ends) for at in range(max(end - size, 0), end) if at != end - 3]


@pytest.mark.usefixtures("each_kernel")
@each_format
def test_a_block_shares_the_part_in_which_it_ends(int8):
    state = junk_state(torch.float16, positions=300, records=700, head_dim=16, int8=int8, window=8)
    count = set_rows(state, blocks_of_rows(state, [18, 259, 290], 5))
    state.query[:count].normal_()
    compare(state, lambda ops: attend(ops, state))
    last, others = [8, 9, 10, 11], [(0, [0, 1, 2, 3]), (0, [4, 5]), (0, [6, 7]), (1, [6, 7])]
    assert sorted(listed(state)) == sorted([*others, (0, last), (1, last)])


@pytest.mark.gpu
@pytest.mark.usefixtures("each_kernel")
@each_format
@pytest.mark.parametrize("size", [2, 5, 16])
@pytest.mark.parametrize(
    "heads",
    [
        REAL,
        {"num_heads": 12, "num_kv_heads": 2, "head_dim": 128},
        {"num_heads": 9, "num_kv_heads": 3, "head_dim": 64},
        {"num_heads": 8, "num_kv_heads": 2, "head_dim": 256, "gates_attention": True},
    ],
)
def test_a_row_has_the_same_bits_in_a_block_as_alone(heads, size, int8):
    ends = [1, 3, 17, 20, 35, 50, 66, 130, 200, 256, 258, 275, 515, 700, 8195, 9000]
    state = junk_state(torch.bfloat16, slots=16, positions=9000, records=sum(ends), int8=int8, window=16, **heads)
    rows = blocks_of_rows(state, ends, size)
    queries = noise(len(rows), state.query.shape[1], dtype=torch.bfloat16, scale=2)

    def run(chosen, prompts=False):
        count = set_rows(state, rows[chosen])
        state.query[:count], state.attended[:], state.parts.output[:] = queries[chosen], torch.nan, torch.nan
        attend(kernels, replace(state, bucket=Bucket(count, prompts)))
        assert not state.parts.dealt.any() and not state.parts.arrived.any()
        return state.attended[:count].clone()

    alone = torch.cat([run(slice(row, row + 1)) for row in range(len(rows))])
    assert alone.isfinite().all()
    assert same_bits(run(slice(None)), alone) and same_bits(run(slice(None), prompts=True), alone)
    assert len(listed(state)) < 0.6 * sum(len(own) for _, own in listed(state))
    compare(state, lambda ops: attend(ops, state))
