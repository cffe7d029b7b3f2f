"""Launching kernels: what the card offers, programmatic dependent launch (PDL), and compiling ahead of time.

A layer is seven kernels: four GEMMs, attention and two norms. On Hopper they use PDL: each may start while the one
before it still runs, and must call `wait_for_previous` before it reads anything that a PDL kernel writes, or writes
anything at all. The row bookkeeping is followed by a kernel without PDL, so counts, row fields, work lists, cos and sin
can be read before that wait. A kernel without PDL may still `let_next_start`, if all that it writes is read only after
a wait. A kernel that waits before it lets the next start makes all earlier results safe to read in the kernels that
follow. `cuda.build.Waits` uses that to run kernels side by side, and the experts to read their work list early.
"""

import os
import shutil
import sysconfig
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from subprocess import CalledProcessError
from typing import Any, TypeAlias

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from loopserve.errors import ConfigError
from loopserve.ops.cuda import build
from loopserve.ops.tiles import GpuInfo

Pointer: TypeAlias = tl.tensor
Value: TypeAlias = tl.tensor  # a scalar or a block, inside a kernel

_LEAST_SHARED_BYTES = 99 * 1024  # of the cards that are supported


@cache
def gpu_info(device: torch.device) -> GpuInfo:
    """LOOPSERVE_KERNELS makes a card stand in for an RTX 4090 ("portable") or an RTX 5090 ("portable-pdl")."""
    if device.type != "cuda":  # Triton's interpreter
        return GpuInfo(multiprocessors=2, shared_bytes=_LEAST_SHARED_BYTES, hopper=False)
    facts: Any = torch.cuda.get_device_properties(device)
    capability = 10 * facts.major + facts.minor
    architecture = str(capability) if build.available(capability) else ""
    if not architecture:
        message = f"no NVRTC of 12.4 or later that knows sm_{capability} could be loaded, so slower kernels are used"
        warnings.warn(message, stacklevel=1)
    if chosen := os.environ.get("LOOPSERVE_KERNELS"):
        if chosen not in ("portable", "portable-pdl"):
            raise ConfigError(f'LOOPSERVE_KERNELS must be "portable", "portable-pdl" or unset, got {chosen!r}')
        if chosen == "portable-pdl" and facts.major < 9:
            raise ConfigError(
                f"LOOPSERVE_KERNELS=portable-pdl needs compute capability 9.0, and this is sm_{capability}"
            )
        return GpuInfo(facts.multi_processor_count, _LEAST_SHARED_BYTES, chosen == "portable-pdl", architecture)
    architecture = "90a" if architecture == "90" else architecture
    return GpuInfo(facts.multi_processor_count, facts.shared_memory_per_block_optin, facts.major >= 9, architecture)


@contextmanager
def compiling() -> Iterator[bool]:
    if triton.knobs.runtime.interpret:
        yield False
        return
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads, triton.AsyncCompileMode(threads):
        token = build.ahead.set(compiler := build.Compiler(threads))
        try:
            yield True
        finally:
            build.ahead.reset(token)
        for pending in compiler.builds.values():
            pending.result()


def launch(kernel: Any, grid: tuple[int, ...], *args: object, **options: object) -> None:
    if options.get("PDL"):
        options["launch_pdl"] = True
    try:
        # Fusing a multiply with an add changes the last bit, so it is not left to Triton's default or the environment.
        kernel.run(*args, grid=grid, warmup=build.ahead.get(None) is not None, enable_fp_fusion=True, **options)
    except (RuntimeError, OSError, CalledProcessError) as error:
        if missing := missing_prerequisite():
            raise ConfigError(f'Triton needs {missing}; or pass device="cpu"') from error
        raise


def missing_prerequisite() -> str | None:
    """Triton builds its launchers in C. This is asked only after a failure, since its cache may hold them all."""
    if not any(map(shutil.which, [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"])):
        return "a C compiler: install gcc or clang, or set CC to one that exists"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return f"Python's headers: install a package such as python{sysconfig.get_python_version()}-dev"
    return None


@triton.jit
def let_next_start(PDL: tl.constexpr) -> None:
    if PDL:
        gdc_launch_dependents()


@triton.jit
def wait_for_previous(PDL: tl.constexpr) -> None:
    """At least one program of a PDL kernel must get here, or the next kernel could overtake the previous one."""
    if PDL:
        gdc_wait()


@triton.jit
def prefetch(start: Pointer, size: Value) -> None:
    """On Hopper, prefetch `size` bytes from each address into L2. Both must be multiples of 16."""
    tl.inline_asm_elementwise(
        "cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;",
        "=r,l,r",
        [start, size],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def prefetch_lines(start: Pointer, SIZE: tl.constexpr) -> None:
    """On any card, prefetch `SIZE` bytes from one address into L2."""
    lines = start + 64 * tl.arange(0, SIZE // 64)
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.u32 $0, 0;", "=r,l", [lines], tl.int32, False, 1)
