// The epilogue of a GEMM that computes weight @ x.T, in which a warp has panels of 16 columns by SLICES slices of eight
// rows. In a panel, a thread has the sums of two neighbouring columns, and two rows in each slice.

constexpr int SUMS = 4 * SLICES, OWN_ROWS = 2 * SLICES;

// The warp has finished with a stage.
INLINE void release(u32 barrier) {
  __syncwarp();
  if (threadIdx.x % 32 == 0) arrive(barrier);
}

// What the QKV epilogue reads for one row.
struct RowFacts {
  float2 rope;
  int record;
};

struct Panel {
  // Few rows leave the registers to load cos, sin and the records before the main loop.
  static constexpr bool EARLY = BM <= 16;
  static constexpr int BATCH = EARLY ? OWN_ROWS : 8;  // rows whose loads are in flight together
  int top, n;
  float2 scale;
  RowFacts facts[BATCH];

  // The weights may stack several matrices, of which this one starts at output `base`.
  INLINE void start(const Operands& operands, int rows, int first_row, int first_column, int base = 0) {
    top = first_row + threadIdx.x % 4 * 2, n = first_column + threadIdx.x % 32 / 4 * 2;
    const float* scales = operands.scales + base;
    const auto scale_of = [&](int column) { return !CODES ? 1 : column < N ? SHRUNK * __ldg(scales + column) : 0; };
    scale = make_float2(scale_of(n), scale_of(n + 1));
    if (GAINS) {
      const u32 pair = gains_of(operands, n);
      scale.x *= widen(pair), scale.y *= widen(pair >> 16);
    }
    if (EARLY) load_facts(operands, rows, 0);
  }

  INLINE int row_of(int nth) const { return top + nth / 2 * 8 + nth % 2; }

  INLINE void load_facts(const Operands& operands, int rows, int from) {
    UNROLL for (int nth = from; EPILOGUE == QKV && nth < min(from + BATCH, OWN_ROWS); ++nth) {
      const int row = row_of(nth);
      facts[nth % BATCH] = {cos_sin_of(operands, row, row < rows, n), row < rows ? __ldg(operands.record + row) : 0};
    }
  }

  // Scale a span's sums and add them to the total, which starts at -0.
  INLINE void add_span(float (&total)[SUMS], const float (&span)[SUMS]) const {
    UNROLL for (int i = 0; i < SUMS; ++i) {
      const float scaled = span[i] * (i % 4 < 2 ? scale.x : scale.y);
      total[i] = SERIAL > 1 ? total[i] + scaled : scaled;
    }
  }

  INLINE void store(const Operands& operands, int rows, int split, const float (&sums)[SUMS]) {
    if (n >= N) return;
    UNROLL for (int nth = 0; nth < OWN_ROWS; ++nth) {
      if (!EARLY && nth % BATCH == 0) load_facts(operands, rows, nth);
      const int row = row_of(nth), at = nth / 2 * 4 + nth % 2;
      const float2 pair = biased(operands, n, sums[at], sums[at + 2]);
      if (row >= rows) continue;
      if (EPILOGUE == SWIGLU) {
        static_cast<u16*>(operands.out)[(u64(row) * N + n) / 2] = pack(swiglu(pair.x, pair.y), 0);
      } else if (EPILOGUE == ROUNDED) {
        static_cast<u32*>(operands.out)[(u64(row) * N + n) / 2] = pack(pair.x, pair.y);
      } else if (EPILOGUE == QKV) {
        const RowFacts& row_facts = facts[nth % BATCH];
        u16* out = n < OUT ? static_cast<u16*>(operands.out) + u64(row) * OUT
                           : operands.layer + u64(u32(row_facts.record)) * RECORD - OUT;
        *reinterpret_cast<u32*>(out + n) = rotated(pair, row_facts.rope);
      } else {
        float* out = static_cast<float*>(operands.out) + split * operands.split_stride + u64(row) * N + n;
        if (N % 2 == 0) {
          write(out, pair);
        } else {
          write(out, pair.x);
          if (n + 1 < N) write(out + 1, pair.y);
        }
      }
    }
  }
};
