"""Loads and launches CUDA kernels. They use any programmatic dependent launch, as `ops.triton.launch` describes."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from loopserve.ops.cuda import build
from loopserve.ops.cuda.bindings import call, driver
from loopserve.ops.limits import ATOM
from loopserve.ops.tiles import GpuInfo

# Shared memory for a block on Hopper. With half, the next kernel's block fits beside it and starts loading. A large
# kernel has a block for every multiprocessor and asks for its full share, used or not: blocks start wherever there is
# room, and two on one multiprocessor would split its bandwidth. A multiprocessor has 228 KiB, and each block takes 1
# KiB more than it asks for.
HALF_SMEM, FULL_SMEM = 110 * 1024, 225 * 1024
# Two blocks of this size do not fit, and one fits beside HALF_SMEM or beside two of QUARTER_SMEM. A GEMM takes it where
# the kernel before may leave whole multiprocessors free, onto half of which its blocks would otherwise crowd. For the
# last GEMM of a branch that gains 5% in int8, and loses 2% in 16 bits.
OVER_HALF_SMEM, QUARTER_SMEM = 113 * 1024 + 128, 55 * 1024
# Up to this many rows a GEMM takes half. At 128 rows, shrinking it so that attention fits beside it is 2 to 4% slower.
FEW_ROWS = 64


@dataclass(frozen=True, eq=False)
class Kernel:
    name: str
    gpu: GpuInfo
    source: build.Source
    blocks: int
    threads: int
    shared_bytes: int
    cluster: int = 1


class Tiled(NamedTuple):
    """A matrix that a kernel loads by TMA, `box_rows` rows and ATOM columns of K at a time."""

    matrix: Tensor
    """[row, K] in 16 bits, which arrives swizzled, or a `PackedMatrix`'s panels, which arrive as they are."""
    box_rows: int


@cache
def _loaded(name: str, source: build.Source, shared_bytes: int, device: torch.device) -> Any:
    function = call(driver.cuModuleGetFunction, call(driver.cuModuleLoadData, build.binary(source)), name.encode())
    option = driver.CUfunction_attribute
    call(driver.cuFuncSetAttribute, function, option.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
    call(driver.cuFuncSetAttribute, function, option.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT, 100)
    return function


@lru_cache(16384)
def _tensor_map(address: int, box_rows: int, rows: int, columns: int, atom_bytes: int = 0) -> bytes:
    wide, narrow, kind, swizzle = (
        driver.cuuint64_t,
        driver.cuuint32_t,
        driver.CUtensorMapDataType,
        driver.CUtensorMapSwizzle,
    )
    # A box may be 256 elements wide, so packed atoms go as words of eight bytes.
    size, box, width = (8, atom_bytes // 8, columns * atom_bytes // 8) if atom_bytes else (2, ATOM, columns)
    described = call(
        driver.cuTensorMapEncodeTiled,
        kind.CU_TENSOR_MAP_DATA_TYPE_UINT64 if atom_bytes else kind.CU_TENSOR_MAP_DATA_TYPE_UINT16,
        2,
        address,
        [wide(width), wide(rows)],
        [wide(size * width)],
        [narrow(box), narrow(box_rows)],
        [narrow(1), narrow(1)],
        driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        swizzle.CU_TENSOR_MAP_SWIZZLE_NONE if atom_bytes else swizzle.CU_TENSOR_MAP_SWIZZLE_128B,
        driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
        driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )
    return ctypes.string_at(described.getPtr(), 128)


def launch(kernel: Kernel, operands: Sequence[Tensor | int | None], tiled: Sequence[Tiled] = ()) -> None:
    """The kernel gets a TMA tensor map for each of `tiled`, then `operands` as one struct."""
    if (compiler := build.ahead.get(None)) is not None:
        compiler.build(kernel.source)
        return
    assert isinstance(operands[0], Tensor)
    device = operands[0].device
    maps = [_tensor_map(matrix.data_ptr(), box_rows, *matrix.shape) for matrix, box_rows in tiled]
    words = [each.data_ptr() if isinstance(each, Tensor) else each or 0 for each in operands]
    arguments: list[Any] = [*map(ctypes.create_string_buffer, maps), (ctypes.c_uint64 * len(words))(*words)]
    addresses = (ctypes.c_void_p * len(arguments))(*map(ctypes.addressof, arguments))

    config, pdl, cluster = driver.CUlaunchConfig(), driver.CUlaunchAttribute(), driver.CUlaunchAttribute()
    pdl.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
    pdl.value.programmaticStreamSerializationAllowed = 1
    cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = kernel.cluster, 1, 1
    attributes = [pdl] * kernel.gpu.hopper + [cluster] * (kernel.cluster > 1)
    config.attrs, config.numAttrs = attributes, len(attributes)
    config.gridDimX, config.gridDimY, config.gridDimZ = kernel.blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = kernel.threads, 1, 1
    config.sharedMemBytes, config.hStream = kernel.shared_bytes, torch.cuda.current_stream(device).cuda_stream
    function = _loaded(kernel.name, kernel.source, kernel.shared_bytes, device)
    call(driver.cuLaunchKernelEx, config, function, ctypes.addressof(addresses), 0)
