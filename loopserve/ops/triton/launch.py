"""Launching kernels: what the card offers, overlapped launches, and compiling ahead.

On Hopper the kernels of a layer are *chained*: each may start while the one before it still runs, and must call
`wait_for_previous` before it reads anything that a chained kernel writes, or writes anything at all. The row
bookkeeping is followed by an unchained kernel, so counts, row fields, work lists and angles can be read before that
wait. An unchained kernel may still `let_next_start`, if all that it writes is read only after a wait.
"""

import os
import warnings
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from loopserve.ops.cuda import build

Pointer: TypeAlias = tl.tensor
Value: TypeAlias = tl.tensor  # a scalar or a block, inside a kernel


class Compiler:
    """Builds each CUDA source once, on the threads that Triton compiles on."""

    def __init__(self, threads: ThreadPoolExecutor) -> None:
        self._threads = threads
        self.builds: dict[str, Future[bytes]] = {}

    def build(self, source: str) -> None:
        if source not in self.builds:
            self.builds[source] = self._threads.submit(build.binary, source)


ahead: ContextVar[Compiler] = ContextVar("ahead")
"""Set while operations are compiled and not run."""


class GpuInfo(NamedTuple):
    multiprocessors: int
    shared_bytes: int
    hopper: bool
    """Whether it has dependent launch and the tensor memory accelerator."""
    runs_cuda: bool = False
    """Whether the kernels in `hopper/` can be built for it. Later cards lack their matrix instruction."""


@cache
def gpu_info(device: torch.device) -> GpuInfo:
    if device.type != "cuda":  # Triton's interpreter
        return GpuInfo(multiprocessors=2, shared_bytes=99 * 1024, hopper=False)
    facts: Any = torch.cuda.get_device_properties(device)
    runs_cuda = facts.major == 9 and build.available()
    if facts.major == 9 and not runs_cuda:
        warnings.warn("NVRTC 12.3 or later could not be loaded, so slower kernels are used", stacklevel=1)
    return GpuInfo(facts.multi_processor_count, facts.shared_memory_per_block_optin, facts.major >= 9, runs_cuda)


@contextmanager
def compiling() -> Iterator[bool]:
    if triton.knobs.runtime.interpret:
        yield False
        return
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads, triton.AsyncCompileMode(threads):
        token = ahead.set(compiler := Compiler(threads))
        try:
            yield True
        finally:
            ahead.reset(token)
        for pending in compiler.builds.values():
            pending.result()


def launch(kernel: Any, grid: tuple[int, ...], *args: object, **options: object) -> None:
    if options.get("PDL"):
        options["launch_pdl"] = True
    kernel.run(*args, grid=grid, warmup=ahead.get(None) is not None, **options)


@triton.jit
def let_next_start(PDL: tl.constexpr) -> None:
    if PDL:
        gdc_launch_dependents()


@triton.jit
def wait_for_previous(PDL: tl.constexpr) -> None:
    """At least one program of a chained kernel must get here, or the next kernel could overtake the previous."""
    if PDL:
        gdc_wait()


@triton.jit
def prefetch(start: Pointer, size: Value) -> None:
    """Ask Hopper to bring `size` bytes from each address into L2. Both must be multiples of 16."""
    tl.inline_asm_elementwise(
        "cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;",
        "=r,l,r",
        [start, size],
        tl.int32,
        is_pure=False,
        pack=1,
    )
