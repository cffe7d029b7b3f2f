// The GEMM's consumers for 8-bit weights. WGMMA can take only its first operand from registers, which is where weights
// are widened. So this computes weight @ x.T: each warp has one panel of 16 columns, and all the rows of the tile.
//
// A thread has the sums of two neighbouring columns. In each slice of eight rows it has two of them. A warp without a
// panel must still take part in WGMMA, and repeats the last one.

constexpr int SUMS = BM / 2, OWN_ROWS = BM / 4, PANEL_BYTES = PANEL * ATOM;
// Few rows leave the registers to load cos, sin and the records before the main loop.
constexpr bool EARLY = BM <= 16;

// The first operands of the four WGMMAs in an atom. A transposed load gives a thread two columns at two places in K.
INLINE void widen_atom(uint4 (&weights)[4], u32 address) {
  UNROLL for (int half = 0; half < 2; ++half) {
    const uint4 bytes = load_matrices<true>(address + half * PANEL_BYTES / 2);
    weights[2 * half] = widen_transposed(bytes.x, bytes.y);
    weights[2 * half + 1] = widen_transposed(bytes.z, bytes.w);
  }
}

INLINE void release(u32 barrier) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) arrive(barrier);
}

// Two sets of registers take turns, so that one atom is widened while the one before it is multiplied.
INLINE void sum_span(float (&sums)[SUMS], float2 scale, int panel, Ring<X_STAGES>& x, Ring<W_STAGES>& w) {
  const u32 lane_start = shared_start() + W_START + panel * PANEL_BYTES + threadIdx.x % 32 * PANEL;
  u32 x_empty = 0;
  uint4 weights[2][4];
  ROLLED for (int pair = 0; pair < SPAN / (2 * ATOM); ++pair) {
    UNROLL for (int turn = 0; turn < 2; ++turn) {
      const int atom = turn % ATOMS;
      const bool follows = pair > 0 || turn > 0;
      if (atom == 0) w.wait_until_full();
      widen_atom(weights[turn], lane_start + (w.stage * ATOMS + atom) * W_BYTES);
      if (atom == 0) x.wait_until_full();
      const u64 b = descriptor_at(shared_start() + (x.stage * ATOMS + atom) * X_BYTES);
      UNROLL for (int part = 0; part < 4; ++part) {  // all must be ready before the fence
        uint4& a = weights[turn][part];
        asm volatile("" : "+r"(a.x), "+r"(a.y), "+r"(a.z), "+r"(a.w));
      }
      asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
      UNROLL for (int part = 0; part < 4; ++part)
          MULTIPLY(sums, weights[turn][part], b + 2 * part, follows || part > 0);
      asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
      // Only now have the loads of the weights surely ended. An arrival does not wait for them, and neither does TMA.
      if (atom == ATOMS - 1) release(w.empty()), w.advance();
      asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
      if (atom == 0 && follows) release(x_empty);
      if (atom == ATOMS - 1) x_empty = x.empty(), x.advance();
    }
  }
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  UNROLL for (int i = 0; i < SUMS; ++i) asm volatile("" : "+f"(sums[i])::"memory");
  release(x_empty);
  UNROLL for (int i = 0; i < SUMS; ++i) sums[i] *= i % 4 < 2 ? scale.x : scale.y;
}

// What the QKV epilogue reads for one row.
struct RowFacts {
  float2 rope;
  int record;
};

INLINE void multiply(const Operands& operands, int rows, int warp, Ring<X_STAGES> x, Ring<W_STAGES> w) {
  const int panel = min(warp, BN / PANEL - 1);
  for (Tiles tiles(rows); tiles.remain(); tiles.advance()) {
    const int top = tiles.top() + threadIdx.x % 4 * 2, n = tiles.first() + PANEL * panel + threadIdx.x % 32 / 4 * 2;
    float2 scale = make_float2(n < N ? WIDENED * __ldg(operands.scales + n) : 0,
                               n + 1 < N ? WIDENED * __ldg(operands.scales + n + 1) : 0);
    if (GAINS) {
      const u32 pair = gains_of(operands, n);
      scale.x *= widen(pair), scale.y *= widen(pair >> 16);
    }
    const auto row_of = [&](int nth) { return top + nth / 2 * 8 + nth % 2; };
    const auto facts_of = [&](int nth) {
      const int row = row_of(nth);
      return RowFacts{cos_sin_of(operands, row, row < rows, n), row < rows ? __ldg(operands.record + row) : 0};
    };
    constexpr int BATCH = EARLY ? OWN_ROWS : 8;  // rows whose loads are in flight together
    RowFacts facts[BATCH];
    UNROLL for (int nth = 0; EPILOGUE == QKV && EARLY && nth < BATCH; ++nth) facts[nth] = facts_of(nth);

    float sums[SUMS];
    if (SERIAL == 1) {
      sum_span(sums, scale, panel, x, w);
    } else {
      UNROLL for (int i = 0; i < SUMS; ++i) sums[i] = -0.0f;
      ROLLED for (int span = 0; span < SERIAL; ++span) {
        float part[SUMS];
        sum_span(part, scale, panel, x, w);
        UNROLL for (int i = 0; i < SUMS; ++i) sums[i] += part[i];
      }
    }
    if (warp != panel || n >= N) continue;

    UNROLL for (int nth = 0; nth < OWN_ROWS; ++nth) {
      if (EPILOGUE == QKV && !EARLY && nth % BATCH == 0)
        UNROLL for (int ahead = 0; ahead < BATCH; ++ahead) facts[ahead] = facts_of(nth + ahead);
      const int row = row_of(nth), at = nth / 2 * 4 + nth % 2;
      const float2 pair = biased(operands, n, sums[at], sums[at + 2]);
      if (row >= rows) continue;
      if (EPILOGUE == SWIGLU) {
        static_cast<u16*>(operands.out)[(u64(row) * N + n) / 2] = pack(swiglu(pair.x, pair.y), 0);
      } else if (EPILOGUE == QKV) {
        const RowFacts& row_facts = facts[nth % BATCH];
        u16* out = n < OUT ? static_cast<u16*>(operands.out) + u64(row) * OUT
                           : operands.layer + u64(u32(row_facts.record)) * RECORD - OUT;
        *reinterpret_cast<u32*>(out + n) = rotated(pair, row_facts.rope);
      } else {
        float* out = static_cast<float*>(operands.out) + tiles.split() * operands.split_stride + u64(row) * N + n;
        if (N % 2 == 0) {
          write(out, pair);
        } else {
          write(out, pair.x);
          if (n + 1 < N) write(out + 1, pair.y);
        }
      }
    }
  }
}
