"""Compiles a tick for a card that is not here, and prints each kernel's shared memory as JSON.

python -m tests.ops.compile_for_card SHAPE CAPABILITY DTYPE[,int8] ROWS...

Without arguments, it reads them from each line of its input and answers with a line.
"""

import json
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.cache import triton_key

from loopserve.bench.shapes import SHAPES
from loopserve.config import EngineConfig
from loopserve.layers.kv_cache import KVCache
from loopserve.layers.weights import WeightMap
from loopserve.models import model_from_config
from loopserve.ops import triton as kernels
from loopserve.ops.cuda import build, decode, prompt, scan
from loopserve.ops.cuda import gemm as cuda_gemm
from loopserve.ops.state import Bucket
from loopserve.planning.shapes import Capacity
from loopserve.worker.exchange import Exchange
from loopserve.worker.model_runner import tick
from loopserve.worker.pinned import PinnedBuffers
from loopserve.worker.platform import CudaPlatform, Platform
from loopserve.worker.sizing import max_draft_width
from tests.ops.allocation import allocate_state, masks_for
from tests.ops.cards import CARDS


def allocate(shape, dtype):
    return torch.empty(shape, dtype=dtype)


def static_shared_bytes(kernel):
    """What the kernel itself declares. cuobjdump adds the 1 KiB that newer cards reserve for a block."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(build.binary(kernel.source))
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name], text=True
        )
    return int(re.search(r"SHARED:(\d+)", usage)[1]) - 1024 * kernel.gpu.hopper


def compile_ticks(config, capability, dtype, int8, row_counts):
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0
    )
    triton.runtime.driver.set_active(driver)
    card = CARDS[capability] if build.available(capability) else CARDS[capability]._replace(architecture="")
    for name, module in list(sys.modules.items()):
        if name.startswith(kernels.__name__) and hasattr(module, "gpu_info"):
            module.gpu_info = lambda _: card

    model = model_from_config(config)
    spec = model.build(WeightMap(allocate, dtype, int8))
    window = max_draft_width(EngineConfig(), model.shape, CudaPlatform)
    layout = KVCache(model.shape, dtype).layout
    capacity = Capacity(
        slots=16, positions=1024, loops=4, prefill_rows=2240, records=15, copies_kv=True, draft_width=window, **layout
    )
    workspace, pool = allocate_state(allocate, model.shape, capacity, dtype, int8)
    state, platform = workspace.device_state(pool, masks_for(workspace)), Platform()
    platform.ops = kernels
    parts = spec, PinnedBuffers(platform, workspace, 1, "mapped", True), Exchange(None, spec.shard, workspace, state)
    compiled = []
    triton.knobs.compilation.listener = lambda metadata, **_: compiled.append((metadata["name"], metadata["shared"]))
    in_cuda = set()
    for module in (cuda_gemm, decode, prompt, scan):
        module.launch = lambda kernel, *rest, real=module.launch: (in_cuda.add(kernel), real(kernel, *rest))
    with kernels.compiling():
        for rows in row_counts:
            tick(kernels, *parts, replace(state, bucket=Bucket(rows, prompts=True)))
    # A CUDA kernel asks for its dynamic shared memory at launch, on top of any that it declares.
    compiled += [(f"{kernel.name}.cu", kernel.shared_bytes + static_shared_bytes(kernel)) for kernel in in_cuda]
    return compiled


def compile_named(shape, capability, dtype, *row_counts):
    dtype, _, int8 = dtype.partition(",")
    formats = getattr(torch, dtype), bool(int8)
    return compile_ticks(SHAPES[shape], int(capability), *formats, list(map(int, row_counts)))


def answer_lines():
    """Each line gets a fork, since Triton remembers the card and the kernels that it has compiled."""
    triton_key()  # it hashes all of Triton, and the forks inherit the result
    with open(os.dup(1), "w") as answers:
        os.dup2(2, 1)  # a compiler's own output must not be taken for an answer
        for line in sys.stdin:
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fork:
                try:
                    answer = {"kernels": fork.submit(compile_named, *line.split()).result()}
                except Exception:
                    answer = {"error": traceback.format_exc()}
            print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(compile_named(*sys.argv[1:])))
    else:
        answer_lines()
