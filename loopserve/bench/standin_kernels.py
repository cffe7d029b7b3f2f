# mypy: allow-untyped-decorators
"""The operations of `standin_glue`, each as one kernel. None is compiled again for another number of rows."""

import triton
import triton.language as tl
from torch import Tensor

from loopserve.ops.triton.launch import Pointer, Value, launch

_PAIRS = 512  # pairs of adjacent columns that one program handles


@triton.jit
def _rms(x: Value, weight: Value, eps: Value, WIDTH: tl.constexpr) -> Value:
    return x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * weight


@triton.jit
def _add_norm(
    state: Pointer,
    branch: Pointer,
    branch_norm: Pointer,
    norm: Pointer,
    normed: Pointer,
    eps: Value,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    inside, at = columns < WIDTH, tl.program_id(0).to(tl.int64) * WIDTH + columns
    total = tl.load(state + at, inside, 0).to(tl.float32)
    added = tl.load(branch + at, inside, 0).to(tl.float32)
    weight = tl.load(norm + columns, inside, 0).to(tl.float32)
    if branch_norm is not None:
        added = _rms(added, tl.load(branch_norm + columns, inside, 0).to(tl.float32), eps, WIDTH)
    total += added
    tl.store(state + at, total, inside)
    tl.store(normed + at, _rms(total, weight, eps, WIDTH), inside)


def add_norm(state: Tensor, branch: Tensor, branch_norm: Tensor | None, norm: Tensor, eps: float) -> Tensor:
    (rows, width), normed = state.shape, state.new_empty(state.shape)
    block = triton.next_power_of_2(width)
    launch(_add_norm, (rows,), state, branch, branch_norm, norm, normed, eps, width, block, num_warps=8)
    return normed


@triton.jit
def _pairs(start: Pointer, columns: Value, inside: Value, PAIRS: tl.constexpr) -> Value:
    return tl.split(tl.reshape(tl.load(start + columns, inside, 0).to(tl.float32), (PAIRS, 2)))


@triton.jit(do_not_specialize=["count", "room"])
def _rotate(
    stacked: Pointer,
    cos_sin: Pointer,
    lengths: Pointer,
    kv: Pointer,
    query: Pointer,
    count: Value,
    room: Value,
    QUERY: tl.constexpr,
    KEY: tl.constexpr,
    HEAD: tl.constexpr,
    PAIRS: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0), tl.program_id(1) * 2 * PAIRS + tl.arange(0, 2 * PAIRS)
    sequence, inside, rotates = row // count, columns < QUERY + 2 * KEY, columns < QUERY + KEY
    position = tl.load(lengths + sequence) - count + row % count
    given = tl.load(stacked + row.to(tl.int64) * (QUERY + 2 * KEY) + columns, inside, 0).to(tl.float32)
    even, odd = tl.split(tl.reshape(given, (PAIRS, 2)))
    cos, sin = _pairs(cos_sin + position * HEAD, columns % HEAD, rotates, PAIRS)
    result = tl.where(rotates, tl.interleave(even * cos - odd * sin, even * sin + odd * cos), given)
    tl.store(query + row.to(tl.int64) * QUERY + columns, result, columns < QUERY)
    record = kv + (sequence.to(tl.int64) * room + position) * (2 * KEY)
    tl.store(record + (columns - QUERY), result, inside & (columns >= QUERY))


def rotate(stacked: Tensor, cos_sin: Tensor, lengths: Tensor, kv: Tensor) -> Tensor:
    (rows, width), (batch, room, _, kv_heads, head_dim) = stacked.shape, kv.shape
    query = stacked.new_empty(rows, width // head_dim - 2 * kv_heads, head_dim)
    grid, sizes = (rows, triton.cdiv(width, 2 * _PAIRS)), (query.shape[1] * head_dim, kv_heads * head_dim, head_dim)
    launch(_rotate, grid, stacked, cos_sin, lengths, kv, query, rows // batch, room, *sizes, _PAIRS)
    return query


@triton.jit
def _swiglu(both: Pointer, inner: Pointer, WIDTH: tl.constexpr, PAIRS: tl.constexpr) -> None:
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * PAIRS
    sources, columns = 2 * first + tl.arange(0, 2 * PAIRS), first + tl.arange(0, PAIRS)
    gate, up = _pairs(both + row * (2 * WIDTH), sources, sources < 2 * WIDTH, PAIRS)
    tl.store(inner + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, columns < WIDTH)


def swiglu(both: Tensor) -> Tensor:
    rows, width = len(both), both.shape[1] // 2
    inner = both.new_empty(rows, width)
    launch(_swiglu, (rows, triton.cdiv(width, 2 * _PAIRS)), both, inner, width, 2 * _PAIRS)
    return inner
