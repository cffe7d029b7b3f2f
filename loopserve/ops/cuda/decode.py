"""Launches decode.cu. Neither the number of blocks nor the number of pipeline stages changes a result."""

import math
from functools import cache

import torch

from loopserve.ops import limits
from loopserve.ops.cuda import build
from loopserve.ops.cuda.launch import FEW_ROWS, HALF_SMEM, Kernel, launch
from loopserve.ops.state import DeviceState, LayerKV
from loopserve.ops.tiles import GpuInfo

_COLUMNS = 32  # query heads that attend to a part together, from one row or from several that share it
_MAX_STAGES = 8
_MAX_HALF_SMEM = 113 * 1024 - 128  # the most that fits beside OVER_HALF_SMEM
_HALF_SMEM_HEAD = 128  # a block for wider heads has a multiprocessor to itself
_OTHER_BYTES = 128  # of shared memory, for the queue of tasks and the barriers outside the ring


def most_members(rows: int, group: int) -> int:
    """How many rows can share one task, if each has `group` query heads for a KV head."""
    return min(rows, _COLUMNS // group)


@cache
def _kernel(
    dtype: torch.dtype,
    int8: bool,
    head: int,
    heads: int,
    kv_heads: int,
    record_bytes: int,
    row_parts: int,
    scale: float,
    rows: int,
    gpu: GpuInfo,
    waits: build.Waits,
    **variant: int,
) -> Kernel:
    is_wide = head > _HALF_SMEM_HEAD
    fits_twice = gpu.has_wgmma and not is_wide  # it takes registers that move between warps
    max_blocks = gpu.multiprocessors * (2 if fits_twice else 1)
    min_blocks = gpu.multiprocessors if rows <= FEW_ROWS else max_blocks  # which leaves room for a GEMM
    blocks = max_blocks if rows * kv_heads > max_blocks else min_blocks
    members = most_members(rows, heads // kv_heads)
    position = (2 if int8 else 4) * head
    stage = 64 * (position + -position % 128 + (16 if int8 else 0)) + 64
    fixed = 16 * min(8, members * heads // kv_heads) * (head + 4) + _OTHER_BYTES
    stages = min(((_MAX_HALF_SMEM if fits_twice else gpu.shared_bytes) - fixed) // stage, _MAX_STAGES)
    if min_blocks > gpu.multiprocessors:  # more in flight would only lengthen the wait for the last tasks
        stages = max(2, -(-2 * stages // 3))
    mergers = min(heads // kv_heads, 2 if not gpu.has_wgmma else 4 if is_wide else 3)
    threads = (512 if is_wide else 384) if gpu.has_wgmma else 32 * (9 + mergers)
    constants: build.Constants = {
        "THREADS": threads,
        "FLOAT": build.FLOATS[dtype],
        "INT8": int(int8),
        "HEAD": head,
        "HEADS": heads,
        "KV_HEADS": kv_heads,
        "RECORD_BYTES": record_bytes,
        "ROW_PARTS": row_parts,
        "MEMBERS": members,
        "SCALE": f"float({scale * math.log2(math.e)!r})",
        "MAX_PARTS": limits.MAX_PARTS,
        "MIN_SPAN": limits.MIN_SPAN,
        "STAGES": stages,
        "MIN_BLOCKS": min_blocks,
        "MERGERS": mergers,
        **variant,
    }
    shared = max(HALF_SMEM if gpu.has_wgmma else 0, fixed + stages * stage)
    source = build.source(gpu, constants, "decode_tasks.cuh", "decode.cu", waits=waits)
    return Kernel("decode", gpu, source, blocks, threads, shared)


def supports(state: DeviceState) -> bool:
    kv_heads, head = state.pool.shape[3:]
    fits = head % 16 == 0 and head <= 256 and state.attended.shape[1] <= 8 * kv_heads * head
    return state.query.dtype in build.FLOATS and fits


def run(state: DeviceState, layer: LayerKV, scale: float, extent: int, gpu: GpuInfo, waits: build.Waits) -> None:
    pool, parts, (kv_heads, head) = state.pool, state.parts, state.pool.shape[3:]
    sizes = head, state.attended.shape[1] // head, kv_heads, pool.stride(0) * pool.element_size(), len(parts.members)
    bias, sinks = state.relative.bias, state.relative.sinks
    kernel = _kernel(
        state.query.dtype,
        layer.scales is not None,
        *sizes,
        scale,
        state.bucket.rows,
        gpu,
        waits,
        PAGED=int(layer.record_pages is not None),
        GATED=int(state.query.shape[1] > state.attended.shape[1]),
        DRAFT_WIDTH=state.draft_width,
        EXTENT=extent,
        BIAS_PITCH=bias.shape[2],
        SINK_PITCH=state.relative.query_side.shape[1],
    )
    counts = state.counts.parts, state.counts.decoding
    listed = parts.row, parts.order, parts.length, parts.table_start, parts.size, parts.first_member
    tables = parts.members, state.rows.position, state.page_table, layer.record_pages
    split_kv = parts.output, parts.weight, parts.arrived, parts.dealt
    launch(kernel, [*counts, *listed, *tables, layer.pool, state.query, state.attended, *split_kv, bias, sinks])
