"""Widens NVFP4 and MXFP8 to 16 bits, two weights in each instruction. The results are those of `load_packed`.

A *word* is 16 bits of an atom's line, so it has codes of an even output and of the next one. Even and odd outputs
have a dot each. So nothing moves between threads on the way from shared memory to the tensor cores.

A code's sign and magnitude are put into a 16-bit float as they are. That makes it too small by a power of two, which
the group scale makes up for as far as it can. `remaining_factor` is the rest.
"""

from functools import cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from loopserve.ops import Matrix
from loopserve.ops.packed import MXFP8, NVFP4, PackedMatrix
from loopserve.ops.triton.launch import Pointer, Value
from loopserve.ops.triton.packed import ATOM, PANEL


class _Float(NamedTuple):
    name: str
    mantissa: int
    bias: int


_E2M1, _E4M3 = _Float("e2m1", 1, 1), _Float("e4m3", 3, 7)
_WIDE = {torch.float16: _Float("f16x2", 10, 15), torch.bfloat16: _Float("bf16x2", 7, 127)}
_SIGNS = 0x8000
_SELECT = 0xE4  # for `lop3`: the first operand's bits where the third has ones, and elsewhere the second's


def _both(bits: int) -> str:
    """A constant with these bits in each half of a register."""
    return f"{bits * 0x10001:#x}"


def _shift(target: str, source: str, left: int) -> str:
    return f"shl.b32 {target}, {source}, {left};" if left >= 0 else f"shr.u32 {target}, {source}, {-left};"


def _multiply(target: str, factor: str, wide: _Float) -> str:
    """Cards before Hopper have no plain multiplication in bfloat16. Adding -0 changes nothing."""
    return f"mov.b32 zero, {_both(_SIGNS)}; fma.rn.{wide.name} {target}, t, {factor}, zero;"


def _times_power(exponent: int, wide: _Float) -> str:
    """Multiplies `t` by a power of two, in steps that the format can hold."""
    steps = [wide.bias] * (exponent // wide.bias) + [exponent % wide.bias]
    return "".join(
        f"mov.b32 u, {_both(step + wide.bias << wide.mantissa)};{_multiply('t', 'u', wide)}" for step in steps
    )


def _program(body: str) -> str:
    return f"{{ .reg .b32 t, u, v, zero; {body} }}"


EITHER = tl.constexpr(_program("prmt.b32 t, $3, $3, 0x30; prmt.b32 $0, $1, $2, t;"))


def _codes(at: int, bits: int, small: _Float, wide: _Float) -> str:
    """Widens the codes at this bit of two words, and multiplies them by their scales."""
    to_sign, to_magnitude, signs = 16 - bits - at, wide.mantissa - small.mantissa - at, _SIGNS
    wanted, gap = _SIGNS | (1 << bits - 1) - 1 << to_magnitude + at, to_sign - to_magnitude
    first = to_sign
    if gap > bits == 4:  # both signs of a byte can be moved clear of both magnitudes, so its two codes share that work
        first, signs = (gap, 0x88 << gap) if at < 8 else (0, 0x8800)
    body = _shift("t", "$1", first) + _shift("u", "$1", first - gap) + f"lop3.b32 t, t, u, {_both(signs)}, {_SELECT};"
    body += _shift("t", "t", to_sign - first) + f"and.b32 t, t, {_both(wanted)};"
    return _program(body + _multiply("$0", "$2", wide))


class Widening(NamedTuple):
    """The PTX that widens one format to one dtype."""

    scales: str
    """From the four bytes of an output's group scales in an atom, to each of those scales in 16 bits."""
    codes: tuple[str, ...]
    """For each code of a word, from the lowest."""
    remaining_factor: float


@cache
def _widening(is_nvfp4: bool, wide: _Float) -> Widening:
    if not is_nvfp4:  # its two scales are in 16 bits, and at most 1
        scale = f"mov.b32 t, $1;{_times_power(wide.bias - _E4M3.bias, wide)}prmt.b32 $0, t, t, $2;"
        return Widening(_program(scale), tuple(_codes(at, 8, _E4M3, wide) for at in (0, 8)), 1.0)
    scale, left, raised = "", wide.mantissa - _E4M3.mantissa, wide.bias - 9  # an E4M3 scale is below 2^9
    for byte in range(2):  # `v` gets scales 0 and 2, and `t` scales 1 and 3
        scale += "mov.b32 v, t;" * byte + _shift("t", "$1", left - 8 * byte) + f"and.b32 t, t, {_both(0x7F << left)};"
        scale += _times_power(wide.bias - _E4M3.bias + raised, wide)
    codes = tuple(_codes(at, 4, _E2M1, wide) for at in range(0, 16, 4))
    return Widening(_program(scale + "prmt.b32 $0, v, t, $2;"), codes, 2.0 ** (wide.bias - _E2M1.bias - raised))


def widening(weight: Matrix) -> Widening | None:
    """None for a matrix that cannot be widened in pairs."""
    if isinstance(weight, PackedMatrix) and weight.format in (NVFP4, MXFP8) and weight.dtype in _WIDE:
        return _widening(weight.format == NVFP4, _WIDE[weight.dtype])
    return None


@triton.jit
def _as_if_loaded(weight: Pointer, values: Value) -> Value:
    """Triton keeps a dot's operand in registers only if all that it is computed from was loaded. This reads nothing."""
    index = tl.arange(0, values.shape[0])
    return tl.load(weight.to(tl.pointer_type(values.dtype)) + index, index < 0, values)


@triton.jit
def selectors(weight: Pointer, CODES: tl.constexpr) -> tuple[Value, Value]:
    """The operands of `prmt` that pick each group's scale, and the low or the high code of a byte."""
    GROUPS: tl.constexpr = len(CODES)
    group = tl.arange(0, GROUPS)
    half = group if GROUPS == 2 else group % 2 * 2 + group // 2
    return _as_if_loaded(weight, 0x1010 + 0x2222 * half), _as_if_loaded(weight, 0x3210 + 0x4444 * tl.arange(0, 2))


@triton.jit
def _weights(
    words: Value,
    stored: Value,
    groups: Value,
    sides: Value,
    inputs: Value,
    OUTPUT: tl.constexpr,
    SCALES: tl.constexpr,
    CODES: tl.constexpr,
) -> Value:
    """[pair, input], for the even or the odd output of each pair. `words` is [pair, group, line]."""
    operands = [stored[:, None], groups[None, :]]
    scales = tl.inline_asm_elementwise(SCALES, "=r,r,r", operands, tl.uint32, True, 1).to(tl.uint16)[:, :, None]
    if len(CODES) == 2:
        weights = tl.inline_asm_elementwise(CODES[OUTPUT], "=r,r,r", [words, scales], inputs.dtype, True, 2)
    else:  # a group's high codes follow its low ones. `tl.join` would change the order of the sums in some tiles.
        low = tl.inline_asm_elementwise(CODES[2 * OUTPUT], "=r,r,r", [words, scales], inputs.dtype, True, 2)
        high = tl.inline_asm_elementwise(CODES[2 * OUTPUT + 1], "=r,r,r", [words, scales], inputs.dtype, True, 2)
        halves = [low[:, :, None, :], high[:, :, None, :], sides.to(tl.int16)[None, None, :, None]]
        weights = tl.inline_asm_elementwise(EITHER, "=r,r,r,r", halves, inputs.dtype, True, 2)
    return tl.reshape(weights, (words.shape[0], ATOM))


@triton.jit
def add_atom(
    even: Value,
    odd: Value,
    atoms: Pointer,
    inputs: Value,
    groups: Value,
    sides: Value,
    SCALES: tl.constexpr,
    CODES: tl.constexpr,
) -> tuple[Value, Value]:
    """Adds one atom's products to the sums of the even and the odd outputs, which are [pair of outputs, row].

    `atoms` has that atom of each panel. It is loaded in the order of memory, or else each line would be a request.
    """
    PAIRS: tl.constexpr = even.shape[0]
    GROUPS: tl.constexpr = len(CODES)
    LINES: tl.constexpr = 2 * ATOM // GROUPS
    words = tl.load(atoms.to(tl.pointer_type(tl.uint16))[:, None] + tl.arange(0, LINES * PANEL // 2)[None, :])
    words = tl.permute(tl.reshape(words, (atoms.shape[0], LINES, PANEL // 2)), (0, 2, 1))
    words = tl.reshape(words, (PAIRS, GROUPS, LINES // GROUPS))
    after = (atoms + LINES * PANEL).to(tl.pointer_type(tl.uint32))
    of_even, of_odd = tl.split(tl.reshape(tl.load(after[:, None] + tl.arange(0, PANEL)[None, :]), (PAIRS, 2)))
    even = tl.dot(_weights(words, of_even, groups, sides, inputs, 0, SCALES, CODES), inputs, even)
    odd = tl.dot(_weights(words, of_odd, groups, sides, inputs, 1, SCALES, CODES), inputs, odd)
    return even, odd
