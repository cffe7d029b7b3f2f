// out = x @ weight.T, in tiles of BM rows and BN columns. Each output is summed over K in order, whatever the tile.
//
// One producer warp loads weights into shared memory, and starts while the previous kernel still runs. Another loads x.
// Each consumer warpgroup multiplies 64 rows. WGMMA always reads 64, so past the X_ROWS that are loaded it reads
// whatever lies there, into sums that are never stored. The blocks of a cluster share each tile of x.
//
// Split-K cuts K into spans of SPAN columns: PARALLEL spans with tiles of their own, or SERIAL spans within each tile.

struct alignas(64) TensorMap {
  u64 words[16];
};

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
  // Only the QKV epilogue uses these: its bias, cos and sin, and where K and V go.
  const u16* bias;
  const float* cos_sin;
  const int* record;
  u16* layer;
  Upcoming upcoming;
};

enum Epilogue { PLAIN, SWIGLU, QKV };

constexpr int BM = 64 * GROUPS, CONSUMERS = 4 * GROUPS, SLICES = BN / 8;
constexpr int ATOM = 64;  // columns of K in one 128-byte line of shared memory
constexpr int X_BYTES = X_ROWS * ATOM * 2, W_BYTES = BN * ATOM * 2, STEPS = SPAN / (ATOMS * ATOM);
constexpr int W_START = X_STAGES * ATOMS * X_BYTES, BARRIERS = W_START + W_STAGES * ATOMS * W_BYTES;
constexpr int COLUMN_TILES = (N + BN * CLUSTER - 1) / (BN * CLUSTER);
// Narrow tiles have the registers to load cos and sin before the main loop.
constexpr bool ROPE_EARLY = EPILOGUE == QKV && HEAD > 0 && BN <= 64;

// The tiles of this block, in the order in which each of its warps takes them.
struct Tiles {
  int row_tiles, index = blockIdx.x / CLUSTER;

  INLINE Tiles(int rows) : row_tiles(cdiv(rows, BM)) {}
  INLINE bool remain() const { return index < row_tiles * PARALLEL * COLUMN_TILES; }
  INLINE void advance() { index += gridDim.x / CLUSTER; }
  INLINE int top() const { return index % row_tiles * BM; }
  INLINE int split() const { return index / row_tiles % PARALLEL; }
  INLINE int first() const { return (index / row_tiles / PARALLEL * CLUSTER + blockIdx.x % CLUSTER) * BN; }
};

INLINE void expect(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

INLINE void tma_load(u32 target, const TensorMap& map, int k, int row, u32 barrier, u64 policy) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(target),
      "l"(&map), "r"(k), "r"(row), "r"(barrier), "l"(policy)
      : "memory");
}

INLINE void tma_multicast(u32 target, const TensorMap& map, int k, int row, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      " [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(target),
      "l"(&map), "r"(k), "r"(row), "r"(barrier), "h"(u16((1 << CLUSTER) - 1))
      : "memory");
}

INLINE void arrive_at(int block, u32 barrier) {
  asm volatile(
      "{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1; mbarrier.arrive.shared::cluster.b64 _, [remote]; }"
      ::"r"(barrier),
      "r"(block)
      : "memory");
}

// Prefetching these weights into L2, beyond what the ring holds, is 4 to 11% slower up to 64 rows and no faster at 128.
INLINE void load_weights(const TensorMap& map, Tiles tiles, Ring<W_STAGES> ring) {
  int issued = 0;
  for (; tiles.remain(); tiles.advance()) {
    const int first = tiles.first(), begin = tiles.split() * SPAN;
    ROLLED for (int step = 0; step < SERIAL * STEPS; ++step, ring.advance()) {
      ring.pace(issued++, PACE);
      ring.wait_until_empty();
      expect(ring.full(), ATOMS * W_BYTES);
      UNROLL for (int atom = 0; atom < ATOMS; ++atom) {
        const u32 target = shared_start() + W_START + (ring.stage * ATOMS + atom) * W_BYTES;
        const int k = begin + (step * ATOMS + atom) * ATOM;
        tma_load(target, map, k, first, ring.full(), READ_ONCE ? EVICT_FIRST : EVICT_NORMAL);
      }
    }
  }
}

INLINE void load_x(const TensorMap& map, Tiles tiles, Ring<X_STAGES> ring) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
  const int share = blockIdx.x % CLUSTER * (X_ROWS / CLUSTER);
  wait_for_previous();
  for (; tiles.remain(); tiles.advance()) {
    const int top = tiles.top() + share, begin = tiles.split() * SPAN;
    ROLLED for (int step = 0; step < SERIAL * STEPS; ++step, ring.advance()) {
      ring.wait_until_empty();
      expect(ring.full(), ATOMS * X_BYTES);
      UNROLL for (int atom = 0; atom < ATOMS; ++atom) {
        const u32 target = shared_start() + (ring.stage * ATOMS + atom) * X_BYTES + share * ATOM * 2;
        const int k = begin + (step * ATOMS + atom) * ATOM;
        if (CLUSTER > 1)
          tma_multicast(target, map, k, top, ring.full());
        else
          tma_load(target, map, k, top, ring.full(), EVICT_NORMAL);
      }
    }
  }
}

// The piece that this lane prefetches. Only the first PREFETCHES lanes have one.
INLINE u32 own_piece(const Upcoming& upcoming) {
  const int lane = threadIdx.x % 32, index = lane * gridDim.x + blockIdx.x;
  return lane >= PREFETCHES ? ~0u : upcoming.indices ? upcoming.indices[index] : index;
}

// The memory bus would be idle from this block's last read until the next kernel's first. Any earlier, these reads
// would hold up the weights.
INLINE void prefetch_to_l2(const Upcoming& upcoming, u32 piece) {
  if (piece < upcoming.limit)
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(upcoming.start + u64(piece) * PIECE_STRIDE),
                 "n"(PIECE_BYTES));
}

// A WGMMA descriptor for 128-byte lines in TMA's swizzle, with 1,024 bytes from one group of eight lines to the next.
INLINE u64 descriptor_at(u32 address) { return u64(0x40000040) << 32 | 0x10000 | (address & 0x3FFFF) >> 4; }

INLINE void release(u32 x_empty, u32 w_empty) {
  const int lane = threadIdx.x % 32;
  if (lane == 0) arrive(w_empty);
  if (CLUSTER == 1 && lane == 0) arrive(x_empty);
  if (CLUSTER > 1 && lane < CLUSTER) arrive_at(lane, x_empty);
}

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

// A thread has the sums of two rows, eight apart. In each slice of eight columns it has two neighbours, and the other
// six are with the rest of its quad of lanes. This swaps four words among a quad, as in a transposed matrix.
INLINE uint4 transposed(u32 a, u32 b, u32 c, u32 d) {
  const bool odd = threadIdx.x & 1, upper = threadIdx.x & 2;
  u32 one = __shfl_xor_sync(WARP, odd ? a : b, 1), two = __shfl_xor_sync(WARP, odd ? c : d, 1);
  a = odd ? one : a, b = odd ? b : one, c = odd ? two : c, d = odd ? d : two;
  one = __shfl_xor_sync(WARP, upper ? a : c, 2), two = __shfl_xor_sync(WARP, upper ? b : d, 2);
  return upper ? make_uint4(one, two, c, d) : make_uint4(a, b, one, two);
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
      *reinterpret_cast<float4*>(out + n) =
          odd ? make_float4(one, two, right[0], right[1]) : make_float4(left[0], left[1], one, two);
  }
  UNROLL for (int slice = WIDE; slice < SLICES; ++slice) {
    const int n = first + 8 * slice + threadIdx.x % 4 * 2;
    if (N % 2 == 0) {
      if (wanted && n < N) *reinterpret_cast<float2*>(out + n) = make_float2(sums[4 * slice], sums[4 * slice + 1]);
    } else {
      if (wanted && n < N) out[n] = sums[4 * slice];
      if (wanted && n + 1 < N) out[n + 1] = sums[4 * slice + 1];
    }
  }
}

// Unlike the other epilogues, this stores both of the thread's rows in one call.
INLINE void store_swiglu(const Operands& operands, const float* sums, int row, int rows, int first) {
  const auto gated = [&](int at) {
    return sums[at] * reciprocal(1 + power_of_two(sums[at] * -1.4426950408889634f)) * sums[at + 1];
  };
  const auto both = [&](int slice) { return slice < SLICES ? pack(gated(4 * slice), gated(4 * slice + 2)) : 0; };
  UNROLL for (int base = 0; base < SLICES; base += 4) {
    const uint4 own = transposed(both(base), both(base + 1), both(base + 2), both(base + 3));
    const int slice = base + threadIdx.x % 4, n = first + 8 * slice;
    UNROLL for (int half = 0; half < 2; ++half) {
      u16* out = static_cast<u16*>(operands.out) + (u64(row + 8 * half) * N + n) / 2;
      const u32 bytes = half ? 0x7632 : 0x5410;
      if (row + 8 * half < rows && slice < SLICES && n < N)
        *reinterpret_cast<uint2*>(out) = make_uint2(__byte_perm(own.x, own.y, bytes), __byte_perm(own.z, own.w, bytes));
    }
  }
}

// The cosine and sine for this thread's pair of columns in a slice. Q and K are rotated, and V is not.
INLINE float2 cos_sin_of(const Operands& operands, int row, bool wanted, int first, int slice) {
  const int n = first + 8 * slice + threadIdx.x % 4 * 2;
  if (HEAD == 0 || !wanted || n >= (N + OUT) / 2) return make_float2(1, 0);
  const float* rope = operands.cos_sin + row * HEAD + u32(n) % max(HEAD, 1) / 2;
  return make_float2(__ldg(rope), __ldg(rope + HEAD / 2));
}

INLINE void store_qkv(const Operands& operands, const float* sums, int row, bool wanted, int first, int record,
                      const float2* cos_sin) {
  u16 *query = static_cast<u16*>(operands.out) + u64(row) * OUT, *cached = operands.layer + u64(record) * RECORD - OUT;
  const auto finished = [&](int slice) {
    const int n = first + 8 * slice + threadIdx.x % 4 * 2;
    float even = sums[4 * slice], odd = sums[4 * slice + 1];
    if (BIASED > 0 && n < BIASED) even += widen(__ldg(operands.bias + n)), odd += widen(__ldg(operands.bias + n + 1));
    if (HEAD == 0) return pack(even, odd);
    const float2 rope = ROPE_EARLY ? cos_sin[slice] : cos_sin_of(operands, row, wanted, first, slice);
    return pack(fmaf(even, rope.x, -(odd * rope.y)), fmaf(odd, rope.x, even * rope.y));
  };
  u32 pairs[SLICES + 3] = {};
  UNROLL for (int slice = 0; slice < SLICES; ++slice) pairs[slice] = finished(slice);
  UNROLL for (int base = 0; base < SLICES; base += 4) {
    const uint4 own = transposed(pairs[base], pairs[base + 1], pairs[base + 2], pairs[base + 3]);
    const int slice = base + threadIdx.x % 4, n = first + 8 * slice;
    if (wanted && slice < SLICES && n < N) *reinterpret_cast<uint4*>((n < OUT ? query : cached) + n) = own;
  }
}

// What these warps write depends on x, so it is written after the previous kernel has ended.
INLINE void multiply(const Operands& operands, int rows, int warp, Ring<X_STAGES> x, Ring<W_STAGES> w) {
  for (Tiles tiles(rows); tiles.remain(); tiles.advance()) {
    const int top = tiles.top() + 16 * warp, row = top + threadIdx.x % 32 / 4, first = tiles.first();
    int records[2];
    float2 cos_sin[2][SLICES];
    if (EPILOGUE == QKV) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const bool wanted = row + 8 * half < rows;
        records[half] = wanted ? operands.record[row + 8 * half] : 0;
        UNROLL for (int slice = 0; ROPE_EARLY && slice < SLICES; ++slice) cos_sin[half][slice] =
            cos_sin_of(operands, row + 8 * half, wanted, first, slice);
      }
    }
    float sums[BN / 2];
    if (SERIAL == 1) {
      sum_span(sums, warp / 4, x, w);
    } else {
      UNROLL for (int i = 0; i < BN / 2; ++i) sums[i] = -0.0f;
      ROLLED for (int span = 0; span < SERIAL; ++span) {
        float part[BN / 2];
        sum_span(part, warp / 4, x, w);
        UNROLL for (int i = 0; i < BN / 2; ++i) sums[i] += part[i];
      }
    }
    if (EPILOGUE == SWIGLU && top < rows) store_swiglu(operands, sums, row, rows, first);
    UNROLL for (int half = 0; half < 2; ++half) {
      if (top + 8 * half >= rows) continue;
      const int own = row + 8 * half;
      if (EPILOGUE == PLAIN) store_plain(operands, sums + 2 * half, own, own < rows, first, tiles.split());
      if (EPILOGUE == QKV) store_qkv(operands, sums + 2 * half, own, own < rows, first, records[half], cos_sin[half]);
    }
  }
}

INLINE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    gemm(const __grid_constant__ TensorMap x_map, const __grid_constant__ TensorMap w_map, const Operands operands) {
  let_next_start();
  const int rows = *operands.count, warp = warp_index();
  const Ring<X_STAGES> x(shared_start() + BARRIERS);
  const Ring<W_STAGES> w(x.barriers + x.BARRIER_BYTES);
  x.init(threadIdx.x, 1, CONSUMERS * CLUSTER);
  w.init(threadIdx.x, 1, CONSUMERS);
  if (threadIdx.x == 32 * CONSUMERS) asm volatile("prefetch.tensormap [%0];" ::"l"(&w_map) : "memory");
  asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
  if (CLUSTER > 1)
    sync_cluster();
  else
    __syncthreads();

  constexpr bool MOVES_REGISTERS = THREADS == 384;  // two warpgroups with wide tiles take the producers' registers
  if (warp >= CONSUMERS) {
    if (MOVES_REGISTERS) asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp == CONSUMERS && threadIdx.x % 32 == 0) load_weights(w_map, Tiles(rows), w);
    if (warp == CONSUMERS + 1) {
      const u32 piece = own_piece(operands.upcoming);
      if (threadIdx.x % 32 == 0) load_x(x_map, Tiles(rows), x);
      __syncwarp();
      if (PREFETCHES > 0 && rows > 0) prefetch_to_l2(operands.upcoming, piece);
    }
    __syncwarp();
    if (CLUSTER > 1) sync_cluster();  // no block may exit while another can still signal it
  } else {
    if (MOVES_REGISTERS) asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    multiply(operands, rows, warp, x, w);
    if (CLUSTER > 1) sync_cluster();
  }
}
