// Wrappers for PTX. Shared memory is addressed by 32-bit offsets. FLOAT names the 16-bit type in PTX.
//
// HOPPER allows the instructions that only that generation has. PDL allows those of compute capability 9.0 and later.

typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

constexpr u32 WARP = 0xffffffff;
constexpr bool BRAIN = FLOAT[0] == 'b';
constexpr u64 EVICT_NORMAL = 0x1000000000000000, EVICT_FIRST = 0x12F0000000000000;  // what createpolicy returns

extern __shared__ __align__(1024) unsigned char shared_memory[];

INLINE u32 shared_start() { return __cvta_generic_to_shared(shared_memory); }

INLINE int cdiv(int a, int b) { return (a + b - 1) / b; }

// The shuffle tells the compiler that all lanes agree.
INLINE int warp_index() { return __shfl_sync(WARP, threadIdx.x / 32, 0); }

// Programmatic dependent launch. ops/triton/launch.py gives the rules, and `Waits` in build.py the meaning of WAITS.
enum Waits { BEFORE_READS, BEFORE_NEXT_STARTS, BEFORE_EXIT };

INLINE void let_next_start() {
  if (PDL && WAITS != BEFORE_NEXT_STARTS) asm volatile("griddepcontrol.launch_dependents;");
}

INLINE void wait_for_previous() {
  if (PDL && WAITS != BEFORE_EXIT) asm volatile("griddepcontrol.wait;" ::: "memory");
  if (PDL && WAITS == BEFORE_NEXT_STARTS) asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

INLINE void wait_before_exit() {
  if (PDL && WAITS == BEFORE_EXIT && blockIdx.x == 0 && threadIdx.x == 0)
    asm volatile("griddepcontrol.wait;" ::: "memory");
}

// Copies 16 bytes to shared memory in the background, or without `copies` writes zeros.
INLINE void copy_or_zero(u32 target, const void* source, bool copies) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source), "r"(copies ? 16 : 0)
               : "memory");
}

INLINE void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Wait until at most PENDING of this thread's groups of copies are running.
template <int PENDING>
INLINE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

INLINE void wait_for_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// This thread arrives once the copies that it has started so far have ended.
INLINE void arrive_after_copies(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}

INLINE void init_barrier(u32 barrier, int count) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(count) : "memory");
}

INLINE void arrive(u32 barrier) { asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory"); }

// Older cards cannot suspend a warp on a barrier, so it polls. Naps between the polls are slower.
INLINE void wait(u32 barrier, int parity) {
  if (PDL)
    asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }"
                 ::"r"(barrier), "r"(parity) : "memory");
  else
    asm volatile("{ .reg .pred done; again: mbarrier.test_wait.parity.shared::cta.b64 done, [%0], %1;"
                 " @!done bra again; }" ::"r"(barrier), "r"(parity) : "memory");
}

// A cursor in a ring of pipeline stages. Each stage has a barrier that says it is full, and one that says it is empty.
template <int SIZE>
struct Ring {
  static constexpr int BARRIER_BYTES = 16 * SIZE;
  u32 barriers;
  int stage = 0, phase = 0;

  INLINE Ring(u32 barriers) : barriers(barriers) {}
  INLINE Ring(u32 barriers, u32 used) : barriers(barriers), stage(used % SIZE), phase(used / SIZE % 2) {}
  INLINE u32 full() const { return barriers + 16 * stage; }
  INLINE u32 empty() const { return full() + 8; }
  INLINE void wait_until_full() const { wait(full(), phase); }
  INLINE void wait_until_empty() const { wait(empty(), phase ^ 1); }
  // The ring is first filled while the previous kernel runs. Loading it in one burst would delay that kernel's reads.
  INLINE void pace(int issued, int in_flight) const {
    if (issued >= in_flight && issued < SIZE) wait(full() - 16 * in_flight, 0);
  }
  INLINE void advance() {
    if (++stage == SIZE) stage = 0, phase ^= 1;
  }
  // Each thread that calls this sets up one stage.
  INLINE void init(int index, int producers, int consumers) const {
    if (index < SIZE)
      init_barrier(barriers + 16 * index, producers), init_barrier(barriers + 16 * index + 8, consumers);
  }
};

INLINE u32 pack(float low, float high) {
  u32 both;
  asm("cvt.rn." FLOAT "x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  return both;
}

INLINE float widen(u16 half) {
  float value;
  asm("cvt.f32." FLOAT " %0, %1;" : "=f"(value) : "h"(half));
  return value;
}

// `a * b + c` and `a * b`, on two 16-bit floats in each word.
INLINE u32 multiply_add(u32 a, u32 b, u32 c) {
  asm("fma.rn." FLOAT "x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

INLINE u32 times(u32 a, u32 b) { return multiply_add(a, b, 0x80008000); }

// Written so, it becomes part of the multiplication that uses it.
INLINE u32 half_twice(u32 word, int half) {
  u16 low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(word));
  asm("mov.b32 %0, {%1, %1};" : "=r"(word) : "h"(half ? high : low));
  return word;
}

// `word & MASK ^ bits` in one instruction, where the compiler would take two for two constants.
template <u32 MASK>
INLINE u32 masked_xor(u32 word, u32 bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6A;" : "+r"(word) : "n"(MASK), "r"(bits));
  return word;
}

// sums[16, 8] += a[16, 16] @ b[16, 8]
INLINE void multiply(float* sums, uint4 a, uint2 b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." FLOAT "." FLOAT
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9},"
      " {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

// Bytes 0 and 2 of a word, as signed numbers over WIDENED, in two 16-bit floats. Each byte becomes the low bits of a
// float, which one exact multiply-add then moves. The conversion instructions run at a quarter of this rate.
constexpr float WIDENED = 64;
INLINE u32 widen_even(u32 bytes) {
  constexpr u32 BITS = BRAIN ? 0x00800080 : 0x4C804C80;  // (byte + 128) * 2^-133, or 16 + (byte + 128) / 64
  constexpr u32 GAIN = BRAIN ? 0x7F007F00 : 0x3C003C00, OFFSET = BRAIN ? 0xC000C000 : 0xCC80CC80;
  return multiply_add(masked_xor<0x00FF00FF>(bytes, BITS), GAIN, OFFSET);
}

INLINE u32 widen_odd(u32 bytes) { return widen_even(bytes >> 8); }

// An MMA's first operand, from two matrices of bytes that were loaded transposed. Its rows come in another order: row i
// has the bytes' column 2i, and row i + 8 has column 2i + 1.
INLINE uint4 widen_transposed(u32 early, u32 late) {
  return make_uint4(widen_even(early), widen_odd(early), widen_even(late), widen_odd(late));
}

// Four matrices of 8 by 8 words of 16 bits. Each lane names a row, and gets two words of each matrix.
template <bool TRANSPOSED>
INLINE uint4 load_matrices(u32 address) {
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
  return a;
}

INLINE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

INLINE float times_sigmoid(float value, u16 logit) {
  return value * reciprocal(1 + power_of_two(widen(logit) * -1.4426950408889634f));
}

// A WGMMA descriptor for 128-byte lines in TMA's swizzle, with 1,024 bytes from one group of eight lines to the next.
INLINE u64 descriptor_at(u32 address) { return u64(0x40000040) << 32 | 0x10000 | (address & 0x3FFFF) >> 4; }

// After a WGMMA a thread has two rows, eight apart. In each slice of eight columns it has two neighbours, and the other
// six are with the rest of its quad of lanes. This swaps four words among a quad, as in a transposed matrix.
INLINE uint4 transposed(u32 a, u32 b, u32 c, u32 d) {
  const bool odd = threadIdx.x & 1, upper = threadIdx.x & 2;
  u32 one = __shfl_xor_sync(WARP, odd ? a : b, 1), two = __shfl_xor_sync(WARP, odd ? c : d, 1);
  a = odd ? one : a, b = odd ? b : one, c = odd ? two : c, d = odd ? d : two;
  one = __shfl_xor_sync(WARP, upper ? a : c, 2), two = __shfl_xor_sync(WARP, upper ? b : d, 2);
  return upper ? make_uint4(one, two, c, d) : make_uint4(a, b, one, two);
}
