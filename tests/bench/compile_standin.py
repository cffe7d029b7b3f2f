"""Compiles the stand-in's kernels at Ouro-1.4B's shape for a Hopper card that is not here, and prints their names."""

from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from loopserve.bench import standin_kernels
from loopserve.ops.triton.launch import compiling

if __name__ == "__main__":
    target, empty = GPUTarget("cuda", 90, 32), partial(torch.empty, dtype=torch.bfloat16)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    )
    triton.knobs.compilation.listener = lambda metadata, **_: print(metadata["name"] + " ", end="")
    for batch, count in ((1, 1), (1, 128), (16, 1)):
        rows, lengths = batch * count, torch.empty(batch, dtype=torch.int32)
        with compiling():
            for branch_norm in (empty(2048), None):
                standin_kernels.add_norm(empty(rows, 2048), empty(rows, 2048), branch_norm, empty(2048), 1e-6)
            standin_kernels.rotate(empty(rows, 6144), torch.empty(256, 64, 2), lengths, empty(batch, 256, 2, 16, 128))
            standin_kernels.swiglu(empty(rows, 11264))
