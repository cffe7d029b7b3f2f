"""Launches decode.cu. Its number of blocks and its ring change no result."""

import math
from functools import cache

import torch

from loopserve.ops import limits
from loopserve.ops.cuda import build
from loopserve.ops.cuda.launch import FEW_ROWS, HALF, OVER_HALF, Kernel, launch
from loopserve.ops.state import Bucket, DeviceState
from loopserve.ops.triton.launch import GpuInfo

# For a thread of prompt attention beside one block: a quarter of a multiprocessor has 512, less three warps of 96.
SPARE_REGISTERS = 224

_MOST_STAGES = 8
_THREADS = 320
_OTHER_BYTES = 256  # of shared memory, for the queue of tasks and the barriers outside the ring


@cache
def _kernel(
    dtype: torch.dtype, head: int, heads: int, kv_heads: int, record: int, scale: float, bucket: Bucket, gpu: GpuInfo
) -> Kernel:
    # Half of each multiprocessor is left for a product or for prompt attention, if either can use it.
    rows, leads = bucket
    needed = gpu.multiprocessors * (1 if rows <= FEW_ROWS or leads else 2)
    most = 2 * gpu.multiprocessors
    blocks = most if rows * kv_heads > most and not leads else needed
    results, stage = 16 * heads // kv_heads * (head + 4), 64 * (4 * head + -4 * head % 128) + 64
    stages = min((HALF - results - _OTHER_BYTES) // stage, _MOST_STAGES)
    if needed > gpu.multiprocessors:  # more in flight would only lengthen the wait for the last tasks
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
        "NEEDED": needed,
        "LEADS": int(leads),
    }
    return Kernel("decode", build.source("decode", constants), blocks, _THREADS, OVER_HALF if leads else HALF)


def takes(state: DeviceState) -> bool:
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
    meeting = parts.output, parts.weight, parts.arrived, parts.dealt
    launch(kernel, [*lists, pool[0, layer], state.query, state.attended, *meeting])
