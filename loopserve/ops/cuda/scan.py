"""Launches scan.cu."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from loopserve.ops.cuda import build
from loopserve.ops.cuda.launch import Kernel, launch
from loopserve.ops.state import DeviceState
from loopserve.ops.tiles import GpuInfo
from loopserve.planning.shapes import MAMBA_CHUNK


def supports(state: DeviceState) -> bool:
    """With a multiple of four heads, the rows of inputs start on 16 bytes."""
    heads, head_dim, state_size = state.mamba.ssm_states.shape[2:]
    return heads % 4 == 0 and head_dim % 32 == 0 and state_size in (128, 256)


@cache
def _kernel(gpu: GpuInfo, runs: int, **sizes: int) -> Kernel:
    source = build.source(gpu, {"FLOAT": build.FLOATS[torch.float16], "CHUNK": MAMBA_CHUNK, **sizes}, "scan.cu")
    return Kernel("scan", gpu, source, runs * sizes["HEADS"] * sizes["HEAD"] // 32, 128, 2 * 4 * MAMBA_CHUNK)


def run(state: DeviceState, operands: Sequence[Tensor], gpu: GpuInfo, runs: int, **sizes: int) -> None:
    lists = state.counts.prompt_run_start, state.mamba.runs, state.rows.position, state.rows.slot
    launch(_kernel(gpu, runs, **sizes), [*lists, *operands])
