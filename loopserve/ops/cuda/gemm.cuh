// out = x @ weight.T, in tiles of BM rows and BN columns. Each output is summed over K in order, whatever the tile.
// This file has what the GEMMs of all cards share.
//
// Split-K cuts K into spans of SPAN columns: PARALLEL spans with tiles of their own, or SERIAL spans within each tile.

// What a later kernel will read: piece `i` is at `start + i * PIECE_STRIDE`. Indices from `limit` up are skipped.
struct Upcoming {
  const char* start;
  const int* indices;  // null stands for the first pieces
  u64 limit;
};

struct Operands {
  const int* count;
  void* out;
  u64 split_stride;
  const float* scales;  // of packed weights
  const u16* gains;     // a factor for each column, if GAINS
  const u16* bias;      // of the first BIASED columns
  // Only the QKV epilogue uses these: cos and sin, and where K and V go.
  const float* cos_sin;
  const int* record;
  u16* layer;
  Upcoming upcoming;
};

enum Epilogue { PLAIN, ROUNDED, SWIGLU, QKV };  // PLAIN writes float32, and the others 16 bits

constexpr int PANEL = 16, CLUSTER = X_SHARERS * W_SHARERS;
constexpr int ATOM = 64;  // columns of K in one 128-byte line of shared memory
constexpr int STEPS = SPAN / (ATOMS * ATOM), COLUMN_TILES = (N + BN * X_SHARERS - 1) / (BN * X_SHARERS);

// The tiles of this block, in the order in which each of its warps takes them.
struct Tiles {
  int row_tiles, index = blockIdx.x / CLUSTER;

  INLINE Tiles(int rows) : row_tiles(cdiv(rows, BM * W_SHARERS)) {}
  INLINE bool remain() const { return index < row_tiles * PARALLEL * COLUMN_TILES; }
  INLINE void advance() { index += gridDim.x / CLUSTER; }
  INLINE int top() const { return (index % row_tiles * W_SHARERS + blockIdx.x % W_SHARERS) * BM; }
  INLINE int split() const { return index / row_tiles % PARALLEL; }
  INLINE int first() const { return (index / row_tiles / PARALLEL * X_SHARERS + blockIdx.x % X_SHARERS) * BN; }
};

INLINE void add_to(float* out, float v) { asm volatile("red.global.add.f32 [%0], %1;" ::"l"(out), "f"(v) : "memory"); }

INLINE void add_to(float* out, float2 v) {
  if (PDL)
    asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(out), "f"(v.x), "f"(v.y) : "memory");
  else
    add_to(out, v.x), add_to(out + 1, v.y);
}

INLINE void add_to(float* out, float4 v) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(out), "f"(v.x), "f"(v.y), "f"(v.z), "f"(v.w)
               : "memory");
}

// Writes one, two or four sums, or if ADDS adds them. Each address gets one addition, so there is no order to vary.
template <typename Floats>
INLINE void write(float* out, Floats sums) {
  if (ADDS)
    add_to(out, sums);
  else
    *reinterpret_cast<Floats*>(out) = sums;
}

// A cap of 0 is none.
INLINE float soft_cap(float x, float cap) { return cap > 0 ? tanhf(x * (1 / cap)) * cap : x; }

INLINE float swiglu(float gate, float up) {
  return soft_cap(gate, GATE_CAP) * reciprocal(1 + power_of_two(gate * -1.4426950408889634f)) * soft_cap(up, UP_CAP);
}

// The bias of two neighbouring columns.
INLINE float2 biased(const Operands& operands, int n, float even, float odd) {
  if (BIASED > 0 && n < BIASED) even += widen(__ldg(operands.bias + n)), odd += widen(__ldg(operands.bias + n + 1));
  return make_float2(even, odd);
}

// The gains of two neighbouring columns, in one word.
INLINE u32 gains_of(const Operands& operands, int n) {
  return (n < N ? __ldg(operands.gains + n) : 0) | u32(n + 1 < N ? __ldg(operands.gains + n + 1) : 0) << 16;
}

// Q and K are rotated. The gate between them and V are not.
INLINE bool is_rotated(int n) { return HEAD > 0 && n < (N + OUT) / 2 && !(GATE > 0 && n >= OUT - GATE && n < OUT); }

// The cosine and sine for two neighbouring columns.
INLINE float2 cos_sin_of(const Operands& operands, int row, bool wanted, int n) {
  if (!wanted || !is_rotated(n)) return make_float2(1, 0);
  const float* rope = operands.cos_sin + row * HEAD + u32(n) % max(HEAD, 1) / 2;
  return make_float2(__ldg(rope), __ldg(rope + HEAD / 2));
}

INLINE u32 rotated(float2 pair, float2 rope) {
  if (HEAD == 0) return pack(pair.x, pair.y);
  return pack(fmaf(pair.x, rope.x, -(pair.y * rope.y)), fmaf(pair.y, rope.x, pair.x * rope.y));
}
