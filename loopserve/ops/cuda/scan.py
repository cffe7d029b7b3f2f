"""Launches scan.cu."""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from loopserve.config import MAMBA_CHUNK
from loopserve.ops.cuda import build
from loopserve.ops.cuda.launch import Kernel, launch
from loopserve.ops.state import DeviceState

_BLOCKS = 6


def supports(state: DeviceState) -> bool:
    """A warp has eight channels of one head, and reads 16 bytes at a time."""
    heads, head_dim, state_size = state.mamba.ssm_states.shape[2:]
    return heads % 4 == 0 and head_dim % 8 == 0 and state_size % 16 == 0 and state_size <= 256


@cache
def _kernel(runs: int, blocks: int, **sizes: int) -> Kernel:
    blocks = blocks if sizes["STATE"] <= 128 else 4  # on a multiprocessor, which bounds the registers
    source = build.source(
        {"FLOAT": build.FLOATS[torch.float16], "CHUNK": MAMBA_CHUNK, "BLOCKS": blocks, **sizes}, "scan.cu"
    )
    return Kernel("scan", source, runs * sizes["HEADS"] * sizes["HEAD"] // 32, 128, 0)


def run(state: DeviceState, operands: Sequence[Tensor], runs: int, **sizes: int) -> None:
    lists = state.counts.prompt_run_start, state.mamba.runs, state.rows.position, state.rows.slot
    launch(_kernel(runs, _BLOCKS, **sizes), [*lists, *operands])
