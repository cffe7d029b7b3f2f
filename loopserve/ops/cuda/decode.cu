// Split-KV decode attention. A task is one part of one row, for all the query heads of one KV head.
//
// A task's positions go round-robin, in tiles of 16, to four pipelines (`pipe`). Each has a producer warp that loads K
// and V into shared memory, from task to task without a pause, and a consumer warp that keeps its online softmax. One
// more warp merges the four in a fixed order, so the result is batch-invariant. A tenth warp schedules the tasks.

struct Operands {
  const int *count, *decoding;
  const int *row, *order, *length, *table_start;  // by part
  const int* page_table;
  const u16 *layer, *query;
  u16* out;
  float *outputs, *weights;
  int* arrived;
  u32* dealt;
};

constexpr int PIPES = 4, TILE = 16, ROUND = PIPES * TILE, GROUP = HEADS / KV_HEADS;
constexpr int QUEUED = 2, STATIC_TASKS = 4, MANY_TASKS = 8;  // tasks for each block
constexpr int PIECES = HEAD / 4;  // of 16 bytes, in a position's K and V
constexpr int PITCH = (PIECES + 7) / 8 * 128;
constexpr int PIPE_BYTES = STAGES * TILE * PITCH;
constexpr int RESULT = HEAD + 4;  // a pipeline's sums for one query head, its highest score and its softmax mass
constexpr int RESULTS = PIPES * PIPE_BYTES, TASKS = RESULTS + PIPES * GROUP * RESULT * 4;
constexpr int BARRIERS = TASKS + QUEUED * 32, CONSUMERS = 2 * PIPES + 1;

#define LOWEST __int_as_float(0xff800000)

// Where a piece lies in its tile. The swizzle spreads a column over the banks. Padding would too, but copies that
// straddle lines of shared memory cost 6% of the read rate.
INLINE int place_of(int position, int piece) { return position * PITCH + 16 * (piece ^ position % 8); }

struct alignas(16) Task {
  int part, head, row, order, length, table_start;

  INLINE int span() const { return max(cdiv(length, MAX_PARTS * 128) * 128, MIN_SPAN); }
  INLINE int begin() const { return order * span(); }
  INLINE int end() const { return min(length, begin() + span()); }
};

INLINE Task task_at(const Operands& operands, int index, int total) {
  const int part = index / KV_HEADS, head = index % KV_HEADS;
  if (index >= total) return Task{};
  return Task{part, head, operands.row[part], operands.order[part], operands.length[part], operands.table_start[part]};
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
  Task own = task_at(operands, lane < STATIC_TASKS ? blockIdx.x + lane * blocks : total, total);
  for (int nth = 0;; nth = min(nth + 1, STATIC_TASKS), tasks.ring.advance()) {
    if (lane == nth) {
      tasks.ring.wait_until_empty();
      if (nth == STATIC_TASKS && total > static_total) {
        wait_for_previous();
        own = task_at(operands, static_total + atomicInc(operands.dealt, total - static_total + blocks - 1), total);
      }
      tasks.place() = own;
      arrive(tasks.ring.full());
    }
    if (__shfl_sync(WARP, own.length, nth) == 0) return;
  }
}

// The first pipeline has the most tiles, so the warps rotate through the pipelines from one task to the next.
INLINE int pipe_of(int warp, int nth) { return (warp + nth) % PIPES; }

// A pipeline's records for four rounds from `start`. Each half of a warp has one tile of `x` and one of `y`.
INLINE int2 records_from(const Operands& operands, const Task& task, int start, int pipe) {
  const int position = start + threadIdx.x % 32 / TILE * ROUND + pipe * TILE + threadIdx.x % TILE, end = task.end();
  const int* table = operands.page_table + task.table_start;
  return make_int2(position < end ? table[position] : 0, position + 2 * ROUND < end ? table[position + 2 * ROUND] : 0);
}

// Returns `value` in a form that the compiler cannot keep in a uniform register. Given an address in one and a cache
// hint, NVRTC 13.0 compiles `cp.async` into an illegal instruction.
INLINE u32 per_lane(u32 value) { return __shfl_sync(WARP, value + threadIdx.x, threadIdx.x) - threadIdx.x; }

// Reading KV with TMA, or through this kernel's own L2 prefetches, is 5 to 30% slower from 64 rows up. A 256-byte L2
// fetch hint is no faster.
INLINE void copy_or_zero(u32 target, const u16* source, bool copies) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2, %3;" ::"r"(target), "l"(source),
               "r"(copies ? 16 : 0), "l"(EVICT_FIRST)
               : "memory");
}

INLINE void load_kv(const Operands& operands, int warp, Tasks tasks, Ring<STAGES> ring) {
  const int lane = threadIdx.x % 32, decoding = *operands.decoding;
  Task task = tasks.next();
  int nth = 0, start = task.begin(), issued = 0;
  int2 records = records_from(operands, task, start, pipe_of(warp, 0));
  while (task.length > 0) {
    const int end = task.end(), first = start + pipe_of(warp, nth) * TILE;
    // This tick writes a decode row's own position and none before it. A rebuilt row's positions may all be new.
    const int first_new = task.row < decoding ? task.length - 1 : 0;
    const u16* keys = operands.layer + task.head * HEAD;
    const int2 own = records;
    if ((start += 4 * ROUND) >= end) task = tasks.next(), ++nth, start = task.begin();
    records = records_from(operands, task, start, pipe_of(warp, nth));
    ROLLED for (int round = 0; round < 4 && first + round * ROUND < end; ++round, ring.advance()) {
      const int remaining = end - first - round * ROUND;
      if (first + round * ROUND + TILE > first_new) wait_for_previous();
      ring.pace(issued++, 1);
      ring.wait_until_empty();
      const u32 tile = per_lane(shared_start() + warp * PIPE_BYTES + ring.stage * TILE * PITCH);
      UNROLL for (int base = 0; base < TILE * PIECES; base += 32) {
        const int position = PIECES == 32 ? base / 32 : (base + lane) / PIECES, piece = (base + lane) % PIECES;
        const u32 record = __shfl_sync(WARP, round < 2 ? own.x : own.y, round % 2 * TILE + position);
        const u16* source = keys + 8 * piece + (piece < PIECES / 2 ? 0 : (KV_HEADS - 1) * HEAD) + u64(record) * RECORD;
        copy_or_zero(tile + place_of(position, piece), source, position < remaining);
      }
      asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(ring.full()) : "memory");
    }
  }
  asm volatile("cp.async.wait_all;" ::: "memory");
}

// sums[16, 8] += a[16, 16] @ b[16, 8], where `a` is in shared memory, and each lane names one of its half rows.
template <bool TRANSPOSED>
INLINE void multiply(float (&sums)[4], u32 address, uint2 b) {
  uint4 a;
  if (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a.x), "=r"(a.y), "=r"(a.z), "=r"(a.w)
                 : "r"(address)
                 : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(a.x), "=r"(a.y), "=r"(a.z), "=r"(a.w)
                 : "r"(address)
                 : "memory");
  asm("mma.sync.aligned.m16n8k16.row.col.f32." FLOAT "." FLOAT
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
      " {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

INLINE u32 transposed(u32 pairs) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pairs));
  return pairs;
}

// Nothing is read after the last task, because all blocks would then queue for the same line of L2.
INLINE void read_query(const Operands& operands, const Task& task, uint2 (&query)[HEAD / 16]) {
  const int member = threadIdx.x % 32 / 4;
  const u32* pairs =
      reinterpret_cast<const u32*>(operands.query + (task.row * HEADS + task.head * GROUP + member) * HEAD);
  UNROLL for (int slice = 0; slice < HEAD / 16; ++slice) {
    const u32* pair = pairs + 8 * slice + threadIdx.x % 4;
    query[slice] =
        member < GROUP && task.length > 0 ? make_uint2(__ldcg(pair), __ldcg(pair + 4)) : make_uint2(0, 0);
  }
}

// In the MMAs, positions and channels are the rows and the query heads the eight columns. A lane has two columns.
INLINE void attend(const Operands& operands, int warp, Tasks tasks, Ring<STAGES> ring, Ring<1> results) {
  constexpr int COLUMNS = GROUP > 1 ? 2 : 1;
  const int lane = threadIdx.x % 32;
  Task task = tasks.next();
  uint2 query[HEAD / 16];
  wait_for_previous();
  if (PROMPTS) let_next_start();  // prompt attention then need not wait, and runs beside this kernel
  read_query(operands, task, query);
  for (int nth = 0; task.length > 0; ++nth, results.advance()) {
    const int pipe = pipe_of(warp, nth), end = task.end(), first = task.begin() + pipe * TILE;
    uint2 next_query[HEAD / 16];
    task = tasks.next();
    read_query(operands, task, next_query);
    float sums[HEAD / 16][4] = {}, top[2] = {LOWEST, LOWEST}, mass[2] = {};
    ROLLED for (int start = first; start < end; start += ROUND, ring.advance()) {
      const u32 tile = shared_start() + warp * PIPE_BYTES + ring.stage * TILE * PITCH;
      ring.wait_until_full();
      float scores[2][4] = {}, weights[4] = {};
      UNROLL for (int slice = 0; slice < HEAD / 16; ++slice)
          multiply<false>(scores[slice % 2], tile + place_of(lane % 16, 2 * slice + lane / 16), query[slice]);
      UNROLL for (int column = 0; column < COLUMNS; ++column) {
        const auto score = [&](int half) {
          const int at = column + 2 * half;
          return start + lane / 4 + 8 * half < end ? (scores[0][at] + scores[1][at]) * SCALE : LOWEST;
        };
        float highest = fmaxf(top[column], fmaxf(score(0), score(1)));
        UNROLL for (int step = 4; step < 32; step *= 2) highest = fmaxf(highest, __shfl_xor_sync(WARP, highest, step));
        const float decay = power_of_two(top[column] - highest);
        weights[column] = power_of_two(score(0) - highest), weights[column + 2] = power_of_two(score(1) - highest);
        mass[column] = fmaf(mass[column], decay, weights[column] + weights[column + 2]), top[column] = highest;
        UNROLL for (int slice = 0; slice < HEAD / 16; ++slice) sums[slice][column] *= decay,
            sums[slice][column + 2] *= decay;
      }
      const uint2 shares =
          make_uint2(transposed(pack(weights[0], weights[1])), transposed(pack(weights[2], weights[3])));
      const int position = lane % 8 + lane / 16 * 8, piece = PIECES / 2 + lane / 8 % 2;
      UNROLL for (int slice = 0; slice < HEAD / 16; ++slice)
          multiply<true>(sums[slice], tile + place_of(position, piece + 2 * slice), shares);
      __syncwarp();
      if (lane == 0) arrive(ring.empty());
    }
    results.wait_until_empty();
    UNROLL for (int column = 0; column < COLUMNS; ++column) {
      UNROLL for (int step = 4; step < 32; step *= 2) mass[column] += __shfl_xor_sync(WARP, mass[column], step);
      const int member = lane % 4 * 2 + column;
      float* result = reinterpret_cast<float*>(shared_memory + RESULTS) + (member * PIPES + pipe) * RESULT;
      if (member < GROUP) {
        UNROLL for (int slice = 0; slice < HEAD / 16; ++slice)
            result[16 * slice + lane / 4] = sums[slice][column],
                                       result[16 * slice + lane / 4 + 8] = sums[slice][column + 2];
        if (lane < 4) result[HEAD] = top[column], result[HEAD + 1] = mass[column];
      }
    }
    arrive(results.full());
    UNROLL for (int slice = 0; slice < HEAD / 16; ++slice) query[slice] = next_query[slice];
  }
}

// A weighted mean of four channels.
struct Mean {
  float4 sum = make_float4(0, 0, 0, 0);
  float mass = 0;

  INLINE void add(float4 values, float share, float own_mass) {
    sum.x = fmaf(values.x, share, sum.x), sum.y = fmaf(values.y, share, sum.y);
    sum.z = fmaf(values.z, share, sum.z), sum.w = fmaf(values.w, share, sum.w);
    mass = fmaf(own_mass, share, mass);
  }
  INLINE float4 value() const {
    const float scale = reciprocal(mass);
    return make_float4(sum.x * scale, sum.y * scale, sum.z * scale, sum.w * scale);
  }
  INLINE void store(u16* out) const {
    const float4 mean = value();
    *reinterpret_cast<uint2*>(out) = make_uint2(pack(mean.x, mean.y), pack(mean.z, mean.w));
  }
};

// Drops a merged part's output from L2, so that writing it back does not compete with the reads of KV.
INLINE void discard(const float* output) {
  if (HEAD % 32 == 0)
    UNROLL for (int line = 0; line < HEAD; line += 32)
      asm volatile("discard.global.L2 [%0], 128;" ::"l"(output + line) : "memory");
}

// Each lane has four channels. Whichever part of a row ends last merges all of them, in the order of the parts.
INLINE void merge(const Operands& operands, Tasks tasks, Ring<1> results) {
  const int lane = threadIdx.x % 32, channel = min(4 * lane, HEAD - 4);
  Task task = tasks.next();
  wait_for_previous();
  for (; task.length > 0; task = tasks.next(), results.advance()) {
    const int parts = cdiv(task.length, task.span());
    u16* out = operands.out + (task.row * HEADS + task.head * GROUP) * HEAD + channel;
    results.wait_until_full();
    UNROLL for (int member = 0; member < GROUP; ++member) {
      const float* result = reinterpret_cast<float*>(shared_memory + RESULTS) + member * PIPES * RESULT;
      float top = LOWEST;
      Mean mean;
      UNROLL for (int pipe = 0; pipe < PIPES; ++pipe) top = fmaxf(top, result[pipe * RESULT + HEAD]);
      UNROLL for (int pipe = 0; pipe < PIPES; ++pipe, result += RESULT) mean.add(
          *reinterpret_cast<const float4*>(result + channel), power_of_two(result[HEAD] - top), result[HEAD + 1]);
      if (parts == 1) {
        mean.store(out + member * HEAD);
      } else {
        const u64 own = u64(task.part) * HEADS + task.head * GROUP + member;
        *reinterpret_cast<float4*>(operands.outputs + own * HEAD + channel) = mean.value();
        if (lane == 0) operands.weights[own] = top + __log2f(mean.mass);
      }
    }
    arrive(results.empty());
    if (parts == 1) continue;

    int *arrived = operands.arrived + task.row * KV_HEADS + task.head, before;
    __syncwarp();
    if (lane == 0)
      asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(arrived), "r"(parts - 1) : "memory");
    __syncwarp();
    if (__shfl_sync(WARP, before, 0) != parts - 1) continue;
    ROLLED for (int member = 0; member < GROUP; ++member) {
      const u64 first = u64(task.part - task.order) * HEADS + task.head * GROUP + member;
      const float weight = lane < parts ? __ldcg(operands.weights + first + lane * HEADS) : LOWEST;
      float4 outputs[MAX_PARTS];
      UNROLL for (int part = 0; part < MAX_PARTS; ++part) {
        const float* output = operands.outputs + (first + part * HEADS) * HEAD + channel;
        outputs[part] = part < parts ? __ldcg(reinterpret_cast<const float4*>(output)) : make_float4(0, 0, 0, 0);
      }
      float top = weight;
      Mean mean;
      UNROLL for (int step = 1; step < 32; step *= 2) top = fmaxf(top, __shfl_xor_sync(WARP, top, step));
      const float share = power_of_two(weight - top);
      UNROLL for (int part = 0; part < MAX_PARTS; ++part) mean.add(outputs[part], __shfl_sync(WARP, share, part), 1);
      mean.store(out + member * HEAD);
      __syncwarp();
      if (lane < parts) discard(operands.outputs + (first + lane * HEADS) * HEAD);
    }
  }
}

extern "C" __global__ void __launch_bounds__(32 * (CONSUMERS + 1), 2)
    decode(const __grid_constant__ Operands operands) {
  if (!PROMPTS) let_next_start();
  // Blocks past the first MIN_BLOCKS leave their room to the next kernel, unless there are many tasks.
  const int total = *operands.count * KV_HEADS, blocks = total > MANY_TASKS * gridDim.x ? gridDim.x : MIN_BLOCKS;
  if (blockIdx.x >= blocks) return;
  const int warp = warp_index(), own = warp % PIPES;
  const Ring<STAGES> ring(shared_start() + BARRIERS + own * Ring<STAGES>::BARRIER_BYTES);
  const Ring<1> results(shared_start() + BARRIERS + PIPES * Ring<STAGES>::BARRIER_BYTES);
  const Tasks tasks{results.barriers + results.BARRIER_BYTES};
  tasks.ring.init(threadIdx.x, 1, CONSUMERS);
  if (warp < PIPES) ring.init(threadIdx.x % 32, 32, 1);
  results.init(threadIdx.x, 32 * PIPES, 32);
  __syncthreads();
  if (warp < PIPES)
    attend(operands, own, tasks, ring, results);
  else if (warp < 2 * PIPES)
    load_kv(operands, own, tasks, ring);
  else if (warp < CONSUMERS)
    merge(operands, tasks, results);
  else
    schedule(operands, tasks, total, blocks);
}
