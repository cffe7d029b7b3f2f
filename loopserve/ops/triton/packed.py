"""Widens packed weights inside a Triton kernel. `ops.packed` describes the formats and their layout."""

import triton
import triton.language as tl

from loopserve.ops import Matrix, limits
from loopserve.ops.packed import Codes, PackedMatrix
from loopserve.ops.triton.launch import Pointer, Value

ATOM, PANEL = tl.constexpr(limits.ATOM), tl.constexpr(limits.PANEL)
INT8, E4M3, E2M1 = (tl.constexpr(int(codes)) for codes in (Codes.INT8, Codes.E4M3, Codes.E2M1))


def packed_constants(weight: Matrix) -> tuple[int, ...] | None:
    """The FORMAT of `load_packed`."""
    if not isinstance(weight, PackedMatrix):
        return None
    stored = weight.format
    return int(stored.codes), stored.group, int(stored.has_zero_points), stored.code_bytes, weight.panels.shape[2]


@triton.jit
def _small_float(bits: Value, MANTISSA: tl.constexpr, EXPONENT: tl.constexpr) -> Value:
    """In float32, by way of float16's bits, which have room for both formats and treat subnormal numbers alike."""
    SIGN: tl.constexpr = 1 << MANTISSA + EXPONENT
    bits = bits.to(tl.uint16)
    half = (bits & SIGN) << 15 - MANTISSA - EXPONENT | (bits & SIGN - 1) << 10 - MANTISSA
    return half.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * (1 << 16 - (1 << EXPONENT - 1))


@triton.jit
def load_packed(
    panels: Pointer, n: Value, k: Value, inside: Value, dtype: tl.constexpr, K: tl.constexpr, FORMAT: tl.constexpr
) -> Value:
    """The weights of outputs `n` and inputs `k`, without their outputs' scales, and zero where not `inside`."""
    CODES: tl.constexpr = FORMAT[0]
    GROUP: tl.constexpr = FORMAT[1]
    ZERO_POINTS: tl.constexpr = FORMAT[2]
    CODE_BYTES: tl.constexpr = FORMAT[3]
    ATOM_BYTES: tl.constexpr = FORMAT[4]
    atom = panels + (n // PANEL * tl.cdiv(K, ATOM) + k // ATOM) * ATOM_BYTES
    if CODE_BYTES == PANEL * ATOM:
        code = tl.load(atom + k % ATOM * PANEL + n % PANEL, inside, 0)
    else:
        code = tl.load(atom + (k % ATOM // 16 * 8 + k % 8) * PANEL + n % PANEL, inside, 0) >> k // 8 % 2 * 4 & 15
    if CODES == INT8:
        weight = code.to(tl.int8, bitcast=True).to(tl.float32)
    else:
        group = n % PANEL * (ATOM // GROUP) + k % ATOM // GROUP
        if CODES == E2M1:
            weight = _small_float(code, 1, 2) * _small_float(tl.load(atom + CODE_BYTES + group, inside, 0), 3, 4)
        else:
            scale = (atom + CODE_BYTES).to(tl.pointer_type(dtype)) + group * (1 + ZERO_POINTS)
            if CODES == E4M3:
                weight = _small_float(code, 3, 4)
            elif ZERO_POINTS:
                weight = code.to(tl.float32) - tl.load(scale + 1, inside, 0.0).to(tl.float32)
            else:
                weight = code.to(tl.float32) - 8
            weight *= tl.load(scale, inside, 0.0).to(tl.float32)
    return weight.to(dtype)
