"""Gives a tick's decode rows to the positions of the draft windows. Tensors are indexed [slot, place in its window]."""

import triton
import triton.language as tl

from loopserve.ops.state import Counts, DecodePositions, Rows, Slots, TickReport
from loopserve.ops.triton.launch import Value

SLOTS = tl.constexpr(128)  # at a time


@triton.jit
def _first_place(chosen: Value) -> Value:
    return tl.min(tl.where(chosen, tl.arange(0, chosen.shape[1])[None, :], chosen.shape[1]), 1)[:, None]


@triton.jit
def _wanted_places(slots: Slots, decode: DecodePositions, slot: Value, count: Value, WIDTH: tl.constexpr) -> Value:
    """The positions that could use a row, and those that need one."""
    place = tl.arange(0, WIDTH)[None, :]
    hidden_row = slot * WIDTH + (tl.load(slots.position + slot, count > 0, 0) + place) % WIDTH
    depth, draft_pass = tl.load(decode.depth + hidden_row, place < count, 0), tl.load(slots.draft_pass + slot)
    looping = tl.load(decode.exited + hidden_row, place < count, 1) == 0
    shallow, parked = looping & (depth < draft_pass), looping & (depth == draft_pass)
    drafting = shallow & (depth == tl.max(tl.where(shallow, depth, -1), 1)[:, None])
    first_drafting = _first_place(drafting)
    is_released = (first_drafting == WIDTH) | (first_drafting - _first_place(parked) >= tl.load(slots.block + slot))
    runs = (looping & (depth > draft_pass)) | (parked & is_released) | drafting
    wanted = runs | (place < tl.minimum(_first_place(looping & ~runs), tl.maximum(count, 1)))
    return wanted, wanted & (place <= first_drafting)


@triton.jit
def _share_of(room: Value, wanted: Value) -> Value:
    """What each slot gets if they take the rows that they want in turn."""
    return tl.minimum(tl.maximum(room - tl.cumsum(wanted, 0) + wanted, 0), wanted)


@triton.jit
def give_out_rows(
    counts: Counts, rows: Rows, slots: Slots, decode: DecodePositions, report: TickReport, WIDTH: tl.constexpr
) -> Value:
    """Fill each row's `slot` and `places`, and its `position` with its place. Returns how many rows were given out.

    A slot that has stopped gets one row, for a place that is not open.
    """
    decoding, decode_seqs, place = tl.load(counts.decoding), tl.load(counts.decode_seqs), tl.arange(0, WIDTH)[None, :]
    most_open, all_needed, all_wanted = tl.where(tl.load(counts.drops_drafts) != 0, 1, WIDTH), 0, 0
    for start in range(0, decode_seqs, SLOTS):
        seq = start + tl.arange(0, SLOTS)
        inside = seq < decode_seqs
        slot = tl.load(rows.decode_slot + seq, inside, 0)
        count = tl.minimum(tl.load(slots.open_positions + slot, inside, 0), most_open)
        tl.store(slots.open_positions + slot, count, inside)
        wanted, needed = _wanted_places(slots, decode, slot[:, None], count[:, None], WIDTH)
        wanted, needed = (wanted & inside[:, None]).to(tl.int32), tl.sum((needed & inside[:, None]).to(tl.int32), 1)
        tl.store(rows.wanted_places + seq, tl.sum(wanted << place, 1), inside)
        tl.store(rows.needed_rows + seq, needed, inside)
        all_needed += tl.sum(needed)
        all_wanted += tl.sum(wanted)
    tl.store(report.needed_rows, all_needed)
    tl.store(report.optional_rows, all_wanted - all_needed)
    tl.debug_barrier()

    room, spare_room, given = decoding, decoding - all_needed, 0
    for start in range(0, decode_seqs, SLOTS):
        seq = start + tl.arange(0, SLOTS)
        inside = seq < decode_seqs
        wanted = tl.load(rows.wanted_places + seq, inside, 0)[:, None] >> place & 1
        needed = tl.load(rows.needed_rows + seq, inside, 0)
        optional = tl.sum(wanted, 1) - needed
        share, rank = _share_of(room, needed) + _share_of(spare_room, optional), tl.cumsum(wanted, 1) - 1
        has_row = (wanted != 0) & (rank < share[:, None])
        row = (given + tl.cumsum(share, 0) - share)[:, None] + rank
        places = tl.sum(has_row.to(tl.int32) << place, 1)[:, None]
        tl.store(rows.slot + row, tl.load(rows.decode_slot + seq, inside, 0)[:, None], has_row)
        tl.store(rows.position + row, place, has_row)
        tl.store(rows.places + row, tl.where(rank == 0, places, 0), has_row)
        room, spare_room, given = room - tl.sum(needed), spare_room - tl.sum(optional), given + tl.sum(share)
    tl.debug_barrier()
    return given
