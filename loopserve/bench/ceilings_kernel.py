"""A kernel that only reads. PyTorch's own sum does not reach the card's bandwidth."""

import triton
import triton.language as tl
from torch import Tensor

from loopserve.ops.triton.launch import Pointer

_BLOCK = 8192


@triton.jit
def _read(data: Pointer, sums: Pointer, BLOCK: tl.constexpr) -> None:
    block = tl.program_id(0)
    tl.store(sums + block, tl.sum(tl.load(data + block.to(tl.int64) * BLOCK + tl.arange(0, BLOCK))))


def read_all(data: Tensor) -> None:
    blocks = len(data) // _BLOCK
    _read[(blocks,)](data, data.new_empty(blocks), _BLOCK, num_warps=8)
