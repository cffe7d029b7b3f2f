// Mamba-2's scan for decode and rebuilt rows, one row after another. ops/triton/mamba.py describes the chunks.
//
// A warp takes eight channels of one head, and needs no other warp. The four lanes of a quad share a channel's state.
// They also share the products of C with two positions' B, which have the same shape.

struct Operands {
  const int *end_run, *runs, *position, *slot;
  float* out;
  const float *inputs, *recent;
  float* states;
  const float *log_rate, *skip;
};

constexpr int PIECES = STATE / 16, INNER = HEADS * HEAD, BLOCKS_PER_RUN = INNER / 32;
static_assert(CHUNK == 16, "half a warp has a chunk's positions");

INLINE float4 piece_of(const float* values, int piece) { return reinterpret_cast<const float4*>(values)[4 * piece]; }

INLINE float add_products(float sum, float4 a, float4 b) {
  return fmaf(a.w, b.w, fmaf(a.z, b.z, fmaf(a.y, b.y, fmaf(a.x, b.x, sum))));
}

INLINE float quad_sum(float value) {
  value += __shfl_xor_sync(WARP, value, 1);
  return value + __shfl_xor_sync(WARP, value, 2);
}

extern "C" __global__ void __launch_bounds__(128, BLOCKS) scan(const __grid_constant__ Operands operands) {
  let_next_start();
  const int lane = threadIdx.x % 32, quad = lane / 4, channel = blockIdx.x % BLOCKS_PER_RUN * 32 + threadIdx.x / 4;
  const int head = channel / HEAD, b_at = INNER + head / (HEADS / GROUPS) * STATE + lane % 4 * 4;
  const float rate = expf(operands.log_rate[head]) * 1.4426950408889634f, direct = operands.skip[head];
  if (FOLLOWS) wait_for_previous();
  for (int run = blockIdx.x / BLOCKS_PER_RUN; run < *operands.end_run; run += gridDim.x / BLOCKS_PER_RUN) {
    const int first = operands.runs[run], start = operands.position[first], stop = start + operands.runs[run + 1] - first;
    const u64 slot = operands.slot[first];
    if (start < 0) continue;
    float4* kept = reinterpret_cast<float4*>(operands.states + slot * SLOT + channel * STATE) + lane % 4;
    float4 state[PIECES];
    UNROLL for (int piece = 0; piece < PIECES; ++piece) state[piece] =
        start < CHUNK ? make_float4(0, 0, 0, 0) : __ldcs(kept + 4 * piece);
    wait_for_previous();
    ROLLED for (int at = start; at < stop; ++at) {
      // A later place repeats this position's inputs, and has a time step of 0.
      const int own = at % CHUNK;
      const auto line = [&](int place) {
        const int position = at - own + min(place, own);
        return position < start ? operands.recent + slot * RECENT_SLOT + position % CHUNK * LINE
                                : operands.inputs + u64(first + position - start) * LINE;
      };
      const float step = lane % CHUNK <= own ? line(lane % CHUNK)[LINE - HEADS + head] : 0;
      float x[4];
      UNROLL for (int nth = 0; nth < 4; ++nth) x[nth] = line(4 * nth + lane % 4)[channel];

      const float *c = line(own) + b_at + GROUPS * STATE, *early = line(quad) + b_at, *late = line(quad + 8) + b_at;
      float carried = 0, scores[2] = {};
      UNROLL for (int piece = 0; piece < PIECES; ++piece) {
        const float4 own_c = piece_of(c, piece);
        carried = add_products(carried, state[piece], own_c);
        scores[0] = add_products(scores[0], piece_of(early, piece), own_c);
        scores[1] = add_products(scores[1], piece_of(late, piece), own_c);
      }
      scores[0] = quad_sum(scores[0]), scores[1] = quad_sum(scores[1]);

      float elapsed = step * rate;
      UNROLL for (int back = 1; back < CHUNK; back *= 2) {
        const float before = __shfl_up_sync(WARP, elapsed, back, CHUNK);
        elapsed += lane % CHUNK >= back ? before : 0;
      }
      const float total = __shfl_sync(WARP, elapsed, own), decay = power_of_two(-total);
      const float share = power_of_two(fminf(elapsed - total, 0)) * step;  // of each place in the state after `at`
      float y = carried * decay;
      UNROLL for (int nth = 0; nth < 4; ++nth) {
        const int place = 4 * nth + lane % 4;
        const float weight = __shfl_sync(WARP, scores[nth / 2], place % 8 * 4) * __shfl_sync(WARP, share, place);
        y = fmaf(weight + (place == own ? direct : 0), x[nth], y);
      }
      y = quad_sum(y);
      if (lane % 4 == 0) operands.out[u64(first + at - start) * PITCH + channel] = y;
      if (own < CHUNK - 1) continue;

      UNROLL for (int piece = 0; piece < PIECES; ++piece) {
        float4& sum = state[piece];
        sum = make_float4(sum.x * decay, sum.y * decay, sum.z * decay, sum.w * decay);
      }
      ROLLED for (int place = 0; place < CHUNK; ++place) {
        const float* inputs = line(place);
        const float weight = inputs[channel] * __shfl_sync(WARP, share, place);
        UNROLL for (int piece = 0; piece < PIECES; ++piece) {
          const float4 b = piece_of(inputs + b_at, piece), sum = state[piece];
          state[piece] = make_float4(fmaf(weight, b.x, sum.x), fmaf(weight, b.y, sum.y), fmaf(weight, b.z, sum.z),
                                     fmaf(weight, b.w, sum.w));
        }
      }
      UNROLL for (int piece = 0; piece < PIECES; ++piece) kept[4 * piece] = state[piece];
    }
  }
  wait_for_previous();
}
