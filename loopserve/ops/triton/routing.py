"""The router of a mixture of experts, and the sorting of rows by expert, which also writes the GEMMs' work list."""

import triton
import triton.language as tl
from torch import Tensor

from loopserve.ops import limits
from loopserve.ops.state import DeviceState, ExpertBuffers, Routing
from loopserve.ops.triton.grouped_gemm import tile_height
from loopserve.ops.triton.launch import Pointer, Value, gpu_info, launch, let_next_start, wait_for_previous
from loopserve.ops.triton.narrow_gemm import narrow_gemm

ROWS = tl.constexpr(limits.ROUTED_ROWS)
LOWEST = tl.constexpr(-3e38)  # the key of an expert whose score is NaN
NEVER = tl.constexpr(1 - 2**31)  # as an integer, below every key


@triton.jit
def _as_integers(keys: Value) -> Value:
    """In the same order, with NaN last. A warp finds the largest integer in one instruction."""
    bits = tl.where(keys > LOWEST, keys, LOWEST).to(tl.int32, bitcast=True)
    return tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


@triton.jit
def _choose(keys: Value, expert: Value, TOP_K: tl.constexpr) -> Value:
    """Where each expert comes in its row's choice, or -1."""
    choice = tl.full(keys.shape, -1, tl.int32)
    for index in tl.static_range(TOP_K):
        is_best = keys == tl.max(keys, 1)[:, None]
        is_chosen = expert == tl.min(tl.where(is_best, expert, keys.shape[1]), 1)[:, None]
        choice, keys = tl.where(is_chosen, index, choice), tl.where(is_chosen, NEVER, keys)
    return choice


@triton.jit
def _count_choices(block_counts: Pointer, rows: Value, EXPERTS: tl.constexpr, WIDTH: tl.constexpr) -> Value:
    """How many rows chose each expert: in the blocks before this one, and in all."""
    expert, blocks = tl.arange(0, WIDTH)[None, :], tl.cdiv(rows, ROWS)
    before, total = tl.zeros((WIDTH,), tl.int32), tl.zeros((WIDTH,), tl.int32)
    for first in range(0, blocks, ROWS):
        block = first + tl.arange(0, ROWS)[:, None]
        counts = tl.load(block_counts + block * EXPERTS + expert, (block < blocks) & (expert < EXPERTS), 0)
        before += tl.sum(tl.where(block < tl.program_id(0), counts, 0), 0)
        total += tl.sum(counts, 0)
    return before, total


@triton.jit
def _sort_rows(
    experts: ExpertBuffers,
    routing: Routing,
    row: Value,
    choice: Value,
    before: Value,
    total: Value,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> None:
    """Give each choice its sorted row. One that is the first of a tile also enters that tile in the work list."""
    expert, is_chosen, tiles = tl.arange(0, choice.shape[1]), choice >= 0, (total + (HEIGHT - 1)) // HEIGHT
    rank = before[None, :] + tl.cumsum(is_chosen.to(tl.int32), 0) - 1
    place = (tl.cumsum(total, 0) - total)[None, :] + rank
    tl.store(experts.places + row * TOP_K + choice, place, is_chosen)
    tl.store(experts.sources + place, tl.broadcast_to(row, choice.shape), is_chosen)
    tile, is_first = (tl.cumsum(tiles, 0) - tiles)[None, :] + rank // HEIGHT, is_chosen & (rank % HEIGHT == 0)
    tl.store(routing.tile_expert + tile, tl.broadcast_to(expert[None, :], choice.shape), is_first)
    tl.store(routing.tile_start + tile, place, is_first)
    tl.store(routing.tile_rows + tile, tl.minimum(total[None, :] - rank, HEIGHT), is_first)
    all_tiles = tl.sum(tiles)
    if tl.program_id(0) == 0:
        tl.store(experts.counts + expert, total, expert < EXPERTS)
        tl.store(routing.tiles, all_tiles)


@triton.jit
def _route(
    count: Pointer,
    bias: Pointer,
    experts: ExpertBuffers,
    routing: Routing,
    CHOOSES: tl.constexpr,
    SORTS: tl.constexpr,
    SPANS: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    HEIGHT: tl.constexpr,
    BLOCK: tl.constexpr,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Sorting needs the choices of all blocks of rows, so one launch does both only if there is one block."""
    let_next_start(PDL)
    rows, block, takes_turns = tl.load(count), tl.program_id(0), tl.load(experts.takes_turns) != 0
    row, expert = block * BLOCK + tl.arange(0, BLOCK)[:, None], tl.arange(0, WIDTH)[None, :]
    at, inside = row * EXPERTS + expert, (row < rows) & (expert < EXPERTS)
    wait_for_previous(PDL)
    if CHOOSES:
        first_span = routing.logits + row * (SPANS * EXPERTS) + expert
        logits = tl.load(first_span, inside, 0.0)
        for span in tl.static_range(1, SPANS):
            logits += tl.load(first_span + span * EXPERTS, inside, 0.0)
        scores = tl.sigmoid(logits)
        keys = scores
        if bias is not None:
            keys += tl.load(bias + expert, expert < EXPERTS, 0.0)
        turn = (expert + EXPERTS - row * TOP_K % EXPERTS) % EXPERTS
        keys = tl.where(expert < EXPERTS, tl.where(takes_turns, -turn, _as_integers(keys)), NEVER)
        choice = tl.where(inside, _choose(keys, expert, TOP_K), -1)
        tl.store(experts.scores + row * TOP_K + choice, scores, choice >= 0)
        before, total = tl.zeros((WIDTH,), tl.int32), tl.sum((choice >= 0).to(tl.int32), 0)
    else:
        choice = tl.load(routing.choices + at, inside, -1)
        before, total = _count_choices(routing.block_counts, rows, EXPERTS, WIDTH)
    if SORTS:
        _sort_rows(experts, routing, row, choice, before, total, EXPERTS, TOP_K, HEIGHT)
        field, reads = tl.arange(0, 2), tl.sum((total > 0).to(tl.int32))
        if block == 0:
            tl.atomic_add(experts.usage + 2 * rows - 2 + field, tl.where(field == 0, 1, reads), rows > 0, sem="relaxed")
    else:
        tl.store(routing.choices + at, choice, inside)
        tl.store(routing.block_counts + block * EXPERTS + expert, total[None, :], expert < EXPERTS)


def route_rows(state: DeviceState, router: Tensor, bias: Tensor | None) -> None:
    count, rows, logits = len(router), state.bucket.rows, state.routing.logits
    narrow_gemm(state, state.normed[None], router[None], logits[None], limits.ROUTER_SPAN)
    blocks, block = triton.cdiv(rows, limits.ROUTED_ROWS), min(triton.next_power_of_2(rows), limits.ROUTED_ROWS)
    for chooses, sorts in [(True, True)] if blocks == 1 else [(True, False), (False, True)]:
        launch(
            _route,
            (blocks,),
            state.counts.computed,
            bias,
            state.experts,
            state.routing,
            CHOOSES=chooses,
            SORTS=sorts,
            SPANS=logits.shape[1],
            EXPERTS=count,
            TOP_K=state.experts.scores.shape[1],
            HEIGHT=tile_height(state) if sorts else 0,
            BLOCK=block,
            WIDTH=triton.next_power_of_2(count),
            PDL=gpu_info(router.device).hopper,
            num_warps=min(block, 16),
        )
