// Widens packed weights in registers. ops/packed.py describes the formats and their layout.
//
// The weights are an MMA's first operand, with its rows in the order of `widen_transposed`. So a thread has two
// neighbouring outputs, the even and the odd one. Each 16-bit float comes out as its weight over SHRUNK.

enum Codes { INT8 = 1, E4M3, E2M1, INT4 };

constexpr float SHRUNK = CODES == INT8 ? WIDENED : CODES == E2M1 ? 128 : 1;
constexpr int CODE_BYTES = PANEL * ATOM / (CODES >= E2M1 ? 2 : 1), SCALE_BYTES = (ATOM_BYTES - CODE_BYTES) / PANEL;
constexpr int MANTISSA = BRAIN ? 7 : 10, BIAS = BRAIN ? 127 : 15;
constexpr u32 SIGNS = 0x80008000, TWICE = 0x00010001;

// In both halves of a word.
__device__ constexpr u32 two_to_the(int power) { return u32(power + BIAS << MANTISSA) * TWICE; }

// The floats of BITS bits, FRACTION of them after the point, from bit AT of each half of a word. Their bits are only
// moved, so they come out smaller by the difference of the two exponents' biases, and subnormal numbers stay right.
template <int BITS, int FRACTION, int AT>
INLINE u32 moved(u32 word) {
  constexpr int SIGN = 16 - BITS - AT, REST = MANTISSA - FRACTION - AT;
  constexpr u32 MAGNITUDE = ((1 << BITS - 1) - 1 << MANTISSA - FRACTION) * TWICE;
  if constexpr (BRAIN && BITS == 4)  // one multiplication makes both shifts, since the copies do not overlap
    return (word & (15 << AT) * TWICE) * ((1 << SIGN) + (1 << REST)) & (SIGNS | MAGNITUDE);
  else if constexpr (REST < 0)
    return masked_xor<SIGNS>(word << SIGN, word >> -REST & MAGNITUDE);
  else
    return masked_xor<SIGNS>(word << SIGN, word << REST & MAGNITUDE);
}

// One output's factor and zero point for each of an atom's four MMAs, each in both halves of a word.
struct GroupScales {
  u32 factors[4], zeros[4];

  // Codes become the low bits of the float at which steps are 1, so subtracting that float's own is exact.
  static constexpr u32 WHOLE = two_to_the(MANTISSA), MINUS_ONE = two_to_the(0) | SIGNS;

  GroupScales() = default;
  INLINE GroupScales(const u16* halves) {
    if (CODES == E2M1) {  // bytes in E4M3 without a sign. Their factors also make up for `moved`, but for SHRUNK.
      UNROLL for (int odd = 0; odd < 2; ++odd) {
        const u32 bytes = __byte_perm(halves[0] | u32(halves[1]) << 16, 0, odd ? 0x4341 : 0x4240);
        const u32 scales = times(bytes << MANTISSA - 3, two_to_the(BIAS - 7));
        const u32 pair = times(scales, two_to_the(BIAS - 8));
        factors[odd] = half_twice(pair, 0), factors[odd + 2] = half_twice(pair, 1);
      }
      return;
    }
    UNROLL for (int part = 0; part < 4; ++part) {
      const int at = 16 * part / max(GROUP, 1) * (1 + ZERO_POINTS);
      const u32 scale = half_twice(halves[at], 0);
      factors[part] = CODES == E4M3 ? times(scale, two_to_the(BIAS - 7)) : scale;
      zeros[part] = ZERO_POINTS ? multiply_add(half_twice(halves[at + 1], 0), MINUS_ONE, WHOLE | SIGNS)
                                : (WHOLE | SIGNS) + 8 * TWICE;
    }
  }

  // The codes from bit AT of each half of a word.
  template <int AT>
  INLINE u32 widen(u32 word, int part) const {
    if constexpr (CODES == INT4)
      word = multiply_add(masked_xor<15 * TWICE>(word >> AT, WHOLE), two_to_the(0), zeros[part]);
    else if constexpr (CODES == E2M1)
      word = moved<4, 1, AT % 8>(word >> AT / 8 * 8);
    else if constexpr (AT % 8 == 0)
      word = moved<8, 3, AT>(word);
    return times(word, factors[part]);
  }
};

// One panel's atom in registers, still packed.
struct PackedAtom {
  u32 words[8];
  GroupScales even, odd;

  INLINE void load(u32 address) {
    const int lane = threadIdx.x % 32;
    UNROLL for (int at = 0; at < CODE_BYTES; at += 32 * PANEL)
        reinterpret_cast<uint4*>(words)[at / (32 * PANEL)] = load_matrices<true>(address + at + lane * PANEL);
    if constexpr (GROUP > 0) {
      struct alignas(SCALE_BYTES < 8 ? 2 * SCALE_BYTES : 16) Pair {
        u16 of[2][SCALE_BYTES / 2 + !SCALE_BYTES];
      };
      const Pair pair = reinterpret_cast<const Pair*>(shared_memory + (address - shared_start()) + CODE_BYTES)[lane / 4];
      even = GroupScales(pair.of[0]), odd = GroupScales(pair.of[1]);
    }
  }

  // The first operand of one of its four MMAs.
  INLINE uint4 widen(int part) const {
    constexpr int LATE = CODES >= E2M1 ? 4 : 0;  // the bit at which the later eight inputs start
    const u32 early = words[LATE ? part : 2 * part], late = words[LATE ? part : 2 * part + 1];
    if constexpr (CODES == INT8) return widen_transposed(early, late);
    return make_uint4(even.widen<0>(early, part), odd.widen<8>(early, part), even.widen<LATE>(late, part),
                      odd.widen<8 + LATE>(late, part));
  }
};
