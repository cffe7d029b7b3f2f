"""Cards that kernels are compiled for, by compute capability."""

from loopserve.ops.tiles import GpuInfo

CARDS = {
    80: GpuInfo(108, 163 * 1024, False, "80"),  # A100
    86: GpuInfo(82, 99 * 1024, False, "86"),  # RTX 3090
    89: GpuInfo(128, 99 * 1024, False, "89"),  # RTX 4090
    90: GpuInfo(132, 227 * 1024, True, "90a"),  # H100
    100: GpuInfo(148, 227 * 1024, True, "100"),  # B200
    120: GpuInfo(170, 99 * 1024, True, "120"),  # RTX 5090
    121: GpuInfo(48, 99 * 1024, True, "121"),  # DGX Spark
}
