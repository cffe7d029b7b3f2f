"""Random bits that are a hash of where they are used."""

import triton
import triton.language as tl

from loopserve.ops.triton.launch import Value


@triton.jit
def _mix(x: Value) -> Value:
    x = (x ^ (x >> 16)) * 0x21F0AAAD
    x = (x ^ (x >> 15)) * 0x735A2D97
    return x ^ (x >> 15)


@triton.jit
def hashed(key_low: Value, key_high: Value, position: Value, index: Value) -> Value:
    first = _mix(key_low.to(tl.uint32) ^ _mix(position.to(tl.uint32)))
    second = _mix(key_high.to(tl.uint32) + _mix(first))
    return _mix(_mix(index.to(tl.uint32) ^ first) ^ second)
