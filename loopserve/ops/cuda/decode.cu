// Split-KV decode attention. A task is one part and one KV head, for all the rows that share that part: its members.
// Each of their query heads is a column of the MMAs, and a column's sums do not depend on its neighbours.
//
// A part's positions go round-robin, in tiles of 16, to four streams. Each stream has an online softmax of its own, and
// the four are blended in a fixed order, so the result is batch-invariant. Four pipelines (`pipe`) bring the tiles.
// Each has a producer warp that loads K and V into shared memory, from task to task without a pause.
//
// A consumer warp has eight columns. If a task has no more, each of the four takes one stream, and a ninth warp blends
// them. In a wide task each takes its own columns through all the streams, and blends them itself, to the same bits.
// The ninth warp also merges the parts of a row, and a tenth schedules the tasks.
//
// With an EXTENT, scores at distances below it get a bias, and a row's first part takes in its sinks.
//
// With grouped queries several warps do the ninth's work, each for its own query heads. On Hopper two blocks fit a
// multiprocessor, unless heads are above 128 channels.

#define LOWEST __int_as_float(0xff800000)

constexpr float LOG2_E = 1.4426950408889634f;
constexpr int SLICES = HEAD / 16;
constexpr int QUERY_PITCH = (GATED ? 2 : 1) * HEADS * HEAD;  // a row's gate follows its queries

INLINE u32 transposed(u32 pairs) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pairs));
  return pairs;
}

struct Column {
  int length;     // of its row
  u32 bias_start;
};

// Nothing is read after the last task, because all blocks would then queue for the same line of L2.
INLINE Column read_query(const Operands& operands, const Task& task, int warp, uint2 (&query)[SLICES]) {
  const int column = threadIdx.x % 32 / 4 + (task.wide() ? 8 * warp : 0);
  const bool wanted = column < task.members() * GROUP && task.length > 0;
  const int row = task.row_of(operands, column / GROUP);
  const u16* head_query = operands.query + row * QUERY_PITCH + (task.head * GROUP + column % GROUP) * HEAD;
  UNROLL for (int slice = 0; slice < SLICES; ++slice) {
    const u32* pair = reinterpret_cast<const u32*>(head_query + 16 * slice) + threadIdx.x % 4;
    query[slice] = !wanted ? make_uint2(0, 0)
                   : INT8  ? __ldcg(reinterpret_cast<const uint2*>(head_query + 16 * slice) + threadIdx.x % 4)
                           : make_uint2(__ldcg(pair), __ldcg(pair + 4));
  }
  const u32 bias_start = u32(row * HEADS + task.head * GROUP + column % GROUP) * BIAS_PITCH;
  return {task.members() > 1 ? operands.position[row] + 1 : task.length, bias_start};
}

// The bias of a lane's four scores in the tile from position `start` on.
struct Bias {
  u16 of[4];

  INLINE Bias(const Operands& operands, int start, const int (&lengths)[2], const u32 (&starts)[2]) {
    UNROLL for (int at = 0; at < 4; ++at) {
      const u32 distance = lengths[at % 2] - 1 - (start + threadIdx.x % 32 / 4 + at / 2 * 8);
      of[at] = EXTENT > 0 && distance < EXTENT ? __ldcg(operands.bias + starts[at % 2] + distance) : 0;
    }
  }
};

// Widening gives a lane's four channels as the even two and the odd two, so its query must be in that order too.
INLINE uint2 in_order_of_keys(uint2 query) {
  return INT8 ? make_uint2(__byte_perm(query.x, query.y, 0x5410), __byte_perm(query.x, query.y, 0x7632)) : query;
}

// How the sums of one more stream join those of the streams before it.
struct Blend {
  float top, old_share, new_share;

  INLINE Blend(float old_top, float new_top)
      : top(fmaxf(old_top, new_top)), old_share(power_of_two(old_top - top)), new_share(power_of_two(new_top - top)) {}
  INLINE float operator()(float before, float added) const { return fmaf(added, new_share, before * old_share); }
};

INLINE float* result_at(int place) { return reinterpret_cast<float*>(shared_memory + RESULTS) + place * RESULT; }

// A warp's online softmax. In the MMAs, positions and channels are the rows. A lane has two of the eight columns.
struct Stream {
  static constexpr int COLUMNS = WARP_COLUMNS > 1 ? 2 : 1;
  float sums[SLICES][4] = {}, top[2] = {LOWEST, LOWEST}, mass[2] = {};

  // Add the tile from position `start` on. A column whose row has ended before it keeps its sums to the last bit.
  INLINE void add(u32 tile, int start, const int (&lengths)[2], int head, const uint2 (&query)[SLICES], Bias bias) {
    const int lane = threadIdx.x % 32;
    float scores[2][4] = {}, weights[4] = {};
    float2 scales[2];  // of K and V, at this lane's two positions
    UNROLL for (int half = 0; half < 2; ++half) {
      scales[half] = make_float2(SCALE, 1);
      if (!INT8) continue;
      asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];"
                   : "=f"(scales[half].x), "=f"(scales[half].y)
                   : "r"(tile + TILE * PITCH + 16 * (lane / 4 + 8 * half) + head % 2 * 8)
                   : "memory");
      scales[half].x *= WIDENED * SCALE, scales[half].y *= WIDENED;
    }
    UNROLL for (int slice = 0; slice < SLICES; slice += INT8 ? 2 : 1) {
      const uint4 k = load_matrices<false>(tile + place_of(lane % 16, (INT8 ? slice : 2 * slice) + lane / 16));
      if (!INT8) multiply(scores[slice % 2], k, query[slice]);
      UNROLL for (int next = 0; INT8 && next < 2 && slice + next < SLICES; ++next) {
        const u32 upper = next ? k.z : k.x, lower = next ? k.w : k.y;
        const uint4 wide = make_uint4(widen_even(upper), widen_even(lower), widen_odd(upper), widen_odd(lower));
        multiply(scores[next], wide, query[slice + next]);
      }
    }
    UNROLL for (int column = 0; column < COLUMNS; ++column) {
      const auto score = [&](int half) {
        const int at = column + 2 * half;
        const float scaled = (scores[0][at] + scores[1][at]) * scales[half].x;
        const float biased = EXTENT > 0 ? fmaf(widen(bias.of[at]), LOG2_E, scaled) : scaled;
        return start + lane / 4 + 8 * half < lengths[column] ? biased : LOWEST;
      };
      float highest = fmaxf(top[column], fmaxf(score(0), score(1)));
      UNROLL for (int step = 4; step < 32; step *= 2) highest = fmaxf(highest, __shfl_xor_sync(WARP, highest, step));
      const float base = highest == LOWEST ? 0 : highest, decay = power_of_two(top[column] - base);
      const float upper = power_of_two(score(0) - base), lower = power_of_two(score(1) - base);
      mass[column] = fmaf(mass[column], decay, upper + lower), top[column] = highest;
      weights[column] = upper * scales[0].y, weights[column + 2] = lower * scales[1].y;
      UNROLL for (int slice = 0; slice < SLICES; ++slice)
          sums[slice][column] *= decay, sums[slice][column + 2] *= decay;
    }
    const uint2 shares = make_uint2(transposed(pack(weights[0], weights[1])), transposed(pack(weights[2], weights[3])));
    UNROLL for (int slice = 0; slice < SLICES; slice += INT8 ? 2 : 1) {
      const int position = INT8 ? lane % 16 : lane % 8 + lane / 16 * 8;
      const int piece = INT8 ? min(slice + lane / 16, SLICES - 1) : 2 * slice + lane / 8 % 2;
      const uint4 v = load_matrices<true>(tile + place_of(position, PIECES / 2 + piece));
      if (!INT8) multiply(sums[slice], v, shares);
      UNROLL for (int next = 0; INT8 && next < 2 && slice + next < SLICES; ++next) {
        multiply(sums[slice + next], next ? widen_transposed(v.z, v.w) : widen_transposed(v.x, v.y), shares);
      }
    }
  }

  // Put the first `columns` into shared memory from place `first` on, or blend them with what is there.
  template <bool BLENDS>
  INLINE void hand_over(int first, int columns) {
    const int lane = threadIdx.x % 32;
    UNROLL for (int column = 0; column < COLUMNS; ++column) {
      UNROLL for (int step = 4; step < 32; step *= 2) mass[column] += __shfl_xor_sync(WARP, mass[column], step);
      const int lane_column = lane % 4 * 2 + column;
      const bool wanted = lane_column < columns;
      float* result = result_at(first + lane_column);
      const Blend blend(BLENDS && wanted ? result[HEAD] : 0, top[column]);
      const auto put = [&](float& place, float value) { place = BLENDS ? blend(place, value) : value; };
      if (BLENDS) __syncwarp();
      if (!wanted) continue;
      UNROLL for (int slice = 0; slice < SLICES; ++slice) UNROLL for (int half = 0; half < 2; ++half)
          put(result[16 * slice + (INT8 ? lane / 4 * 2 + half : lane / 4 + 8 * half)], sums[slice][column + 2 * half]);
      if (lane < 4) put(result[HEAD + 1], mass[column]), result[HEAD] = BLENDS ? blend.top : top[column];
    }
  }
};

INLINE void attend(const Operands& operands, int warp, Tasks tasks, Ring<1> results) {
  const int lane = threadIdx.x % 32;
  Task task = tasks.next();
  uint2 query[SLICES], next_query[SLICES];
  wait_for_previous();
  Column own = read_query(operands, task, warp, next_query);
  u32 brought = 0;  // by pipeline `lane % PIPES`, in the tasks so far
  for (int nth = 0; task.length > 0; ++nth, results.advance()) {
    const bool wide = task.wide();
    const int begin = task.begin, end = task.padded_end(), head = task.head;
    const int columns = min(8, task.members() * GROUP - (wide ? 8 * warp : 0));
    UNROLL for (int slice = 0; slice < SLICES; ++slice) query[slice] = in_order_of_keys(next_query[slice]);
    int lengths[2];
    u32 bias_starts[2] = {};
    UNROLL for (int column = 0; column < 2; ++column) {
      lengths[column] = __shfl_sync(WARP, own.length, lane % 4 * 8 + 4 * column);
      if (EXTENT > 0) bias_starts[column] = __shfl_sync(WARP, own.bias_start, lane % 4 * 8 + 4 * column);
    }
    task = tasks.next();
    own = read_query(operands, task, warp, next_query);
    // A barrier has only two phases, so no warp may wait on another's pipeline before that one has caught up.
    if (wide) asm volatile("bar.sync 1, %0;" ::"n"(32 * PIPES) : "memory");
    int taken = 0, index = wide ? 0 : stream_of(warp, nth);
    do {
      Stream stream;
      Bias bias(operands, begin + index * TILE, lengths, bias_starts);
      ROLLED for (int start = begin + index * TILE; start < end; start += ROUND, ++taken) {
        const Bias next_bias(operands, start + ROUND, lengths, bias_starts);
        const int pipe = wide ? taken % PIPES : warp;
        const Ring<STAGES> ring(pipe_barriers(pipe), __shfl_sync(WARP, brought, pipe) + (wide ? taken / PIPES : taken));
        const u32 tile = shared_start() + pipe * PIPE_BYTES + ring.stage * TILE_BYTES;
        ring.wait_until_full();
        if (columns > 0) stream.add(tile, start, lengths, head, query, bias);
        bias = next_bias;
        __syncwarp();
        if (lane < (wide ? 1 : PIPES)) arrive(ring.empty());
      }
      results.wait_until_empty();
      if (wide && index > 0)
        stream.hand_over<true>(WARP_COLUMNS * warp, columns);
      else
        stream.hand_over<false>(WARP_COLUMNS * (wide ? warp : index), columns);
      __syncwarp();
    } while (wide && ++index < PIPES);
    arrive(results.full());
    brought += cdiv(end - begin - stream_of(lane, nth) * TILE, ROUND);
  }
}

INLINE int channel_in(int chunk) { return min(128 * chunk + 4 * int(threadIdx.x % 32), HEAD - 4); }

// The logits of the gate on four channels of a result.
INLINE uint2 read_gate(const Operands& operands, int row, int head, int chunk) {
  const u16* gate_logits = operands.query + row * QUERY_PITCH + (HEADS + head) * HEAD + channel_in(chunk);
  return GATED ? __ldcg(reinterpret_cast<const uint2*>(gate_logits)) : make_uint2(0, 0);
}

INLINE float read_sink(const Operands& operands, int row, int head) {
  return EXTENT > 0 ? __ldcg(operands.sinks + row * SINK_PITCH + head) : 0;
}

INLINE float gated(float value, u16 logit) { return GATED ? times_sigmoid(value, logit) : value; }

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
  INLINE void store(u16* out, uint2 gate) const {
    const float4 mean = value();
    *reinterpret_cast<uint2*>(out) = make_uint2(pack(gated(mean.x, gate.x), gated(mean.y, gate.x >> 16)),
                                                pack(gated(mean.z, gate.y), gated(mean.w, gate.y >> 16)));
  }
};

// Drops a merged part's output from L2, so that writing it back does not compete with the reads of KV.
INLINE void discard(const float* output) {
  if (HEAD % 32 == 0)
    UNROLL for (int line = 0; line < HEAD; line += 32)
      asm volatile("discard.global.L2 [%0], 128;" ::"l"(output + line) : "memory");
}

// One column of a task. Each lane has four channels.
struct Result {
  Mean mean;
  float top;

  INLINE Result(int place, int channel) : top(result_at(place)[HEAD]) {
    mean.sum = *reinterpret_cast<const float4*>(result_at(place) + channel), mean.mass = result_at(place)[HEAD + 1];
  }
  INLINE Result(float sink) : top(sink * LOG2_E) { mean.mass = 1; }
  INLINE void add(const Result& next) {
    const Blend blend(top, next.top);
    const float4 before = mean.sum, added = next.mean.sum;
    mean.sum = make_float4(blend(before.x, added.x), blend(before.y, added.y),
                           blend(before.z, added.z), blend(before.w, added.w));
    mean.mass = blend(mean.mass, next.mean.mass), top = blend.top;
  }
};

// Merge one query head of a row, in the order of the parts.
INLINE void merge_parts(const Operands& operands, int row, int head, int parts) {
  constexpr int BATCH = 11;  // parts whose loads are in flight together
  const int lane = threadIdx.x % 32;
  const u64 first = u64(row) * ROW_PARTS * HEADS + head;
  const float weight = lane < parts ? __ldcg(operands.weights + first + lane * HEADS) : LOWEST;
  Mean means[CHUNKS];
  uint2 gates[CHUNKS];
  UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) gates[chunk] = read_gate(operands, row, head, chunk);
  ROLLED for (int base = 0; base < parts; base += BATCH) {
    float4 outputs[CHUNKS][BATCH];
    UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk) {
      const float* output = operands.outputs + (first + base * HEADS) * HEAD + channel_in(chunk);
      UNROLL for (int part = 0; part < BATCH; ++part) outputs[chunk][part] =
          base + part < parts ? __ldcg(reinterpret_cast<const float4*>(output + part * HEADS * HEAD))
                              : make_float4(0, 0, 0, 0);
    }
    float top = weight;
    UNROLL for (int step = 1; step < 32; step *= 2) top = fmaxf(top, __shfl_xor_sync(WARP, top, step));
    const float share = power_of_two(weight - top);
    UNROLL for (int part = 0; part < BATCH; ++part) {
      const float part_share = __shfl_sync(WARP, share, base + part);
      UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk)
        means[chunk].add(outputs[chunk][part], part_share, base + part < parts);
    }
  }
  UNROLL for (int chunk = 0; chunk < CHUNKS; ++chunk)
      means[chunk].store(operands.out + (row * HEADS + head) * HEAD + channel_in(chunk), gates[chunk]);
  __syncwarp();
  if (lane < parts) discard(operands.outputs + (first + lane * HEADS) * HEAD);
}

// Whichever part of a row ends last merges all of them. Each lane keeps track of one member.
INLINE void merge(const Operands& operands, int merger, Tasks tasks, Ring<1> results) {
  constexpr int OWN_PIECES = (GROUP + MERGERS - 1) / MERGERS * CHUNKS;
  const int lane = threadIdx.x % 32;
  Task task = tasks.next();
  wait_for_previous();
  for (; task.length > 0; task = tasks.next(), results.advance()) {
    const int own_row = task.row_of(operands, lane), shift = __ffs(task.span) - 1;
    const int parts = ((task.members() > 1 ? operands.position[own_row] : task.length - 1) >> shift) + 1;
    const bool whole = task.length <= task.span;
    const auto nth_of = [&](int piece) { return min(merger + piece / CHUNKS * MERGERS, GROUP - 1); };
    uint2 gates[OWN_PIECES];  // of the task's own row, which is read ahead
    float sinks[OWN_PIECES];
    UNROLL for (int piece = 0; piece < OWN_PIECES; ++piece) {
      gates[piece] = read_gate(operands, task.row, task.head * GROUP + nth_of(piece), piece % CHUNKS);
      sinks[piece] = read_sink(operands, task.row, task.head * GROUP + nth_of(piece));
    }
    results.wait_until_full();
    ROLLED for (int member = 0; member < task.members(); ++member) {
      const int row = __shfl_sync(WARP, own_row, member);
      UNROLL for (int piece = 0; piece < OWN_PIECES; ++piece) {
        if (merger + piece / CHUNKS * MERGERS >= GROUP) continue;
        const int nth = nth_of(piece), channel = channel_in(piece % CHUNKS);
        const int column = member * GROUP + nth, head = task.head * GROUP + nth;
        Result result(column, channel);
        if (!task.wide())
          UNROLL for (int stream = 1; stream < PIPES; ++stream)
              result.add(Result(WARP_COLUMNS * stream + column, channel));
        if (EXTENT > 0 && task.begin == 0)
          result.add(Result(row == task.row ? sinks[piece] : read_sink(operands, row, head)));
        if (whole) {
          const uint2 gate = row == task.row ? gates[piece] : read_gate(operands, row, head, piece % CHUNKS);
          result.mean.store(operands.out + (row * HEADS + head) * HEAD + channel, gate);
        } else {
          const u64 part_index = (u64(row) * ROW_PARTS + (task.begin >> shift)) * HEADS + head;
          *reinterpret_cast<float4*>(operands.outputs + part_index * HEAD + channel) = result.mean.value();
          if (lane == 0) operands.weights[part_index] = result.top + __log2f(result.mean.mass);
        }
      }
    }
    arrive(results.empty());
    if (whole) continue;

    int *arrived = operands.arrived + (own_row * KV_HEADS + task.head) * MERGERS + merger, before = -1;
    __syncwarp();
    if (lane < task.members())
      asm volatile("atom.acq_rel.gpu.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(arrived), "r"(parts - 1) : "memory");
    __syncwarp();
    for (u32 ended = __ballot_sync(WARP, before == parts - 1); ended; ended &= ended - 1) {
      const int row = __shfl_sync(WARP, own_row, __ffs(ended) - 1), count = __shfl_sync(WARP, parts, __ffs(ended) - 1);
      ROLLED for (int nth = merger; nth < GROUP; nth += MERGERS)
          merge_parts(operands, row, task.head * GROUP + nth, count);
    }
  }
}

// On Hopper a thread starts with 80 registers, or 128. They move by whole warpgroups, which the idle warps fill up.
template <int COUNT>
INLINE void take_registers() {
  if (HOPPER && COUNT > (CHUNKS > 1 ? 128 : 80))
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
  else if (HOPPER)
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

extern "C" __global__ void __launch_bounds__(THREADS, HOPPER && CHUNKS == 1 ? 2 : 1)
    decode(const __grid_constant__ Operands operands) {
  let_next_start();
  // Blocks past the first MIN_BLOCKS leave their room to the next kernel, unless there are many tasks.
  const int total = *operands.count * KV_HEADS, blocks = total > MANY_TASKS * gridDim.x ? gridDim.x : MIN_BLOCKS;
  if (blockIdx.x >= blocks) return;
  const int warp = warp_index(), pipe = warp % PIPES;
  const Ring<1> results(pipe_barriers(PIPES));
  const Tasks tasks{results.barriers + results.BARRIER_BYTES};
  tasks.ring.init(threadIdx.x, 1, CONSUMERS);
  if (warp < PIPES) Ring<STAGES>(pipe_barriers(pipe)).init(threadIdx.x % 32, 32, PIPES);
  results.init(threadIdx.x, 32 * PIPES, 32 * MERGERS);
  __syncthreads();
  if (warp < PIPES) {
    take_registers<CHUNKS == 1 ? 120 : 232>();
    attend(operands, pipe, tasks, results);
    wait_before_exit();
  } else if (warp < 2 * PIPES) {
    take_registers<CHUNKS == 1 ? 56 : 80>();
    load_kv(operands, pipe, tasks);
  } else if (CHUNKS == 1 || !HOPPER) {
    take_registers<64>();
    if (pipe < MERGERS) merge(operands, MERGERS > 1 ? pipe : 0, tasks, results);
    if (pipe == MERGERS) schedule(operands, tasks, total, blocks);
  } else if (warp < 3 * PIPES) {
    take_registers<152>();
    if (pipe < MERGERS) merge(operands, pipe, tasks, results);
  } else {
    take_registers<48>();
    if (pipe == 0) schedule(operands, tasks, total, blocks);
  }
}
