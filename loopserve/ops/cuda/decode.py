"""Launches decode.cu. Neither the number of blocks nor the number of pipeline stages changes a result."""

import math
from functools import cache

import torch

from loopserve.ops import limits
from loopserve.ops.cuda import build
from loopserve.ops.cuda.launch import FEW_ROWS, HALF_SMEM, OVER_HALF_SMEM, Kernel, launch
from loopserve.ops.state import Bucket, DeviceState
from loopserve.ops.tiles import GpuInfo

# The registers that a thread of prompt attention may use beside one block of this kernel. A quarter of a multiprocessor
# has 512 for each lane, of which three of this kernel's warps take 96 each.
SPARE_REGISTERS = 224

_MAX_STAGES = 8
_THREADS = 320
_OTHER_BYTES = 256  # of shared memory, for the queue of tasks and the barriers outside the ring


@cache
def _kernel(
    dtype: torch.dtype, head: int, heads: int, kv_heads: int, record: int, scale: float, bucket: Bucket, gpu: GpuInfo
) -> Kernel:
    # Half of each multiprocessor is left for a GEMM or for prompt attention, if either can use it.
    rows, prompts = bucket
    min_blocks = gpu.multiprocessors * (1 if rows <= FEW_ROWS or prompts else 2)
    max_blocks = 2 * gpu.multiprocessors
    blocks = max_blocks if rows * kv_heads > max_blocks and not prompts else min_blocks
    results, stage = 16 * heads // kv_heads * (head + 4), 64 * (4 * head + -4 * head % 128) + 64
    stages = min((HALF_SMEM - results - _OTHER_BYTES) // stage, _MAX_STAGES)
    if min_blocks > gpu.multiprocessors:  # more in flight would only lengthen the wait for the last tasks
        stages = max(2, 2 * stages // 3)
    constants: build.Constants = {
        "FLOAT": build.FLOATS[dtype],
        "HEAD": head,
        "HEADS": heads,
        "KV_HEADS": kv_heads,
        "RECORD": record,
        "SCALE": f"float({scale * math.log2(math.e)!r})",
        "MAX_PARTS": limits.MAX_PARTS,
        "MIN_SPAN": limits.MIN_SPAN,
        "STAGES": stages,
        "MIN_BLOCKS": min_blocks,
        "PROMPTS": int(prompts),
    }
    return Kernel(
        "decode", build.source("decode", constants), blocks, _THREADS, OVER_HALF_SMEM if prompts else HALF_SMEM
    )


def supports(state: DeviceState) -> bool:
    kv_heads, head = state.pool.shape[3:]
    fits = head % 16 == 0 and head <= 128 and state.query.shape[1] <= 8 * kv_heads * head
    return state.pool.dtype in build.FLOATS and fits


def run(state: DeviceState, layer: int, scale: float, gpu: GpuInfo) -> None:
    pool, parts, (kv_heads, head) = state.pool, state.parts, state.pool.shape[3:]
    kernel = _kernel(pool.dtype, head, state.query.shape[1] // head, kv_heads, pool.stride(0), scale, state.bucket, gpu)
    lists = (
        state.counts.parts,
        state.counts.decoding,
        parts.row,
        parts.order,
        parts.length,
        parts.table_start,
        state.page_table,
    )
    split_kv = parts.output, parts.weight, parts.arrived, parts.dealt
    launch(kernel, [*lists, pool[0, layer], state.query, state.attended, *split_kv])
