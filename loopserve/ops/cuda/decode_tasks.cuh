// Decode attention's tasks, and the warps that schedule them and load their KV. decode.cu describes the whole.

struct Operands {
  const int *count, *decoding;
  const int *row, *order, *length, *table_start, *size, *first_member;  // by part
  const int *members, *position, *page_table;
  const int* record_pages;  // if PAGED
  const char* layer;
  const u16* query;
  u16* out;
  float *outputs, *weights;
  int* arrived;
  u32* dealt;
  const u16* bias;     // by row, query head and distance, if EXTENT is above 0
  const float* sinks;  // by row and query head
};

constexpr int PIPES = 4, TILE = 16, ROUND = PIPES * TILE, GROUP = HEADS / KV_HEADS;
constexpr int QUEUED = 2, STATIC_TASKS = 4, MANY_TASKS = 8;  // tasks for each block
constexpr int PIECES = HEAD / (INT8 ? 8 : 4);                // of 16 bytes, in a position's K and V
constexpr int PITCH = (PIECES + 7) / 8 * 128;
constexpr int TILE_BYTES = TILE * (PITCH + (INT8 ? 16 : 0));  // a piece with the scales follows for each position
constexpr int PIPE_BYTES = STAGES * TILE_BYTES;
constexpr int WARP_COLUMNS = MEMBERS * GROUP < 8 ? MEMBERS * GROUP : 8;
constexpr int RESULT = HEAD + 4;  // a warp's sums for one column, their highest score and their softmax mass
constexpr int RESULTS = PIPES * PIPE_BYTES, TASKS = RESULTS + PIPES * WARP_COLUMNS * RESULT * 4;
constexpr int CHUNKS = (HEAD + 127) / 128;  // of a head, in each of which a lane of a merging warp has four channels
constexpr int BARRIERS = TASKS + QUEUED * 32, CONSUMERS = 2 * PIPES + MERGERS;

// Where a piece lies in its tile. The swizzle spreads a column over the banks. Padding would too, but copies that
// straddle lines of shared memory cost 6% of the read rate.
INLINE int place_of(int position, int piece) { return position * PITCH + 16 * (piece ^ position % 8); }

INLINE u32 pipe_barriers(int pipe) { return shared_start() + BARRIERS + pipe * Ring<STAGES>::BARRIER_BYTES; }

// The row and the length are those of the longest member. In the last part of a block of rows, the others end sooner.
struct alignas(16) Task {
  int head, row, length, table_start, begin, span, size, first_member;

  INLINE int end() const { return min(length, begin + span); }
  INLINE int members() const { return MEMBERS > 1 ? size : 1; }
  INLINE bool wide() const { return MEMBERS * GROUP > 8 && size * GROUP > 8; }
  // A wide task goes through whole rounds, so that each stream has as many tiles as the others.
  INLINE int padded_end() const { return wide() ? begin + cdiv(end() - begin, ROUND) * ROUND : end(); }
  INLINE int row_of(const Operands& operands, int member) const {
    return members() > 1 && member < size ? operands.members[first_member + member] : row;
  }
};

INLINE Task task_at(const Operands& operands, int index, int total) {
  if (index >= total) return Task{};
  const int part = index / KV_HEADS, length = operands.length[part];
  const int span = 1 << 32 - __clz((length - 1) / MAX_PARTS | MIN_SPAN - 1);
  return Task{index % KV_HEADS, operands.row[part], length, operands.table_start[part], operands.order[part] * span,
              span, operands.size[part], operands.first_member[part]};
}

// A warp's view of this block's queue of tasks. A task of length 0 ends it.
struct Tasks {
  Ring<QUEUED> ring;

  INLINE Task& place() const { return reinterpret_cast<Task*>(shared_memory + TASKS)[ring.stage]; }
  INLINE Task next() {
    ring.wait_until_full();
    const Task task = place();
    __syncwarp();
    if (threadIdx.x % 32 == 0) arrive(ring.empty());
    ring.advance();
    return task;
  }
};

// A block's first four tasks are assigned statically, and a lane reads each. Later ones go to whichever block asks
// first, because multiprocessors get unequal shares of a full memory bus. If there are any, each block asks once in
// vain, and the last request resets the counter. Scheduling the rows' short last parts at the end is no faster.
INLINE void schedule(const Operands& operands, Tasks tasks, int total, int blocks) {
  const int lane = threadIdx.x % 32, static_total = STATIC_TASKS * blocks;
  Task lane_task = task_at(operands, lane < STATIC_TASKS ? blockIdx.x + lane * blocks : total, total);
  for (int nth = 0;; nth = min(nth + 1, STATIC_TASKS), tasks.ring.advance()) {
    if (lane == nth) {
      tasks.ring.wait_until_empty();
      if (nth == STATIC_TASKS && total > static_total) {
        wait_for_previous();
        lane_task =
            task_at(operands, static_total + atomicInc(operands.dealt, total - static_total + blocks - 1), total);
      }
      tasks.place() = lane_task;
      arrive(tasks.ring.full());
    }
    if (__shfl_sync(WARP, lane_task.length, nth) == 0) return;
  }
}

// The first stream has the most tiles, so the pipelines rotate through the streams from one task to the next.
INLINE int stream_of(int pipe, int nth) { return (pipe + nth) % PIPES; }

// A pipeline's records for four rounds from `start`, and 0 past the task's end. Each half of a warp has one tile of `x`
// and one of `y`.
INLINE int2 records_from(const Operands& operands, const Task& task, int start, int pipe, int nth) {
  const auto record = [&](int round) {
    int position = start + round * ROUND + stream_of(pipe, nth) * TILE;
    if (task.wide()) {  // one whole stream follows another, and their tiles go round-robin to the pipelines
      const u32 rounds = (task.padded_end() - task.begin) / ROUND;
      const u32 tile = (start - task.begin) / TILE + round * PIPES + pipe;
      position = task.begin + tile % rounds * ROUND + tile / rounds * TILE;
    }
    position += threadIdx.x % TILE;
    return position < task.end() ? operands.page_table[task.table_start + position] : 0;
  };
  return make_int2(record(threadIdx.x % 32 / TILE), record(threadIdx.x % 32 / TILE + 2));
}

INLINE int2 pages_of(const Operands& operands, int2 records) {
  const auto page = [&](int record) { return PAGED && record > 0 ? operands.record_pages[record] : record; };
  return make_int2(page(records.x), page(records.y));
}

// Returns `value` in a form that the compiler cannot keep in a uniform register. Given an address in one and a cache
// hint, NVRTC 13.0 compiles `cp.async` into an illegal instruction.
INLINE u32 per_lane(u32 value) { return __shfl_sync(WARP, value + threadIdx.x, threadIdx.x) - threadIdx.x; }

// Reading KV with TMA, or through this kernel's own L2 prefetches, is 5 to 30% slower from 64 rows up. A 256-byte L2
// fetch hint is no faster.
INLINE void copy_kv(u32 target, const char* source, bool copies) {
  if (!HOPPER) return copy_or_zero(target, source, copies);
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(target), "l"(source),
               "r"(copies ? 16 : 0), "l"(EVICT_FIRST)
               : "memory");
}

INLINE void load_kv(const Operands& operands, int pipe, Tasks tasks) {
  const int lane = threadIdx.x % 32, decoding = *operands.decoding;
  Ring<STAGES> ring(pipe_barriers(pipe));
  Task task = tasks.next();
  int nth = 0, start = task.begin, issued = 0;
  int2 records = records_from(operands, task, start, pipe, 0);
  while (task.length > 0) {
    const int end = task.padded_end(), first = start + stream_of(pipe, nth) * TILE;
    // This tick writes no position before a decode row's draft window. A rebuilt row's positions may all be new.
    int first_new = task.row < decoding ? task.length - DRAFT_WIDTH : 0;
    if (task.wide() && first_new < end) first_new = 0;  // its tiles come in another order
    const char* keys = operands.layer + task.head * 2 * HEAD;
    const char* scales = operands.layer + 2 * KV_HEADS * HEAD + task.head / 2 * 16;  // of two heads
    const int2 page_pair = pages_of(operands, records);
    if ((start += 4 * ROUND) >= end) task = tasks.next(), ++nth, start = task.begin;
    records = records_from(operands, task, start, pipe, nth);
    ROLLED for (int round = 0; round < 4 && first + round * ROUND < end; ++round, ring.advance()) {
      if (first + round * ROUND + TILE > first_new) wait_for_previous();
      ring.pace(issued++, INT8 ? 2 : 1);
      ring.wait_until_empty();
      const u32 tile = per_lane(shared_start() + pipe * PIPE_BYTES + ring.stage * TILE_BYTES);
      const auto page_at = [&](int position) -> u32 {
        return __shfl_sync(WARP, round < 2 ? page_pair.x : page_pair.y, round % 2 * TILE + position);
      };
      constexpr int LANES = PIECES > 16 ? 32 : PIECES > 8 ? 16 : 8;  // for a position
      UNROLL for (int base = 0; base < TILE; base += 32 / LANES) {
        const int position = base + lane / LANES;
        const u32 page = page_at(position);
        const char* own_keys = keys + u64(page) * RECORD_BYTES;
        UNROLL for (int round_start = 0; round_start < PIECES; round_start += LANES) {
          const int piece = round_start + lane % LANES;
          const int to_values = INT8 || piece < PIECES / 2 ? 0 : (KV_HEADS - 1) * 2 * HEAD;
          const char* source = own_keys + 16 * piece + to_values;
          if (piece < PIECES) copy_kv(tile + place_of(position, piece), source, page != 0);
        }
      }
      if (INT8) {
        const u32 page = page_at(lane % TILE);
        if (lane < TILE) copy_kv(tile + TILE * PITCH + 16 * lane, scales + u64(page) * RECORD_BYTES, page != 0);
      }
      arrive_after_copies(ring.full());
    }
  }
  wait_for_all_copies();
}
