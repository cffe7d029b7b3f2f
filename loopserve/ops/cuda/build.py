"""Compiles this folder's CUDA with NVRTC, which comes with PyTorch. The results stay in Triton's cache."""

import hashlib
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from enum import IntEnum
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch
from triton.runtime.cache import get_cache_manager

from loopserve.ops.cuda.bindings import call, nvrtc
from loopserve.ops.tiles import GpuInfo

Constants: TypeAlias = Mapping[str, float | str]

FLOATS = {torch.bfloat16: '"bf16"', torch.float16: '"f16"'}

_FILE = "kernel.cubin"
# The compiler must not fuse multiplies and adds on its own, or two tile shapes could round differently.
_OPTIONS = (b"--std=c++17", b"--fmad=false")


class Waits(IntEnum):
    """When a kernel with programmatic dependent launch waits for the previous one.

    Kernels that do not read each other's results can run side by side. The first then waits `BEFORE_NEXT_STARTS`, so
    that the inputs of all are there when the others start. Those wait only `BEFORE_EXIT`, so that the last ends last.
    """

    BEFORE_READS = 0
    BEFORE_NEXT_STARTS = 1
    BEFORE_EXIT = 2


class Source(NamedTuple):
    text: str
    architecture: str


@cache
def available(capability: int = 90) -> bool:
    try:
        is_recent = nvrtc is not None and tuple(nvrtc.nvrtcVersion()[1:]) >= (12, 4)
        return is_recent and capability in call(nvrtc.nvrtcGetSupportedArchs)
    except RuntimeError:  # the library is not there
        return False


@cache
def _text(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def source(gpu: GpuInfo, constants: Constants, *names: str, waits: Waits = Waits.BEFORE_READS) -> Source:
    """The files are joined, after common.cuh."""
    constants = {"HOPPER": int(gpu.has_wgmma), "PDL": int(gpu.hopper), "WAITS": waits * gpu.hopper, **constants}
    definitions = "".join(f"#define {key} {value}\n" for key, value in constants.items())
    texts = (f'#line 1 "{name}"\n{_text(name)}' for name in ("common.cuh", *names))
    return Source(definitions + "".join(texts), gpu.architecture)


def wgmma(columns: int, from_registers: bool, transposes_b: bool = False) -> str:
    """The inline PTX is generated, because it must name every register of the accumulator."""
    count = columns // 2
    sums = ", ".join(f"%{index}" for index in range(count))
    outputs = ", ".join(f'"+f"(sums[{index}])' for index in range(count))
    a, transposes, inputs = f"%{count + 2}", f"0, {transposes_b:d}", '"l"(a)'
    if from_registers:
        a = "{" + ", ".join(f"%{count + 2 + index}" for index in range(4)) + "}"
        transposes, inputs = f"{transposes_b:d}", ", ".join(f'"r"(a.{word})' for word in "xyzw")
    return (
        f'asm volatile("{{ .reg .pred adds; setp.ne.b32 adds, %{count + 1}, 0; '
        f'wgmma.mma_async.sync.aligned.m64n{columns}k16.f32." FLOAT "." FLOAT '
        f'" {{{sums}}}, {a}, %{count}, adds, 1, 1, {transposes}; }}" : {outputs} : "l"(b), "r"(int(keeps)), {inputs})'
    )


def binary(source: Source) -> bytes:
    store = get_cache_manager(hashlib.sha256(repr((source, _OPTIONS, nvrtc.nvrtcVersion()[1:])).encode()).hexdigest())
    return Path(store.get_file(_FILE) or store.put(_compile(source), _FILE)).read_bytes()


class Compiler:
    """Builds each CUDA source once, on the threads that Triton compiles on."""

    def __init__(self, threads: ThreadPoolExecutor) -> None:
        self._threads = threads
        self.builds: dict[Source, Future[bytes]] = {}

    def build(self, source: Source) -> None:
        if source not in self.builds:
            self.builds[source] = self._threads.submit(binary, source)


ahead: ContextVar[Compiler] = ContextVar("ahead")
"""Set while operations are compiled ahead of time and not run."""


def _compile(source: Source) -> bytes:
    options = [f"--gpu-architecture=sm_{source.architecture}".encode(), *_OPTIONS]
    program = call(nvrtc.nvrtcCreateProgram, source.text.encode(), b"common.cuh", 0, [], [])
    try:
        try:
            call(nvrtc.nvrtcCompileProgram, program, len(options), options)
        except RuntimeError as error:
            error.add_note(_read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode())
            raise
        return _read(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
    finally:
        call(nvrtc.nvrtcDestroyProgram, program)


def _read(program: Any, get_size: Any, get: Any) -> bytes:
    buffer = bytearray(call(get_size, program))
    call(get, program, buffer)
    return bytes(buffer)
