"""Launches prompt.cu, which needs Hopper and takes the same heads as decode.cu. That one may then run beside it."""

import math
from functools import cache

import torch

from loopserve.ops.cuda import build
from loopserve.ops.cuda.launch import Kernel, launch
from loopserve.ops.limits import ATOM
from loopserve.ops.state import DeviceState, LayerKV
from loopserve.ops.tiles import GpuInfo
from loopserve.planning.plan import PROMPT_TILE

_MAX_STAGES = 4
_BARRIER_BYTES = 256
_INT8_TILE = 16 * 1024  # holds a tile of K or of V on its way to be widened


@cache
def _kernel(dtype: torch.dtype, int8: bool, head: int, scale: float, gpu: GpuInfo, **sizes: int) -> Kernel:
    positions = 128 if head <= 128 else 64  # in a tile of KV. The scores of more would not fit the registers.
    padded, int8_tile = head + -head % ATOM, _INT8_TILE * int8
    fixed, stage = 2 * PROMPT_TILE * padded + 2 * int8_tile + _BARRIER_BYTES, 4 * positions * padded
    stages = min((gpu.shared_bytes - fixed) // stage, _MAX_STAGES)
    constants: build.Constants = {
        "FLOAT": build.FLOATS[dtype],
        "MULTIPLY_KEYS(sums, a, b, keeps)": build.wgmma(positions, from_registers=False),
        "MULTIPLY_VALUES(sums, a, b, keeps)": build.wgmma(padded, from_registers=True, transposes_b=True),
        "HEAD": head,
        "INT8_TILE": int8_tile,
        "SCALE": f"float({scale * math.log2(math.e)!r})",
        "BN": positions,
        "STAGES": stages,
        **sizes,
    }
    source = build.source(gpu, constants, "prompt.cu", waits=build.Waits.BEFORE_NEXT_STARTS)
    return Kernel("prompt", gpu, source, gpu.multiprocessors, 384, fixed + stages * stage)


def run(state: DeviceState, layer: LayerKV, scale: float, gpu: GpuInfo) -> None:
    rows, (kv_heads, head) = state.rows, state.pool.shape[3:]
    kernel = _kernel(
        state.query.dtype,
        layer.scales is not None,
        head,
        scale,
        gpu,
        HEADS=state.attended.shape[1] // head,
        KV_HEADS=kv_heads,
        RECORD_BYTES=state.pool.stride(0) * state.pool.element_size(),
        WINDOW=state.attention_window,
        TWO_WAY=int(state.prefix_lm),
        PAGED=int(layer.record_pages is not None),
        GATED=int(state.query.shape[1] > state.attended.shape[1]),
    )
    listed = state.counts.computed, state.counts.tiles, rows.tile_start, rows.tile_rows, rows.position, rows.table_start
    tables = state.slots.prompt_length, state.page_table.stride(0), state.page_table, layer.record_pages
    launch(kernel, [*listed, *tables, layer.pool, state.query, state.attended])
