// Prompt attention. A task is one tile of consecutive prompt rows and one query head, and each of two warpgroups takes
// 64 of its rows. A third gathers the queries, and K and V in tiles of BN positions, into shared memory.
//
// KV tiles start at fixed positions and are taken in order. One that is masked for a row leaves its sums as they were.
// So a row's bits do not depend on how its prompt was cut.
//
// Int8 KV is widened and scaled by the third warpgroup, on its way into the same tiles.
//
// One warpgroup multiplies while the other does its softmax. Making them take strict turns, as FlashAttention 3 does,
// is no faster.

struct Operands {
  const int *rows, *tiles, *tile_start, *tile_rows;
  const int *position, *table_start;  // by row
  const int* prompt_lengths;          // by slot, if each row attends to its whole prompt
  u64 slot_stride;
  const int *page_table, *record_pages;  // the latter if PAGED
  const char* layer;
  const u16* query;
  u16* out;
};

#define LOWEST __int_as_float(0xff800000)

// In shared memory, each 64 channels of a tile are a matrix of their own. V's padding gives sums that are not stored.
constexpr int ROWS = 128, ATOMS = (HEAD + 63) / 64, PADDED = 64 * ATOMS;
constexpr int QUERY_PITCH = (GATED ? 2 : 1) * HEADS * HEAD;  // a row's gate follows its queries
constexpr int TILE_BYTES = 2 * BN * PADDED, KEYS = 2 * ROWS * PADDED, VALUES = KEYS + STAGES * TILE_BYTES;
constexpr int BYTES = VALUES + STAGES * TILE_BYTES, BARRIERS = BYTES + 2 * INT8_TILE;  // a tile each of K and V in int8

// The tasks of this block. Tiles at late positions take longest and go first. Every other round is dealt backwards.
struct Task {
  int round = 0, head, row, size, position, table_start, begin, end;

  INLINE bool next(const Operands& operands) {
    do {
      const int index = round * gridDim.x + (round % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
      const int tile = *operands.tiles - 1 - index / HEADS;
      if (tile < 0) return false;
      ++round, head = index % HEADS, row = operands.tile_start[tile], size = operands.tile_rows[tile];
    } while (row >= *operands.rows);  // the model's last layer leaves out the unread rows
    position = operands.position[row], table_start = operands.table_start[row];
    begin = WINDOW ? max(position + 1 - WINDOW, 0) : 0;
    end = TWO_WAY ? operands.prompt_lengths[table_start / int(operands.slot_stride)] : position + size;
    return true;
  }
  INLINE int first_start() const { return begin / BN * BN; }
  // Its row number `nth` attends to the positions below this.
  INLINE int limit(int nth) const { return TWO_WAY ? end : position + min(nth + 1, size); }
};

struct Rings {
  Ring<1> queries{shared_start() + BARRIERS};
  Ring<STAGES> keys{queries.barriers + Ring<1>::BARRIER_BYTES}, values{keys.barriers + Ring<STAGES>::BARRIER_BYTES};
};

// Gather a tile's lines, a quarter by each warp. A lane has the `index` of one line in `source`, or 0 for zeros.
template <int LINES, int SIZE>
INLINE void gather(Ring<SIZE>& ring, u32 tiles, const char* source, u64 stride, int index) {
  const int lane = threadIdx.x % 32;
  ring.wait_until_empty();
  UNROLL for (int base = 0; base < LINES / 4; base += 4) {
    const int line = threadIdx.x / 32 * (LINES / 4) + base + lane / 8;
    const u32 own = __shfl_sync(WARP, index, base + lane / 8);
    const u32 target = tiles + ring.stage * 2 * LINES * PADDED + 128 * line + 16 * (lane % 8 ^ line % 8);
    const char* piece = source + own * stride + 16 * (lane % 8);
    UNROLL for (int atom = 0; atom < ATOMS; ++atom)
      if (64 * atom + 8 * (lane % 8) < HEAD) copy_or_zero(target + 128 * LINES * atom, piece + 128 * atom, own != 0);
  }
  arrive_after_copies(ring.full());
  ring.advance();
}

INLINE int page_in(const Operands& operands, const Task& task, int start) {
  const int position = start + threadIdx.x / 32 * (BN / 4) + threadIdx.x % (BN / 4);
  if (position < task.begin || position >= task.end) return 0;
  const int record = operands.page_table[task.table_start + position];
  return PAGED ? operands.record_pages[record] : record;
}

INLINE void gather_queries(const Operands& operands, const Task& task, Ring<1>& ring) {
  const u16* queries = operands.query + (task.row - 1) * QUERY_PITCH + task.head * HEAD;  // counted from 1
  gather<ROWS>(ring, shared_start(), reinterpret_cast<const char*>(queries), 2 * QUERY_PITCH,
               threadIdx.x < task.size ? threadIdx.x + 1 : 0);
}

INLINE void load_16_bits(const Operands& operands, const Task& task, int page, Rings& rings) {
  const char* keys = operands.layer + task.head / (HEADS / KV_HEADS) * 2 * HEAD;
  ROLLED for (int start = task.first_start(); start < task.end; start += BN) {
    const int next_page = page_in(operands, task, start + BN);
    gather<BN>(rings.keys, shared_start() + KEYS, keys, RECORD_BYTES, page);
    if (start == task.first_start()) gather_queries(operands, task, rings.queries);
    gather<BN>(rings.values, shared_start() + VALUES, keys + 2 * KV_HEADS * HEAD, RECORD_BYTES, page);
    page = next_page;
  }
}

// Calls `visit(line within the warp's, piece of 16 channels, place)` for this thread's share of an int8 tile. A thread
// widens the bytes that it has copied itself, so their places are its own and need no barrier.
template <typename Visit>
INLINE void each_piece(int bytes, Visit visit) {
  constexpr int LANES = HEAD > 64 ? 8 : 4;  // for a line
  const int lane = threadIdx.x % 32;
  u32 place = shared_start() + bytes + 16 * threadIdx.x;
  UNROLL for (int base = 0; base < BN / 4; base += 32 / LANES)
    UNROLL for (int piece = 0; piece < HEAD / 16; piece += LANES, place += 16 * 128)
      visit(base + lane / LANES, piece + lane % LANES, place);
}

INLINE void copy_int8(int bytes, const char* source, int page) {
  each_piece(bytes, [&](int line, int piece, u32 place) {
    const u32 own = __shfl_sync(WARP, page, line);
    if (piece < HEAD / 16) copy_or_zero(place, source + u64(own) * RECORD_BYTES + 16 * piece, own != 0);
  });
}

// The scale is the sum of two 16-bit floats, so that only the product is rounded.
INLINE void widen_tile(Ring<STAGES>& ring, u32 tiles, int bytes, float scale) {
  const float rest = WIDENED * scale - widen(pack(WIDENED * scale, 0));
  const u32 scale_parts = pack(WIDENED * scale, rest);
  wait_for_copies<1>();
  ring.wait_until_empty();
  each_piece(bytes, [&](int own_line, int piece, u32 place) {
    const u32 parts = __shfl_sync(WARP, scale_parts, own_line), line = threadIdx.x / 32 * (BN / 4) + own_line;
    const auto scaled = [&](u32 pair) { return multiply_add(pair, half_twice(parts, 0), times(pair, half_twice(parts, 1))); };
    const auto widened = [&](u32 word) {
      const u32 even = scaled(widen_even(word)), odd = scaled(widen_odd(word));
      return make_uint2(__byte_perm(even, odd, 0x5410), __byte_perm(even, odd, 0x7632));
    };
    const uint4 words = *reinterpret_cast<const uint4*>(shared_memory + (place - shared_start()));
    const u32 start = tiles + ring.stage * TILE_BYTES + piece / 4 * 128 * BN + 128 * line;
    UNROLL for (int turn = 0; turn < 2; ++turn) {
      const int half = turn ^ piece / 4 % 2;  // so that the stores to two matrices meet in no bank
      const uint2 low = widened(half ? words.z : words.x), high = widened(half ? words.w : words.y);
      uint4* target = reinterpret_cast<uint4*>(shared_memory + start) + (piece % 4 * 2 + half ^ line % 8);
      if (piece < HEAD / 16) *target = make_uint4(low.x, low.y, high.x, high.y);
    }
  });
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  arrive(ring.full()), ring.advance();
}

// Copies run one tile ahead of the widening, and the page table is read one further ahead.
INLINE void load_int8(const Operands& operands, const Task& task, int page, Rings& rings) {
  const int kv_head = task.head / (HEADS / KV_HEADS);
  const char *keys = operands.layer + kv_head * 2 * HEAD, *all_scales = operands.layer + 2 * KV_HEADS * HEAD;
  const auto scales_of = [&](u32 page) {
    return page ? __ldcg(reinterpret_cast<const float2*>(all_scales + u64(page) * RECORD_BYTES) + kv_head) : float2{};
  };
  copy_int8(BYTES, keys, page), end_copy_group();
  copy_int8(BYTES + INT8_TILE, keys + HEAD, page), end_copy_group();
  float2 scales = scales_of(page);
  page = page_in(operands, task, task.first_start() + BN);
  ROLLED for (int start = task.first_start(); start < task.end; start += BN) {
    const float2 next_scales = scales_of(page);
    const int later_page = page_in(operands, task, start + 2 * BN);
    widen_tile(rings.keys, KEYS, BYTES, scales.x);
    if (start + BN < task.end) copy_int8(BYTES, keys, page);
    if (start == task.first_start()) gather_queries(operands, task, rings.queries);
    end_copy_group();
    widen_tile(rings.values, VALUES, BYTES + INT8_TILE, scales.y);
    if (start + BN < task.end) copy_int8(BYTES + INT8_TILE, keys + HEAD, page);
    end_copy_group();
    scales = next_scales, page = later_page;
  }
}

INLINE void load(const Operands& operands, Rings rings) {
  for (Task task; task.next(operands);) {
    const int page = page_in(operands, task, task.first_start());
    wait_for_previous();
    if (INT8_TILE)
      load_int8(operands, task, page, rings);
    else
      load_16_bits(operands, task, page, rings);
  }
  wait_for_previous();
  wait_for_all_copies();
}

template <int SIZE>
INLINE void release(Ring<SIZE>& ring) {
  if (threadIdx.x % 32 == 0) arrive(ring.empty());
  ring.advance();
}

// The compiler moves no work on these values past this point.
template <int COUNT>
INLINE void pin(float (&values)[COUNT]) {
  UNROLL for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(values[i])::"memory");
}

// Wait until at most PENDING groups of WGMMAs are running. The others' `sums` may then be used.
template <int PENDING, int COUNT>
INLINE void finish(float (&sums)[COUNT]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
  pin(sums);
}

// A warpgroup's online softmax. A thread has two rows, eight apart, and two neighbours in each slice of eight columns.
struct Softmax {
  float scores[BN / 2], sums[PADDED / 2] = {}, decay[2], mass[2] = {};
  float top[2] = {-1e30f, -1e30f};  // finite, since a tile may lie wholly before a row's window
  uint4 weights[BN / 16];

  INLINE void start_scores(int group, const Ring<STAGES>& keys) {
    const u64 a = descriptor_at(shared_start() + group * 64 * 128);
    const u64 b = descriptor_at(shared_start() + KEYS + keys.stage * TILE_BYTES);
    asm volatile("fence.proxy.async.shared::cta; wgmma.fence.sync.aligned;" ::: "memory");
    UNROLL for (int step = 0; step < HEAD / 16; ++step) {
      const int atom = step / 4, along = step % 4 * 2;  // descriptors count in units of 16 bytes
      MULTIPLY_KEYS(scores, a + atom * 8 * ROWS + along, b + atom * 8 * BN + along, step > 0);
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

  // V is read transposed, so its descriptor also has the distance from one matrix of 64 channels to the next.
  INLINE void start_sums(const Ring<STAGES>& values) {
    const u64 b = descriptor_at(shared_start() + VALUES + values.stage * TILE_BYTES) + (u64(8 * BN - 1) << 16);
    pin(sums);
    values.wait_until_full();
    asm volatile("fence.proxy.async.shared::cta; wgmma.fence.sync.aligned;" ::: "memory");
    UNROLL for (int step = 0; step < BN / 16; ++step) {
      const uint4 a = weights[step];
      MULTIPLY_VALUES(sums, a, b + 128 * step, true);
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  }

  // Turn the scores of the tile at `start` into weights. `nth` is the thread's first row in the task.
  INLINE void weigh(const Task& task, int start, int nth) {
    if (start + BN > task.limit(nth / 64 * 64) || (WINDOW && start < task.end - WINDOW)) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const int limit = task.limit(nth + 8 * half) - start - threadIdx.x % 4 * 2;
        UNROLL for (int i = 0; i < BN / 4; ++i) {
          const int column = i / 2 * 8 + i % 2;
          if (column >= limit || (WINDOW && column < limit - WINDOW)) scores[i / 2 * 4 + 2 * half + i % 2] = LOWEST;
        }
      }
    }
    UNROLL for (int half = 0; half < 2; ++half) {
      float highest = top[half], added = 0;
      UNROLL for (int i = 0; i < BN / 4; ++i) highest = fmaxf(highest, scores[i / 2 * 4 + 2 * half + i % 2]);
      UNROLL for (int step = 1; step < 4; step *= 2) highest = fmaxf(highest, __shfl_xor_sync(WARP, highest, step));
      decay[half] = power_of_two((top[half] - highest) * SCALE), top[half] = highest;
      UNROLL for (int i = 0; i < BN / 4; ++i) {
        float& score = scores[i / 2 * 4 + 2 * half + i % 2];
        added += score = power_of_two(fmaf(score, SCALE, highest * -SCALE));
      }
      mass[half] = fmaf(mass[half], decay[half], added);
    }
  }

  // Once the previous tile's weights have been used.
  INLINE void take_weights() {
    UNROLL for (int step = 0; step < BN / 16; ++step) {
      const float* s = scores + 8 * step;
      weights[step] = make_uint4(pack(s[0], s[1]), pack(s[2], s[3]), pack(s[4], s[5]), pack(s[6], s[7]));
    }
    if (__all_sync(WARP, decay[0] == 1 && decay[1] == 1)) return;  // late in a long prompt, few tiles raise the top
    UNROLL for (int i = 0; i < HEAD / 2; ++i) sums[i] *= decay[i / 2 % 2];
  }

  INLINE void store(const Operands& operands, const Task& task, int nth) {
    UNROLL for (int half = 0; half < 2; ++half) {
      UNROLL for (int step = 1; step < 4; step *= 2) mass[half] += __shfl_xor_sync(WARP, mass[half], step);
      const int row = task.row + nth + 8 * half;
      const bool wanted = nth + 8 * half < task.size;
      const u32* gates = reinterpret_cast<const u32*>(operands.query + row * QUERY_PITCH + (HEADS + task.head) * HEAD);
      const float scale = reciprocal(mass[half]);
      const auto pair = [&](int slice) {
        const float even = sums[4 * slice + 2 * half] * scale, odd = sums[4 * slice + 2 * half + 1] * scale;
        const u32 gate = GATED && wanted && slice < HEAD / 8 ? __ldcg(gates + 4 * slice + threadIdx.x % 4) : 0;
        return GATED ? pack(times_sigmoid(even, gate), times_sigmoid(odd, gate >> 16)) : pack(even, odd);
      };
      uint4* out = reinterpret_cast<uint4*>(operands.out + (row * HEADS + task.head) * HEAD) + threadIdx.x % 4;
      UNROLL for (int base = 0; base < HEAD / 8; base += 4) {
        const uint4 packed = transposed(pair(base), pair(base + 1), pair(base + 2), pair(base + 3));
        if (wanted && base + threadIdx.x % 4 < HEAD / 8) out[base] = packed;
      }
    }
  }
};

// What it writes depends on the queries, so it is written after the previous kernel has ended.
INLINE void attend(const Operands& operands, int warp, Rings rings) {
  const int group = warp / 4, nth = 16 * warp + threadIdx.x % 32 / 4;
  for (Task task; task.next(operands);) {
    int start = task.first_start();
    rings.queries.wait_until_full();
    if (64 * group >= task.size) {
      release(rings.queries);
      for (; start < task.end; start += BN) {
        rings.keys.wait_until_full(), release(rings.keys);
        rings.values.wait_until_full(), release(rings.values);
      }
      continue;
    }
    Softmax softmax;
    rings.keys.wait_until_full();
    softmax.start_scores(group, rings.keys);
    finish<0>(softmax.scores), release(rings.keys);
    softmax.weigh(task, start, nth);
    softmax.take_weights();
    ROLLED for (start += BN; start < task.end; start += BN) {
      rings.keys.wait_until_full();
      softmax.start_scores(group, rings.keys);
      softmax.start_sums(rings.values);
      finish<1>(softmax.scores), release(rings.keys);
      softmax.weigh(task, start, nth);
      // The softmax must run beside the WGMMAs of the values. The assembler would move the wait for those ahead of it,
      // but not past a loop, such as this wait for a barrier that is known to be full.
      pin(softmax.scores), rings.values.wait_until_full();
      finish<0>(softmax.sums), release(rings.values);
      softmax.take_weights();
    }
    release(rings.queries);
    softmax.start_sums(rings.values);
    finish<0>(softmax.sums), release(rings.values);
    softmax.store(operands, task, nth);
  }
}

extern "C" __global__ void __launch_bounds__(384, 1) prompt(const __grid_constant__ Operands operands) {
  let_next_start();
  const int warp = warp_index();
  const Rings rings;
  rings.queries.init(threadIdx.x, 128, 8), rings.keys.init(threadIdx.x, 128, 8), rings.values.init(threadIdx.x, 128, 8);
  __syncthreads();
  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
    load(operands, rings);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    attend(operands, warp - 4, rings);
  }
}
