// Hopper's GEMM, up to its consumer warpgroups, which are in gemm.cu, or for packed weights in gemm_packed.cu.
//
// One producer warp loads weights into shared memory, and starts while the previous kernel still runs. Another loads x.
// The blocks of a cluster share each tile of x, if X_SHARERS is above 1, or each tile of the weights, if W_SHARERS is.

struct alignas(64) TensorMap {
  u64 words[16];
};

constexpr int CONSUMERS = 4 * GROUPS, X_BYTES = X_ROWS * ATOM * 2;
constexpr int W_LOADED = CODES ? BN / PANEL * ATOM_BYTES : BN * ATOM * 2, W_BYTES = (W_LOADED + 127) / 128 * 128;
constexpr int W_START = X_STAGES * ATOMS * X_BYTES, STASH = W_START + W_STAGES * ATOMS * W_BYTES;
constexpr int BARRIERS = STASH + 32 * CONSUMERS * STASHED * 4;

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
  const int share = blockIdx.x % W_SHARERS * (BN / W_SHARERS);
  int issued = 0;
  for (; tiles.remain(); tiles.advance()) {
    const int first = tiles.first() + share, begin = tiles.split() * SPAN;
    ROLLED for (int step = 0; step < SERIAL * STEPS; ++step, ring.advance()) {
      ring.pace(issued++, PACE);
      ring.wait_until_empty();
      expect(ring.full(), ATOMS * W_LOADED);
      UNROLL for (int atom = 0; atom < ATOMS; ++atom) {
        const u32 target = shared_start() + W_START + (ring.stage * ATOMS + atom) * W_BYTES + share * ATOM * 2;
        const int k = begin + (step * ATOMS + atom) * ATOM;
        const int2 at = CODES ? make_int2(k / ATOM * (ATOM_BYTES / 8), first / PANEL) : make_int2(k, first);
        if (W_SHARERS > 1)
          tma_multicast(target, map, at.x, at.y, ring.full());
        else
          tma_load(target, map, at.x, at.y, ring.full(), READ_ONCE ? EVICT_FIRST : EVICT_NORMAL);
      }
    }
  }
}

INLINE void load_x(const TensorMap& map, Tiles tiles, Ring<X_STAGES> ring) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
  const int share = blockIdx.x % X_SHARERS * (X_ROWS / X_SHARERS);
  wait_for_previous();
  for (; tiles.remain(); tiles.advance()) {
    const int top = tiles.top() + share, begin = tiles.split() * SPAN;
    ROLLED for (int step = 0; step < SERIAL * STEPS; ++step, ring.advance()) {
      ring.wait_until_empty();
      expect(ring.full(), ATOMS * X_BYTES);
      UNROLL for (int atom = 0; atom < ATOMS; ++atom) {
        const u32 target = shared_start() + (ring.stage * ATOMS + atom) * X_BYTES + share * ATOM * 2;
        const int k = begin + (step * ATOMS + atom) * ATOM;
        if (X_SHARERS > 1)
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

// The consumer warps. What they write depends on x, so it is written only after any wait that the loads of x make.
INLINE void consume(const Operands& operands, int rows, int warp, Ring<X_STAGES> x, Ring<W_STAGES> w);

INLINE void sync_cluster() { asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory"); }

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS)
    gemm(const __grid_constant__ TensorMap x_map, const __grid_constant__ TensorMap w_map, const Operands operands) {
  let_next_start();
  const int rows = *operands.count, warp = warp_index();
  const Ring<X_STAGES> x(shared_start() + BARRIERS);
  const Ring<W_STAGES> w(x.barriers + x.BARRIER_BYTES);
  x.init(threadIdx.x, 1, CONSUMERS * X_SHARERS);
  w.init(threadIdx.x, 1, CONSUMERS * W_SHARERS);
  if (threadIdx.x == 32 * CONSUMERS) asm volatile("prefetch.tensormap [%0];" ::"l"(&w_map) : "memory");
  asm volatile("fence.mbarrier_init.release.cluster; fence.proxy.async.shared::cta;" ::: "memory");
  if (CLUSTER > 1)
    sync_cluster();
  else
    __syncthreads();

  // Wide tiles give each consumer so many REGISTERS, which it takes from the producers.
  constexpr int LEFT_REGISTERS = 65536 / THREADS / 8 * 8 * (GROUPS + 1) - GROUPS * REGISTERS;
  if (warp >= CONSUMERS) {
    if constexpr (REGISTERS > 0) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(LEFT_REGISTERS));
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
    if constexpr (REGISTERS > 0) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
    consume(operands, rows, warp, x, w);
    if (CLUSTER > 1) sync_cluster();
    wait_before_exit();
  }
}
