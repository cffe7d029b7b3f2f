// Hopper's consumers for 16-bit weights. Each warpgroup multiplies 64 rows of x. WGMMA always reads 64, so past the
// X_ROWS that are loaded it reads whatever lies there, into sums that are never stored.

constexpr int QUADS = (SLICES + 3) / 4;  // a quad of lanes stores four slices of eight columns at a time
// RoPE repeats with each head, so a thread needs cos and sin for only so many of its slices.
constexpr int ROPES = HEAD > 0 && HEAD % 32 == 0 && HEAD < BN ? HEAD / 32 : QUADS;
// If there are registers to spare, cos and sin or the gains are loaded before the main loop.
constexpr int SPARE_REGISTERS = (REGISTERS > 0 ? REGISTERS : 512 / ((THREADS * BLOCKS + 127) / 128)) - BN / 2 - 32;
constexpr bool ROPE_EARLY = EPILOGUE == QKV && HEAD > 0 && 16 * ROPES <= SPARE_REGISTERS;
constexpr bool GAINS_EARLY = GAINS && BN <= 128;

INLINE int column_of(int first, int slice) { return first + 8 * slice + threadIdx.x % 4 * 2; }

template <int SHARERS>
INLINE void release(u32 empty) {
  const int lane = threadIdx.x % 32;
  if (SHARERS == 1 && lane == 0) arrive(empty);
  if (SHARERS > 1 && lane < SHARERS) arrive_at(lane, empty);
}

INLINE void release(u32 x_empty, u32 w_empty) { release<W_SHARERS>(w_empty), release<X_SHARERS>(x_empty); }

INLINE void sum_span(float (&sums)[BN / 2], int group, Ring<X_STAGES>& x, Ring<W_STAGES>& w) {
  u32 x_empty = 0, w_empty = 0;
  ROLLED for (int step = 0; step < STEPS; ++step, x.advance(), w.advance()) {
    const u64 a = descriptor_at(shared_start() + x.stage * ATOMS * X_BYTES + group * 64 * ATOM * 2);
    const u64 b = descriptor_at(shared_start() + W_START + w.stage * ATOMS * W_BYTES);
    w.wait_until_full();
    x.wait_until_full();
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    UNROLL for (int part = 0; part < 4 * ATOMS; ++part) {
      const int atom = part / 4, along = part % 4 * 2;  // descriptors count in units of 16 bytes
      MULTIPLY(sums, a + atom * (X_BYTES / 16) + along, b + atom * (W_BYTES / 16) + along, step > 0 || part > 0);
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(OVERLAP) : "memory");
    if (!OVERLAP)
      release(x.empty(), w.empty());
    else if (step > 0)
      release(x_empty, w_empty);
    x_empty = x.empty(), w_empty = w.empty();
  }
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  UNROLL for (int i = 0; i < BN / 2; ++i) asm volatile("" : "+f"(sums[i])::"memory");
  if (OVERLAP) release(x_empty, w_empty);
}

// These two are volatile, or the compiler would keep the values in registers as well.
INLINE void stash(u32 address, float4 v) {
  asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(address), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w));
}

INLINE float4 stashed(u32 address) {
  float4 v;
  asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];" : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w) : "r"(address));
  return v;
}

// Serial split-K needs a total beside each span's sum. A thread's last STASHED totals are in shared memory.
INLINE void sum_spans(float (&sums)[BN / 2], int group, Ring<X_STAGES>& x, Ring<W_STAGES>& w) {
  constexpr int KEPT = BN / 2 - STASHED;
  const auto place = [](int i) { return shared_start() + STASH + 16 * threadIdx.x + (i - KEPT) * 128 * CONSUMERS; };
  float totals[KEPT];
  UNROLL for (int i = 0; i < KEPT; ++i) totals[i] = -0.0f;
  UNROLL for (int i = KEPT; i < BN / 2; i += 4) stash(place(i), make_float4(-0.0f, -0.0f, -0.0f, -0.0f));
  ROLLED for (int span = 0; span < SERIAL; ++span) {
    sum_span(sums, group, x, w);
    UNROLL for (int i = 0; i < KEPT; ++i) totals[i] += sums[i];
    UNROLL for (int i = KEPT; i < BN / 2; i += 4) {
      const float4 old = stashed(place(i));
      stash(place(i), make_float4(old.x + sums[i], old.y + sums[i + 1], old.z + sums[i + 2], old.w + sums[i + 3]));
    }
  }
  UNROLL for (int i = 0; i < KEPT; ++i) sums[i] = totals[i];
  UNROLL for (int i = KEPT; i < BN / 2; i += 4) {
    const float4 total = stashed(place(i));
    sums[i] = total.x, sums[i + 1] = total.y, sums[i + 2] = total.z, sums[i + 3] = total.w;
  }
}

INLINE void store_plain(const Operands& operands, const float* sums, int row, bool wanted, int first, int split) {
  float* out = static_cast<float*>(operands.out) + split * operands.split_stride + u64(row) * N;
  constexpr int WIDE = N % 4 == 0 ? SLICES / 2 * 2 : 0;  // the slices that go out 16 bytes at a time
  UNROLL for (int slice = 0; slice < WIDE; slice += 2) {
    const bool odd = threadIdx.x & 1;
    const float *left = sums + 4 * slice, *right = left + 4;
    const float one = __shfl_xor_sync(WARP, odd ? left[0] : right[0], 1),
                two = __shfl_xor_sync(WARP, odd ? left[1] : right[1], 1);
    const int n = first + 8 * (slice + odd) + (threadIdx.x & 2) * 2;
    if (wanted && n < N)
      write(out + n, odd ? make_float4(one, two, right[0], right[1]) : make_float4(left[0], left[1], one, two));
  }
  UNROLL for (int slice = WIDE; slice < SLICES; ++slice) {
    const int n = column_of(first, slice);
    if (N % 2 == 0) {
      if (wanted && n < N) write(out + n, make_float2(sums[4 * slice], sums[4 * slice + 1]));
    } else {
      if (wanted && n < N) write(out + n, sums[4 * slice]);
      if (wanted && n + 1 < N) write(out + n + 1, sums[4 * slice + 1]);
    }
  }
}

// Unlike the other epilogues, this stores both of the thread's rows in one call.
INLINE void store_swiglu(const Operands& operands, const float* sums, int row, int rows, int first) {
  const auto gated = [&](int at) {
    const float2 pair = biased(operands, column_of(first, at / 4), sums[at], sums[at + 1]);
    return swiglu(pair.x, pair.y);
  };
  const auto both = [&](int slice) { return slice < SLICES ? pack(gated(4 * slice), gated(4 * slice + 2)) : 0; };
  UNROLL for (int base = 0; base < SLICES; base += 4) {
    const uint4 packed = transposed(both(base), both(base + 1), both(base + 2), both(base + 3));
    const int slice = base + threadIdx.x % 4, n = first + 8 * slice;
    UNROLL for (int half = 0; half < 2; ++half) {
      u16* out = static_cast<u16*>(operands.out) + (u64(row + 8 * half) * N + n) / 2;
      const u32 bytes = half ? 0x7632 : 0x5410;
      if (row + 8 * half < rows && slice < SLICES && n < N)
        *reinterpret_cast<uint2*>(out) =
            make_uint2(__byte_perm(packed.x, packed.y, bytes), __byte_perm(packed.z, packed.w, bytes));
    }
  }
}

// The cosines and sines of a whole slice. Loads of 16 bytes take a quarter of the time that single numbers would.
struct Rope {
  float4 cos = {1, 1, 1, 1}, sin = {};
};

INLINE Rope rope_of(const Operands& operands, int row, bool wanted, int n) {
  if (!wanted) return Rope();
  const float4* rope = reinterpret_cast<const float4*>(operands.cos_sin + row * HEAD) + u32(n) % max(HEAD, 1) / 8;
  return Rope{__ldg(rope), __ldg(rope + HEAD / 8)};
}

// The first column of the slice that this thread stores.
INLINE int slice_start(int first, int quad) { return first + 32 * quad + threadIdx.x % 4 * 8; }

INLINE float4 transposed(float a, float b, float c, float d) {
  const uint4 words = transposed(__float_as_uint(a), __float_as_uint(b), __float_as_uint(c), __float_as_uint(d));
  return reinterpret_cast<const float4&>(words);
}

INLINE void store_qkv(const Operands& operands, const float* sums, int row, bool wanted, int first, int record,
                      const Rope* ropes) {
  u16 *query = static_cast<u16*>(operands.out) + u64(row) * OUT, *cached = operands.layer + u64(record) * RECORD - OUT;
  UNROLL for (int quad = 0; quad < QUADS; ++quad) {
    float2 p[4] = {};
    UNROLL for (int slice = 4 * quad; slice < min(4 * quad + 4, SLICES); ++slice) p[slice % 4] =
        biased(operands, column_of(first, slice), sums[4 * slice], sums[4 * slice + 1]);
    const int n = slice_start(first, quad);
    uint4 packed;
    if (HEAD == 0) {
      packed = transposed(pack(p[0].x, p[0].y), pack(p[1].x, p[1].y), pack(p[2].x, p[2].y), pack(p[3].x, p[3].y));
    } else {
      const auto [cos, sin] =
          ROPE_EARLY && is_rotated(n) ? ropes[quad % ROPES] : rope_of(operands, row, wanted && is_rotated(n), n);
      const float4 even = transposed(p[0].x, p[1].x, p[2].x, p[3].x), odd = transposed(p[0].y, p[1].y, p[2].y, p[3].y);
      packed = {rotated({even.x, odd.x}, {cos.x, sin.x}), rotated({even.y, odd.y}, {cos.y, sin.y}),
                rotated({even.z, odd.z}, {cos.z, sin.z}), rotated({even.w, odd.w}, {cos.w, sin.w})};
    }
    if (wanted && n < min(first + BN, N)) *reinterpret_cast<uint4*>((n < OUT ? query : cached) + n) = packed;
  }
}

INLINE void consume(const Operands& operands, int rows, int warp, Ring<X_STAGES> x, Ring<W_STAGES> w) {
  for (Tiles tiles(rows); tiles.remain(); tiles.advance()) {
    const int top = tiles.top() + 16 * warp, row = top + threadIdx.x % 32 / 4, first = tiles.first();
    int records[2];
    Rope ropes[2][ROPES];
    if (EPILOGUE == QKV) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const bool wanted = row + 8 * half < rows;
        records[half] = wanted ? operands.record[row + 8 * half] : 0;
        UNROLL for (int quad = 0; ROPE_EARLY && quad < ROPES; ++quad) ropes[half][quad] =
            rope_of(operands, row + 8 * half, wanted && first < (N + OUT) / 2, slice_start(first, quad));
      }
    }
    u32 gains[SLICES];
    UNROLL for (int slice = 0; GAINS_EARLY && slice < SLICES; ++slice) gains[slice] =
        gains_of(operands, column_of(first, slice));
    float sums[BN / 2];
    if (SERIAL == 1)
      sum_span(sums, warp / 4, x, w);
    else
      sum_spans(sums, warp / 4, x, w);
    UNROLL for (int slice = 0; GAINS && slice < SLICES; ++slice) {
      const u32 pair = GAINS_EARLY ? gains[slice] : gains_of(operands, column_of(first, slice));
      UNROLL for (int i = 0; i < 4; ++i) sums[4 * slice + i] *= widen(pair >> i % 2 * 16);
    }
    if (EPILOGUE == SWIGLU && top < rows) store_swiglu(operands, sums, row, rows, first);
    UNROLL for (int half = 0; half < 2; ++half) {
      if (top + 8 * half >= rows) continue;
      const int out_row = row + 8 * half;
      if (EPILOGUE == PLAIN) store_plain(operands, sums + 2 * half, out_row, out_row < rows, first, tiles.split());
      if (EPILOGUE == QKV)
        store_qkv(operands, sums + 2 * half, out_row, out_row < rows, first, records[half], ropes[half]);
    }
  }
}
