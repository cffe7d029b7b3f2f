"""Compiles a tick for a card that is not here, and prints each kernel's shared memory as JSON.

python -m tests.ops.compile_for_card SHAPE CAPABILITY DTYPE ROWS...
"""

import json
import re
import sys
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from loopserve.bench.shapes import SHAPES
from loopserve.config import Capacity, EngineConfig
from loopserve.engine.sizing import widest_window
from loopserve.models import describe
from loopserve.ops import triton as kernels
from loopserve.ops.cuda import build
from loopserve.ops.state import Bucket
from loopserve.ops.triton import attention, gemm, launch, mamba, rowwise
from loopserve.worker.model_runner import tick
from loopserve.worker.pinned import PinnedBuffers
from loopserve.worker.platform import CudaPlatform, Platform
from loopserve.worker.workspace import Workspace

CARDS = {
    80: launch.GpuInfo(108, 163 * 1024, False),
    89: launch.GpuInfo(128, 99 * 1024, False),
    90: launch.GpuInfo(132, 227 * 1024, True, build.available()),
    100: launch.GpuInfo(148, 227 * 1024, True),
}


def allocate(shape, dtype):
    return torch.empty(shape, dtype=dtype)


def compile_ticks(config, capability, dtype, row_counts):
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0
    )
    triton.runtime.driver.set_active(driver)
    for module in (attention, mamba, gemm, rowwise):
        module.gpu_info = lambda _: CARDS[capability]

    model = describe(config)
    model.place_weights(allocate, dtype)
    window = widest_window(EngineConfig(), model.shape, CudaPlatform)
    capacity = Capacity(slots=16, positions=1024, loops=4, prefill_rows=2240, records=15, copies_kv=True, window=window)
    workspace = Workspace(allocate, model.shape, capacity, dtype)
    state = workspace.state(allocate((16, *model.shape.record_shape), dtype), processed_logprobs=False)
    platform = Platform()
    platform.ops = kernels
    pinned = PinnedBuffers(platform, workspace, capacity, 1, mapped=True)
    compiled = []
    triton.knobs.compilation.listener = lambda metadata, **_: compiled.append((metadata["name"], metadata["shared"]))
    binary = build.binary

    def listed(source):
        name = re.search(r'#line 1 "(.*)"', source)[1]
        binary(source)
        compiled.append((name, 0))

    build.binary = listed
    with kernels.compiling():
        for rows in row_counts:
            tick(kernels, model, pinned, replace(state, bucket=Bucket(rows, prompts=True)))
    return compiled


if __name__ == "__main__":
    shape, capability, dtype, *row_counts = sys.argv[1:]
    print(json.dumps(compile_ticks(SHAPES[shape], int(capability), getattr(torch, dtype), list(map(int, row_counts)))))
