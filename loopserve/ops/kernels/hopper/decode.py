"""Launches decode.cu. Its number of blocks and its ring change no result."""

import math
from functools import cache

import torch

from loopserve.ops import state
from loopserve.ops.kernels.hopper import build
from loopserve.ops.kernels.hopper.launch import FEW_ROWS, HALF, OVER_HALF, Kernel, launch
from loopserve.ops.kernels.launch import Card
from loopserve.ops.state import Batch

_THREADS = 9 * 32
_MOST_STAGES = 8


@cache
def _kernel(
    dtype: torch.dtype, head: int, heads: int, kv_heads: int, record: int, scale: float, blocks: int, leads: bool
) -> Kernel:
    results, stage = 16 * heads // kv_heads * (head + 4), 64 * (4 * head + 16) + 64
    constants: build.Constants = {
        "FLOAT": build.FLOATS[dtype],
        "HEAD": head,
        "HEADS": heads,
        "KV_HEADS": kv_heads,
        "RECORD": record,
        "SCALE": f"float({scale * math.log2(math.e)!r})",
        "MAX_PARTS": state.MAX_PARTS,
        "MIN_SPAN": state.MIN_SPAN,
        "STAGES": min((HALF - results - 16) // stage, _MOST_STAGES),
        "LEADS": int(leads),
    }
    return Kernel("decode", build.source("decode", constants), blocks, _THREADS, OVER_HALF if leads else HALF)


def takes(batch: Batch) -> bool:
    kv_heads, head = batch.pool.shape[3:]
    fits = head % 16 == 0 and head <= 128 and batch.query.shape[1] <= 8 * kv_heads * head
    return batch.pool.dtype in build.FLOATS and fits


def run(batch: Batch, layer: int, scale: float, card: Card) -> None:
    pool, parts, (kv_heads, head) = batch.pool, batch.parts, batch.pool.shape[3:]
    rows, leads = batch.bucket
    # Half of each multiprocessor is left for a product or for prompt attention, if either can use it.
    blocks = card.multiprocessors * (1 if rows <= FEW_ROWS or leads else 2)
    kernel = _kernel(pool.dtype, head, batch.query.shape[1] // head, kv_heads, pool.stride(0), scale, blocks, leads)
    lists = batch.counts.parts, batch.counts.live, parts.row, parts.order, parts.length, parts.plane, batch.table
    launch(kernel, [*lists, pool[0, layer], batch.query, batch.attended, parts.output, parts.weight, parts.arrived])
