"""Launches decode.cu. Neither the number of blocks nor the number of pipeline stages changes a result."""

import math
from functools import cache

import torch

from loopserve.ops import limits
from loopserve.ops.cuda import build
from loopserve.ops.cuda.launch import FEW_ROWS, HALF_SMEM, OVER_HALF_SMEM, Kernel, launch
from loopserve.ops.state import Bucket, DeviceState, LayerKV
from loopserve.ops.tiles import GpuInfo

# The registers that a thread of prompt attention may use beside one block of this kernel. A quarter of a multiprocessor
# has 512 for each lane, of which three of this kernel's warps take 240.
SPARE_REGISTERS = 248

_COLUMNS = 32  # query heads that attend to a part together, from one row or from several that share it
_MAX_STAGES = 8
_MAX_HALF_SMEM = 113 * 1024  # the most that fits a multiprocessor twice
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
    bucket: Bucket,
    gpu: GpuInfo,
    paged: bool = False,
    gated: bool = False,
    draft_width: int = 1,
) -> Kernel:
    # Half of each multiprocessor is left for a GEMM or for prompt attention, if either can use it.
    (rows, prompts), is_wide = bucket, head > _HALF_SMEM_HEAD
    max_blocks = gpu.multiprocessors * (1 if is_wide else 2)
    min_blocks = gpu.multiprocessors if rows <= FEW_ROWS or prompts else max_blocks
    blocks = max_blocks if rows * kv_heads > max_blocks and not prompts else min_blocks
    members = most_members(rows, heads // kv_heads)
    position = (2 if int8 else 4) * head
    stage = 64 * (position + -position % 128 + (16 if int8 else 0)) + 64
    fixed = 16 * min(8, members * heads // kv_heads) * (head + 4) + _OTHER_BYTES
    stages = min(((gpu.shared_bytes if is_wide else _MAX_HALF_SMEM) - fixed) // stage, _MAX_STAGES)
    if min_blocks > gpu.multiprocessors:  # more in flight would only lengthen the wait for the last tasks
        stages = max(2, -(-2 * stages // 3))
    threads = 512 if is_wide else 384
    constants: build.Constants = {
        "THREADS": threads,
        "FLOAT": build.FLOATS[dtype],
        "INT8": int(int8),
        "PAGED": int(paged),
        "GATED": int(gated),
        "HEAD": head,
        "HEADS": heads,
        "KV_HEADS": kv_heads,
        "RECORD_BYTES": record_bytes,
        "ROW_PARTS": row_parts,
        "MEMBERS": members,
        "DRAFT_WIDTH": draft_width,
        "SCALE": f"float({scale * math.log2(math.e)!r})",
        "MAX_PARTS": limits.MAX_PARTS,
        "MIN_SPAN": limits.MIN_SPAN,
        "STAGES": stages,
        "MIN_BLOCKS": min_blocks,
        "PROMPTS": int(prompts),
    }
    shared = max(OVER_HALF_SMEM if prompts else HALF_SMEM, fixed + stages * stage)
    source = build.source(constants, "decode_tasks.cuh", "decode.cu")
    return Kernel("decode", source, blocks, threads, shared)


def supports(state: DeviceState) -> bool:
    kv_heads, head = state.pool.shape[3:]
    fits = head % 16 == 0 and head <= 256 and state.attended.shape[1] <= 8 * kv_heads * head
    return state.query.dtype in build.FLOATS and fits


def run(state: DeviceState, layer: LayerKV, scale: float, gpu: GpuInfo, beside_prompts: bool) -> None:
    """With `beside_prompts`, it leaves half of each multiprocessor to Triton's prompt attention."""
    pool, parts, (kv_heads, head) = state.pool, state.parts, state.pool.shape[3:]
    sizes = head, state.attended.shape[1] // head, kv_heads, pool.stride(0) * pool.element_size(), len(parts.members)
    variant = layer.record_pages is not None, state.query.shape[1] > state.attended.shape[1], state.draft_width
    bucket = Bucket(state.bucket.rows, beside_prompts)
    kernel = _kernel(state.query.dtype, layer.scales is not None, *sizes, scale, bucket, gpu, *variant)
    counts = state.counts.parts, state.counts.decoding
    listed = parts.row, parts.order, parts.length, parts.table_start, parts.size, parts.first_member
    tables = parts.members, state.rows.position, state.page_table, layer.record_pages
    split_kv = parts.output, parts.weight, parts.arrived, parts.dealt
    launch(kernel, [*counts, *listed, *tables, layer.pool, state.query, state.attended, *split_kv])
