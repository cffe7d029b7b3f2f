// Mamba-2's scan for decode and rebuilt rows, one row after another. ops/triton/mamba.py describes the chunks.
//
// A block takes 32 channels of one head. Each warp multiplies C with the states of eight of them, and with B at four of
// the chunk's places. A lane has four neighbouring elements in every 128 of each, so all its loads are in flight at once.
// Prefetching the states into L2 from an earlier kernel slows that kernel's neighbours by as much as it gains.

struct Operands {
  const int *end_run, *runs, *position, *slot;
  float* out;
  const float *inputs, *recent;
  float* states;
  const float *log_rate, *skip;
};

constexpr int PIECES = STATE / 128, INNER = HEADS * HEAD, BLOCKS_PER_RUN = INNER / 32;
static_assert(CHUNK == 16, "half a warp has a chunk's places");

// A lane's elements of a vector as long as the state.
struct Vector {
  float4 pieces[PIECES] = {};

  INLINE void load(const float* start) {
    UNROLL for (int nth = 0; nth < PIECES; ++nth) pieces[nth] = reinterpret_cast<const float4*>(start)[32 * nth];
  }
  INLINE void load_once(const float* start) {
    UNROLL for (int nth = 0; nth < PIECES; ++nth) pieces[nth] = __ldcs(reinterpret_cast<const float4*>(start) + 32 * nth);
  }
  INLINE void store(float* start) const {
    UNROLL for (int nth = 0; nth < PIECES; ++nth) reinterpret_cast<float4*>(start)[32 * nth] = pieces[nth];
  }
  INLINE float times(const Vector& other) const {
    float sum = 0;
    UNROLL for (int nth = 0; nth < PIECES; ++nth) {
      const float4 a = pieces[nth], b = other.pieces[nth];
      sum = fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
    }
    return sum;
  }
  INLINE void scale(float by) {
    UNROLL for (float4& a : pieces) a = make_float4(a.x * by, a.y * by, a.z * by, a.w * by);
  }
  INLINE void add(const Vector& other, float by) {
    UNROLL for (int nth = 0; nth < PIECES; ++nth) {
      const float4 a = pieces[nth], b = other.pieces[nth];
      pieces[nth] = make_float4(fmaf(by, b.x, a.x), fmaf(by, b.y, a.y), fmaf(by, b.z, a.z), fmaf(by, b.w, a.w));
    }
  }
};

// Sums each of the values over the warp. A lane gets the sum of value `lane * COUNT / 32`.
template <int COUNT, int APART = 16>
INLINE float warp_sums(float* values) {
  if constexpr (APART == 0) {
    return values[0];
  } else if constexpr (COUNT == 1) {
    values[0] += __shfl_xor_sync(WARP, values[0], APART);
    return warp_sums<1, APART / 2>(values);
  } else {
    const bool upper = threadIdx.x & APART;
    UNROLL for (int nth = 0; nth < COUNT / 2; ++nth) {
      const float low = values[nth], high = values[nth + COUNT / 2];
      values[nth] = (upper ? high : low) + __shfl_xor_sync(WARP, upper ? low : high, APART);
    }
    return warp_sums<COUNT / 2, APART / 2>(values);
  }
}

extern "C" __global__ void __launch_bounds__(128, 6 / PIECES) scan(const __grid_constant__ Operands operands) {
  let_next_start();
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, top = blockIdx.x % BLOCKS_PER_RUN * 32 + 8 * warp;
  const int channel = top + lane / 4, head = top / HEAD, b_at = INNER + head / (HEADS / GROUPS) * STATE + 4 * lane;
  const float rate = expf(operands.log_rate[head]) * 1.4426950408889634f, direct = operands.skip[head];
  int turn = 0;
  if (FOLLOWS) wait_for_previous();
  for (int run = blockIdx.x / BLOCKS_PER_RUN; run < *operands.end_run; run += gridDim.x / BLOCKS_PER_RUN) {
    const int first = operands.runs[run], start = operands.position[first];
    const int stop = start + operands.runs[run + 1] - first;
    const u64 slot = operands.slot[first];
    if (start < 0) continue;
    float* kept = operands.states + slot * SLOT + top * STATE + 4 * lane;
    Vector states[8];
    UNROLL for (int nth = 0; nth < 8; ++nth) if (start >= CHUNK) states[nth].load_once(kept + nth * STATE);
    wait_for_previous();
    ROLLED for (int at = start; at < stop; ++at, turn ^= 1) {
      // A later place repeats this position's inputs, and has a time step of 0.
      const int in_chunk = at % CHUNK;
      const auto line = [&](int place) {
        const int position = at - in_chunk + min(place, in_chunk);
        return position < start ? operands.recent + slot * RECENT_SLOT + min(place, in_chunk) * LINE
                                : operands.inputs + u64(first + position - start) * LINE;
      };
      const float step = lane % CHUNK <= in_chunk ? line(lane % CHUNK)[LINE - HEADS + head] : 0;
      float x[4], carried[8], products[4];
      Vector c, b[4];
      c.load(line(in_chunk) + b_at + GROUPS * STATE);
      UNROLL for (int nth = 0; nth < 4; ++nth) {
        b[nth].load(line(4 * warp + nth) + b_at);
        x[nth] = line(4 * nth + lane % 4)[channel];
      }
      UNROLL for (int nth = 0; nth < 4; ++nth) products[nth] = b[nth].times(c);
      UNROLL for (int nth = 0; nth < 8; ++nth) carried[nth] = states[nth].times(c);
      float* scores = reinterpret_cast<float*>(shared_memory) + turn * CHUNK;
      const float score = warp_sums<4>(products), from_state = warp_sums<8>(carried);
      if (lane % 8 == 0) scores[4 * warp + lane / 8] = score;

      float elapsed = step * rate;
      UNROLL for (int back = 1; back < CHUNK; back *= 2) {
        const float before = __shfl_up_sync(WARP, elapsed, back, CHUNK);
        elapsed += lane % CHUNK >= back ? before : 0;
      }
      const float total = __shfl_sync(WARP, elapsed, in_chunk), decay = power_of_two(-total);
      const float share = power_of_two(fminf(elapsed - total, 0)) * step;  // of each place in the state after `at`
      __syncthreads();
      float y = 0;
      UNROLL for (int nth = 0; nth < 4; ++nth) {
        const int place = 4 * nth + lane % 4;
        y = fmaf(place == in_chunk ? direct : 0, x[nth], y);
        x[nth] *= __shfl_sync(WARP, share, place);
        y = fmaf(scores[place], x[nth], y);
      }
      y = fmaf(from_state, decay, warp_sums<1, 2>(&y));
      if (lane % 4 == 0) operands.out[u64(first + at - start) * PITCH + channel] = y;
      if (in_chunk < CHUNK - 1) continue;

      UNROLL for (Vector& state : states) state.scale(decay);
      ROLLED for (int quarter = 0; quarter < 4; ++quarter) {
        const float weights = quarter == 0 ? x[0] : quarter == 1 ? x[1] : quarter == 2 ? x[2] : x[3];
        UNROLL for (int nth = 0; nth < 4; ++nth) b[nth].load(line(4 * quarter + nth) + b_at);
        UNROLL for (int nth = 0; nth < 4; ++nth) UNROLL for (int each = 0; each < 8; ++each)
            states[each].add(b[nth], __shfl_sync(WARP, weights, 4 * each + nth));
      }
      UNROLL for (int nth = 0; nth < 8; ++nth) states[nth].store(kept + nth * STATE);
    }
  }
  wait_for_previous();
}
