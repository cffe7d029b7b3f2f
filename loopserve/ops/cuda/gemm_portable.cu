// The GEMM for compute capability 8.0 and later, for 16-bit and packed weights. It computes weight @ x.T, so that few
// rows waste little of an MMA and weights are widened once for all of a warp's rows.
//
// The last LOADERS threads copy x and weights into a ring of STAGES, each with ATOMS atoms of K, and run ahead into the
// block's next tile. The first warps multiply, each WARP_PANELS panels by SLICES slices. With large tiles, all do both.

constexpr int ROW_WARPS = BM / (8 * SLICES), MULTIPLIERS = ROW_WARPS * BN / (PANEL * WARP_PANELS);
constexpr int X_BYTES = ATOMS * BM * 2 * ATOM, PANEL_BYTES = ATOMS * (CODES ? ATOM_BYTES : PANEL * 2 * ATOM);
constexpr int STAGE_BYTES = (X_BYTES + BN / PANEL * PANEL_BYTES + 127) / 128 * 128;
constexpr bool EVEN = PARALLEL * SERIAL * SPAN == K;  // no step reaches past K

struct Matrices {
  const char *x, *weight;
};

INLINE u32 loader_index() { return threadIdx.x - (THREADS - LOADERS); }

// Where 16 bytes of a 16-bit matrix lie. One load reads eight lines, APART from each other, which the swizzle spreads
// over the banks.
template <int LINES, int APART>
INLINE int place_of(int line, int piece) {
  return (piece / 8 * LINES + line) * 2 * ATOM + 16 * (piece % 8 ^ line / APART % 8);
}

// Lines from `count` on are not loaded. Their sums are never stored.
template <int LINES, int APART>
INLINE void load_lines(u32 target, const char* matrix, int first, int count, int k) {
  constexpr int PIECES = 8 * ATOMS;
  const int piece = loader_index() % PIECES, own_line = loader_index() / PIECES;
  const bool inside = EVEN || k + 8 * piece < K;
  const char* source = matrix + 2 * (u64(first + own_line) * K + (inside ? k + 8 * piece : 0));
  UNROLL for (int base = 0; base < LINES; base += LOADERS / PIECES) {
    const int line = base + own_line;
    if (line < min(LINES, count - first))
      copy_or_zero(target + place_of<LINES, APART>(line, piece), source + 2ull * base * K, inside);
  }
}

INLINE void load_panels(u32 target, const char* panels, int first, int k) {
  constexpr int PIECES = PANEL_BYTES / 16, ROW_BYTES = (K + ATOM - 1) / ATOM * ATOM_BYTES;
  const u32 begin = u32(k) / ATOM * ATOM_BYTES, count = min(BN / PANEL, u32(N - first + PANEL - 1) / PANEL);
  const char* source = panels + u64(u32(first) / PANEL) * ROW_BYTES + begin;
  UNROLL for (int base = 0; base < BN / PANEL * PIECES; base += LOADERS) {
    const u32 index = base + loader_index(), panel = index / PIECES, along = index % PIECES * 16;
    const bool inside = EVEN || begin + along < ROW_BYTES;
    if (panel < count) copy_or_zero(target + 16 * index, inside ? source + (panel * ROW_BYTES + along) : panels, inside);
  }
}

// A cursor over the steps of all this block's tiles.
struct Loader {
  Tiles tiles;
  int top, first, k, steps_left;

  INLINE Loader(int rows) : tiles(rows) { start_tile(); }
  INLINE void start_tile() {
    steps_left = tiles.remain() ? SERIAL * STEPS : 0;
    if (steps_left) top = tiles.top(), first = tiles.first(), k = tiles.split() * SPAN;
  }
  INLINE void advance() {
    k += ATOMS * ATOM;
    if (--steps_left == 0) tiles.advance(), start_tile();
  }
  INLINE void load_x(const Matrices& matrices, int rows, int stage) const {
    load_lines<BM, 1>(shared_start() + stage * STAGE_BYTES, matrices.x, top, rows, k);
  }
  INLINE void load_weights(const Matrices& matrices, int stage) const {
    const u32 target = shared_start() + stage * STAGE_BYTES + X_BYTES;
    if constexpr (CODES)
      load_panels(target, matrices.weight, first, k);
    else
      load_lines<BN, 2>(target, matrices.weight, first, N, k);
  }
};

// The memory bus would be idle from this block's last read until the next kernel's first.
INLINE void prefetch_to_l2(const Upcoming& upcoming, u32 own) {
  ROLLED for (int nth = loader_index() / 32; nth < PREFETCHES; nth += LOADERS / 32) {
    const u32 piece = __shfl_sync(WARP, own, nth);
    for (int at = threadIdx.x % 32 * PREFETCH_LINE; piece < upcoming.limit && at < PIECE_BYTES; at += 32 * PREFETCH_LINE)
      asm volatile("prefetch.global.L2 [%0];" ::"l"(upcoming.start + u64(piece) * PIECE_STRIDE + at));
  }
}

INLINE void multiply_stage(float (&sums)[WARP_PANELS][SUMS], u32 stage, int first_slice, int first_panel) {
  const int lane = threadIdx.x % 32;
  UNROLL for (int atom = 0; atom < ATOMS; ++atom) {
    uint4 weights[WARP_PANELS][4];
    UNROLL for (int panel = 0; panel < WARP_PANELS; ++panel) {
      if constexpr (CODES) {
        widen_atom(weights[panel], stage + X_BYTES + (first_panel + panel) * PANEL_BYTES + atom * ATOM_BYTES);
      } else {
        const int line = PANEL * (first_panel + panel) + lane % 8 * 2 + lane / 8 % 2;
        UNROLL for (int part = 0; part < 4; ++part) weights[panel][part] =
            load_matrices<false>(stage + X_BYTES + place_of<BN, 2>(line, 8 * atom + 2 * part + lane / 16));
      }
    }
    UNROLL for (int part = 0; part < 4; part += 2) {
      uint4 x[SLICES];
      UNROLL for (int slice = 0; slice < SLICES; ++slice) x[slice] = load_matrices<false>(
          stage + place_of<BM, 1>(8 * (first_slice + slice) + lane % 8, 8 * atom + 2 * part + lane / 8));
      UNROLL for (int late = 0; late < 2; ++late) UNROLL for (int slice = 0; slice < SLICES; ++slice) {
        const uint2 b = late ? make_uint2(x[slice].z, x[slice].w) : make_uint2(x[slice].x, x[slice].y);
        UNROLL for (int panel = 0; panel < WARP_PANELS; ++panel)
            multiply(sums[panel] + 4 * slice, weights[panel][part + late], b);
      }
    }
  }
}

struct Arguments {
  Matrices matrices;
  Operands operands;
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS) gemm(const __grid_constant__ Arguments arguments) {
  const Matrices& matrices = arguments.matrices;
  const Operands& operands = arguments.operands;
  let_next_start();
  const int rows = *operands.count, warp = warp_index();
  const u32 piece = own_piece(operands.upcoming);
  // With PDL, the ring gets its weights while the previous kernel runs. They all join the first group of copies.
  Loader loader(rows), early = loader;
  const bool loads = warp >= (THREADS - LOADERS) / 32, multiplies = warp < MULTIPLIERS;
  ROLLED for (int stage = 0; PDL && loads && stage < STAGES - 1 && early.steps_left; ++stage, early.advance())
      early.load_weights(matrices, stage);
  wait_for_previous();
  const auto load_step = [&](int stage, bool with_weights) {
    if (loads && loader.steps_left) {
      if (with_weights) loader.load_weights(matrices, stage);
      loader.load_x(matrices, rows, stage), loader.advance();
      if (PREFETCHES > 0 && !loader.steps_left) prefetch_to_l2(operands.upcoming, piece);
    }
    end_copy_group();
  };
  ROLLED for (int stage = 0; stage < STAGES - 1; ++stage) load_step(stage, !PDL);

  const int first_slice = warp % ROW_WARPS * SLICES, first_panel = warp / ROW_WARPS * WARP_PANELS;
  int stage = 0;
  for (Tiles tiles(rows); tiles.remain(); tiles.advance()) {
    Panel panels[WARP_PANELS];
    float totals[WARP_PANELS][SUMS];
    UNROLL for (int panel = 0; panel < WARP_PANELS; ++panel) {
      panels[panel].start(operands, rows, tiles.top() + 8 * first_slice, tiles.first() + PANEL * (first_panel + panel));
      UNROLL for (int i = 0; i < SUMS; ++i) totals[panel][i] = -0.0f;
    }
    ROLLED for (int span = 0; span < SERIAL; ++span) {
      float sums[WARP_PANELS][SUMS] = {};
      ROLLED for (int step = 0; step < STEPS; ++step, stage = stage + 1 < STAGES ? stage + 1 : 0) {
        wait_for_copies<STAGES - 2>();
        __syncthreads();  // this stage is whole, and all warps have left the one before it
        load_step(stage ? stage - 1 : STAGES - 1, true);
        if (multiplies) multiply_stage(sums, shared_start() + stage * STAGE_BYTES, first_slice, first_panel);
      }
      UNROLL for (int panel = 0; panel < WARP_PANELS; ++panel) panels[panel].add_span(totals[panel], sums[panel]);
    }
    UNROLL for (int panel = 0; multiplies && panel < WARP_PANELS; ++panel)
        panels[panel].store(operands, rows, tiles.split(), totals[panel]);
  }
}
