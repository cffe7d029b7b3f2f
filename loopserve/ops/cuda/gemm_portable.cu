// The GEMM for compute capability 8.0 and later, for 16-bit and packed weights. It computes weight @ x.T, so that few
// rows waste little of an MMA and weights are widened once for all of a warp's rows.
//
// The first warps multiply, each WARP_PANELS panels by SLICES slices. The others copy x and weights into a ring of
// STAGES, each with ATOMS atoms of K, and run ahead into the block's next tile.
//
// If GROUPED, it is the GEMM of experts: a work list gives each tile of rows one of several matrices.
//
// It prefetches nothing into L2. Without PDL, and after experts, that costs as much time as it saves the next GEMM.

constexpr int ROW_WARPS = BM / (8 * SLICES), MULTIPLIERS = ROW_WARPS * BN / (PANEL * WARP_PANELS);
constexpr int LOADERS = THREADS - 32 * MULTIPLIERS;
constexpr int X_BYTES = ATOMS * BM * 2 * ATOM, PANEL_BYTES = ATOMS * (CODES ? ATOM_BYTES : PANEL * 2 * ATOM);
constexpr int STAGE_BYTES = (X_BYTES + BN / PANEL * PANEL_BYTES + 127) / 128 * 128;
constexpr bool EVEN = PARALLEL * SERIAL * SPAN == K;  // no step reaches past K

struct Matrices {
  const char *x, *weight;
};

// By tile of rows. `Operands::count` is its length.
struct WorkList {
  const int *matrix, *start, *rows;
  const int* sources;  // if GATHERS, the row of x for each row of the output
};

struct Arguments {
  Matrices matrices;
  WorkList work;
  Operands operands;
};

// The first of the experts' GEMMs must wait for the work list. It lets the second start once its own loads are under
// way, so that one can read the list and load weights early, without holding up the first.
constexpr bool WAITS_FOR_LIST = GROUPED && EPILOGUE == SWIGLU;

// If a block of that first GEMM left at once, two of the second would take its place, and each would be half as fast.
// So a block that has no tile repeats another's, and writes the same values.
INLINE Tiles own_tiles(int rows) {
  Tiles tiles(rows);
  if (WAITS_FOR_LIST && PDL && rows > 0) tiles.index %= tiles.row_tiles * COLUMN_TILES;
  return tiles;
}

// A tile has rows from `top` on that are below `end`, and the columns from `first` on of the matrix at output `base`.
struct Tile {
  int top = 0, end = 0, first = 0, base = 0;

  INLINE Tile(const WorkList& work, const Tiles& tiles, int rows) {
    if (!tiles.remain()) return;
    if (GROUPED) {  // neighbouring blocks have the same rows, and so find them in L2
      const int nth = tiles.index / COLUMN_TILES;
      top = __ldcg(work.start + nth), end = top + __ldcg(work.rows + nth);
      first = tiles.index % COLUMN_TILES * BN, base = __ldcg(work.matrix + nth) * N;
    } else {
      top = tiles.top(), end = rows, first = tiles.first();
    }
  }
};

INLINE u32 loader_index() { return threadIdx.x - 32 * MULTIPLIERS; }

// Where 16 bytes of a 16-bit matrix lie. One load reads eight lines, APART from each other, which the swizzle spreads
// over the banks.
template <int LINES, int APART>
INLINE u32 place_of(u32 line, u32 piece) {
  return (piece / 8 * LINES + line) * 2 * ATOM + 16 * (piece % 8 ^ line / APART % 8);
}

constexpr int LINE_PIECES = 8 * ATOMS, LINES_AT_ONCE = LOADERS / LINE_PIECES;

INLINE int own_line(int nth) { return nth * LINES_AT_ONCE + loader_index() / LINE_PIECES; }

// Loads `count` lines from row `first` on, or else this thread's `gathered` rows. Other lines' sums are never stored.
template <int LINES, int APART, bool IS_GATHERED = false>
INLINE void load_lines(u32 target, const char* matrix, int first, int count, int k, const u32* gathered = nullptr) {
  const int piece = loader_index() % LINE_PIECES;
  const bool inside = EVEN || k + 8 * piece < K;
  const char* source = matrix + 2 * (u64(IS_GATHERED ? 0 : first + own_line(0)) * K + (inside ? k + 8 * piece : 0));
  UNROLL for (int nth = 0; nth * LINES_AT_ONCE < LINES; ++nth) {
    const u64 row = IS_GATHERED ? gathered[nth] : nth * LINES_AT_ONCE;
    if (own_line(nth) < min(LINES, count))
      copy_or_zero(target + place_of<LINES, APART>(own_line(nth), piece), source + 2 * row * K, inside);
  }
}

INLINE void load_panels(u32 target, const char* panels, int first, int columns, int k) {
  constexpr int PIECES = PANEL_BYTES / 16, ROW_BYTES = (K + ATOM - 1) / ATOM * ATOM_BYTES;
  const u32 begin = u32(k) / ATOM * ATOM_BYTES, count = min(BN / PANEL, u32(columns + PANEL - 1) / PANEL);
  const char* source = panels + u64(u32(first) / PANEL) * ROW_BYTES + begin;
  UNROLL for (int base = 0; base < BN / PANEL * PIECES; base += LOADERS) {
    const u32 index = base + loader_index(), panel = index / PIECES, along = index % PIECES * 16;
    const bool inside = EVEN || begin + along < ROW_BYTES;
    if (panel < count) copy_or_zero(target + 16 * index, inside ? source + (panel * ROW_BYTES + along) : panels, inside);
  }
}

// A cursor over the steps of all this block's tiles.
struct Loader {
  const Arguments& arguments;
  int rows;
  Tiles tiles;
  Tile tile;
  int k, steps_left;
  u32 sources[(BM + LINES_AT_ONCE - 1) / LINES_AT_ONCE];

  INLINE Loader(const Arguments& arguments, int rows)
      : arguments(arguments), rows(rows), tiles(own_tiles(rows)), tile(arguments.work, tiles, rows) {
    start_tile();
  }
  INLINE void start_tile() {
    steps_left = tiles.remain() ? SERIAL * STEPS : 0;
    if (steps_left) k = PARALLEL > 1 ? tiles.split() * SPAN : 0;
    UNROLL for (int nth = 0; GATHERS && nth * LINES_AT_ONCE < BM; ++nth) {
      const int row = tile.top + own_line(nth);
      sources[nth] = row < tile.end ? __ldcg(arguments.work.sources + row) : 0;
    }
  }
  INLINE void advance() {
    k += ATOMS * ATOM;
    if (--steps_left == 0) tiles.advance(), tile = Tile(arguments.work, tiles, rows), start_tile();
  }
  INLINE void load_x(int stage) const {
    const u32 target = shared_start() + stage * STAGE_BYTES;
    load_lines<BM, 1, GATHERS>(target, arguments.matrices.x, tile.top, tile.end - tile.top, k, sources);
  }
  INLINE void load_weights(int stage) const {
    const u32 target = shared_start() + stage * STAGE_BYTES + X_BYTES;
    if constexpr (CODES)
      load_panels(target, arguments.matrices.weight, tile.base + tile.first, N - tile.first, k);
    else
      load_lines<BN, 2>(target, arguments.matrices.weight, tile.base + tile.first, N - tile.first, k);
  }
};

INLINE void load(const Arguments& arguments, int rows, Ring<STAGES> ring) {
  // With PDL, the ring gets its weights while the previous kernel runs.
  constexpr bool IS_EARLY = PDL && !WAITS_FOR_LIST && WAITS != BEFORE_EXIT;
  Loader loader(arguments, rows), early = loader;
  int ahead = 0;
  ROLLED for (; IS_EARLY && ahead < STAGES && early.steps_left; ++ahead, early.advance()) early.load_weights(ahead);
  if (!WAITS_FOR_LIST) wait_for_previous();
  ROLLED for (; loader.steps_left; loader.advance(), ring.advance(), --ahead) {
    ring.wait_until_empty();
    if (ahead <= 0) loader.load_weights(ring.stage);
    loader.load_x(ring.stage);
    arrive_after_copies(ring.full());
  }
  if (WAITS_FOR_LIST) let_next_start();
  wait_for_all_copies();
}

// The operands of a warp's MMAs for 16 columns of K, and for its first USED slices.
template <int USED>
struct Fragments {
  uint4 weights[WARP_PANELS];
  uint2 x[USED];
};

// Reads a stage's fragments from shared memory. Its parts must be asked for in order.
struct Reader {
  int first_slice, first_panel;
  PackedAtom atoms[WARP_PANELS];
  uint4 last_slice;  // of an odd number, for two parts

  template <int USED>
  INLINE Fragments<USED> read(int stage, int part) {
    const u32 lane = threadIdx.x % 32, x = shared_start() + stage * STAGE_BYTES, weights = x + X_BYTES;
    // The swizzle is the same in each atom, panel and slice, so few addresses need registers.
    const auto in_part = [&](u32 first, int lines) { return (first ^ part % 4 * 32) + part / 4 * lines * 2 * ATOM; };
    const auto load_x = [&](int slice, u32 line, u32 piece) {
      return load_matrices<false>(in_part(x + place_of<BM, 1>(8 * first_slice + line, piece), BM) + slice * 16 * ATOM);
    };
    const u32 own = weights + place_of<BN, 2>(PANEL * first_panel + lane % 8 * 2 + lane / 8 % 2, lane / 16);
    Fragments<USED> found;
    UNROLL for (int panel = 0; panel < WARP_PANELS; ++panel) {
      if (CODES && part % 4 == 0)
        atoms[panel].load(weights + (first_panel + panel) * PANEL_BYTES + part / 4 * ATOM_BYTES);
      found.weights[panel] =
          CODES ? atoms[panel].widen(part % 4) : load_matrices<false>(in_part(own, BN) + panel * PANEL * 2 * ATOM);
    }
    UNROLL for (int slice = 0; slice + 1 < USED; slice += 2) {
      const uint4 both = load_x(slice, lane / 16 * 8 + lane % 8, lane / 8 % 2);
      found.x[slice] = make_uint2(both.x, both.y), found.x[slice + 1] = make_uint2(both.z, both.w);
    }
    if (USED % 2 && part % 2 == 0) last_slice = load_x(USED - 1, lane % 8, lane / 8);
    if (USED % 2)
      found.x[USED - 1] = part % 2 ? make_uint2(last_slice.z, last_slice.w) : make_uint2(last_slice.x, last_slice.y);
    return found;
  }
};

// Each part is read while the one before it is multiplied. The one that is read after the span's end is not used.
template <int USED>
INLINE void sum_span(float (&sums)[WARP_PANELS][SUMS], Reader& reader, Ring<STAGES>& ring) {
  constexpr int PARTS = 4 * ATOMS;
  ring.wait_until_full();
  Fragments<USED> now = reader.read<USED>(ring.stage, 0);
  ROLLED for (int step = 1; step <= STEPS; ++step) {
    UNROLL for (int part = 1; part <= PARTS; ++part) {
      if (part == PARTS) {
        release(ring.empty()), ring.advance();
        if (step < STEPS) ring.wait_until_full();
      }
      const Fragments<USED> next = reader.read<USED>(ring.stage, part % PARTS);
      UNROLL for (int panel = 0; panel < WARP_PANELS; ++panel) UNROLL for (int slice = 0; slice < USED; ++slice)
          multiply(sums[panel] + 4 * slice, now.weights[panel], now.x[slice]);
      now = next;
    }
  }
}

// What it writes depends on x, so it is written only after any wait that the loads of x make.
INLINE void consume(const Operands& operands, const WorkList& work, int rows, int warp, Ring<STAGES> ring) {
  Reader reader{warp % ROW_WARPS * SLICES, warp / ROW_WARPS * WARP_PANELS};
  for (Tiles tiles = own_tiles(rows); tiles.remain(); tiles.advance()) {
    const Tile tile(work, tiles, rows);
    const int top = tile.top + 8 * reader.first_slice, first = tile.first + PANEL * reader.first_panel;
    Panel panels[WARP_PANELS];
    float totals[WARP_PANELS][SUMS];
    UNROLL for (int panel = 0; panel < WARP_PANELS; ++panel) {
      panels[panel].start(operands, tile.end, top, first + PANEL * panel, tile.base);
      UNROLL for (int i = 0; i < SUMS; ++i) totals[panel][i] = -0.0f;
    }
    ROLLED for (int span = 0; span < SERIAL; ++span) {
      float sums[WARP_PANELS][SUMS] = {};
      // Most experts have far fewer rows than a tile holds.
      if (GROUPED && SLICES > 1 && tile.end - top <= 8)
        sum_span<1>(sums, reader, ring);
      else if (GROUPED && SLICES > 4 && tile.end - top <= 32)
        sum_span<(SLICES > 4 ? 4 : 1)>(sums, reader, ring);
      else
        sum_span<SLICES>(sums, reader, ring);
      UNROLL for (int panel = 0; panel < WARP_PANELS; ++panel) panels[panel].add_span(totals[panel], sums[panel]);
    }
    UNROLL for (int panel = 0; panel < WARP_PANELS; ++panel)
        panels[panel].store(operands, tile.end, tiles.split(), totals[panel]);
  }
}

extern "C" __global__ void __maxnreg__(REGISTERS) gemm(const __grid_constant__ Arguments arguments) {
  if (!WAITS_FOR_LIST) let_next_start();
  const int warp = warp_index();
  const Ring<STAGES> ring(shared_start() + STAGES * STAGE_BYTES);
  ring.init(threadIdx.x, LOADERS, MULTIPLIERS);
  if (WAITS_FOR_LIST) wait_for_previous();
  const int rows = GROUPED ? __ldcg(arguments.operands.count) * BM : *arguments.operands.count;
  __syncthreads();
  if (warp < MULTIPLIERS)
    consume(arguments.operands, arguments.work, rows, warp, ring);
  else
    load(arguments, rows, ring);
  wait_before_exit();
}
