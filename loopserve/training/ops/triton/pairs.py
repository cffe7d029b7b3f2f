"""Columns that alternate, as gate and up do, and the channels that RoPE turns together."""

import triton
import triton.language as tl

from loopserve.ops.triton.launch import Pointer, Value


@triton.jit
def split_pairs(x: Value) -> Value:
    return tl.split(tl.reshape(x, (x.shape[0] // 2, 2)))


@triton.jit
def load_pairs(pointers: Pointer, inside: Value) -> Value:
    """The even and the odd columns, in float32. One contiguous load is much faster than two strided ones."""
    return split_pairs(tl.load(pointers, inside, 0.0).to(tl.float32))
