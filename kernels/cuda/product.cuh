// What the two matrix product kernels share. They need sm_90a and a 16-bit ELEMENT.
//
// Both compute out = ACTIVATION(alpha * a @ transpose(b) + bias + addend). A row of `a` is a row of
// a matrix, or the pixels under a convolution's window, which the copy engine gathers.
//
// One thread fills a ring of stages in shared memory, each with 64 terms of a tile's rows of `a`
// and of `b`. Each of GROUPS groups of four warps multiplies 64 of those rows by TILE_COLUMNS.
// Of each 8 columns, lane l sums columns 2 * (l % 4) and the next, in its warp's row l / 4 and
// then in the row 8 below.
#pragma once

#include "element.cuh"

constexpr int kTerms = 64;
constexpr int kRowBytes = kTerms * sizeof(Element);
constexpr int kTileRows = 64 * GROUPS;
constexpr int kLeftBytes = kTileRows * kRowBytes;
constexpr int kStageBytes = kLeftBytes + TILE_COLUMNS * kRowBytes;
constexpr int kMultipliers = 128 * GROUPS;
constexpr int kThreads = kMultipliers + 32;
constexpr int kSums = TILE_COLUMNS / 2;

// Shared memory starts with two barriers for each stage, and what else a kernel keeps there.
constexpr int kMostStages = 11;
constexpr int kBarrierBytes = 256;
constexpr int kHeaderBytes = 3072;

struct alignas(64) TensorMap {
  char opaque[128];
};

// How a window moves along one axis of an image.
struct Sweep {
  int positions, window, stride, padding, dilation;
};

struct Product {
  TensorMap a, b, addend_map, out_map;
  const Element* bias;
  const Element* addend;
  Element* out;
  i64 addend_stride, out_stride;
  int rows, columns;
  // The terms come in runs of `channels`, one for each pixel of the window. A step takes up to
  // kTerms of one run.
  int channels, steps;
  int gathers;
  Sweep x, y;
  int stages;
  int b_is_constant;
  float alpha;
};

__device__ inline void InitBarrier(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

__device__ inline void Arrive(u32 barrier, int threads) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(threads) : "memory");
}

__device__ inline void ArriveExpecting(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

#define AWAIT_BARRIER(scope, barrier, phase)                                       \
  asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.acquire." scope \
               ".shared.b64 done, [%0], %1; @!done bra again; }" ::"r"(barrier),   \
               "r"(phase)                                                          \
               : "memory")

__device__ inline void PrefetchMap(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Whatever lies outside the matrix arrives as zeros.
__device__ inline void LoadBox(u32 to, const TensorMap& map, int column, int row, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(barrier)
      : "memory");
}

// One thread's place in the ring.
struct Ring {
  u32 header;
  int stages;
  int stage = 0;
  u32 phase = 0;

  __device__ u32 data() const { return header + kHeaderBytes + stage * kStageBytes; }
  __device__ u32 filled() const { return header + 8 * stage; }
  __device__ u32 emptied() const { return filled() + 8 * kMostStages; }

  __device__ void Advance() {
    if (++stage < stages) return;
    stage = 0;
    phase ^= 1;
  }
  __device__ void AwaitFilled() const { AWAIT_BARRIER("cta", filled(), phase); }
  // The first time round, this does not wait.
  __device__ void AwaitEmptied() const { AWAIT_BARRIER("cta", emptied(), phase ^ 1); }

  // Called by one thread, before the block synchronises.
  __device__ void InitBarriers() const {
    for (Ring ring = *this; ring.phase == 0; ring.Advance()) {
      InitBarrier(ring.filled(), 1);
      InitBarrier(ring.emptied(), kMultipliers);
    }
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
};

// Called by a whole warp that has finished with a stage.
__device__ inline void Release(u32 emptied) {
  if (threadIdx.x % 32 == 0) Arrive(emptied, 32);
}

// Walks the steps of the tile at (top, left), from step `first`.
class Loader {
 public:
  __device__ Loader(const Product& product, int top, int left, int first)
      : product_(product), top_(top), left_(left), channel_(first * kTerms) {
    if (!product.gathers) return;
    const u32 steps_per_run = (product.channels + kTerms - 1) / kTerms;
    const u32 run = first / steps_per_run;
    channel_ = first % steps_per_run * kTerms;
    run_start_ = run * product.channels;
    across_ = run % product.x.window;
    down_ = run / product.x.window;
    const u32 line = static_cast<u32>(top) / product.x.positions;
    x_ = (top - line * product.x.positions) * product.x.stride - product.x.padding;
    y_ = line % product.y.positions * product.y.stride - product.y.padding;
    image_ = line / product.y.positions;
  }

  // Weights do not depend on earlier kernels, so a fresh ring can take its first ones while those
  // still run. Gives the number of steps for which it did.
  __device__ int LoadWeightsEarly(Ring ring, int steps) const {
    const int count = product_.b_is_constant ? min(steps, ring.stages) : 0;
    Loader ahead = *this;
    for (int step = 0; step < count; ++step, ring.Advance(), ahead.Advance()) ahead.LoadRight(ring);
    // The rest get as far as the card's cache.
    if (!product_.b_is_constant || top_ > 0) return count;
    for (int step = count; step < steps; ++step, ahead.Advance()) {
      asm volatile("cp.async.bulk.prefetch.tensor.2d.L2.global [%0, {%1, %2}];" ::"l"(&product_.b),
                   "r"(ahead.run_start_ + ahead.channel_), "r"(left_)
                   : "memory");
    }
    return count;
  }

  __device__ void Load(Ring& ring, int steps, int loaded_early) {
    for (int step = 0; step < steps; ++step, ring.Advance(), Advance()) {
      if (step >= loaded_early) {
        ring.AwaitEmptied();
        LoadRight(ring);
      }
      LoadLeft(ring);
    }
  }

 private:
  __device__ void Advance() {
    channel_ += kTerms;
    if (channel_ < product_.channels) return;
    channel_ = 0;
    run_start_ += product_.channels;
    if (++across_ < product_.x.window) return;
    across_ = 0;
    ++down_;
  }

  __device__ void LoadRight(const Ring& ring) const {
    ArriveExpecting(ring.filled(), kStageBytes);
    LoadBox(ring.data() + kLeftBytes, product_.b, run_start_ + channel_, left_, ring.filled());
  }

  __device__ void LoadLeft(const Ring& ring) const {
    if (!product_.gathers) return LoadBox(ring.data(), product_.a, channel_, top_, ring.filled());
    asm volatile(
        "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%2, %3, %4, %5}], [%6], {%7, %8};" ::"r"(ring.data()),
        "l"(&product_.a), "r"(channel_), "r"(x_), "r"(y_), "r"(image_), "r"(ring.filled()),
        "h"(static_cast<u16>(across_ * product_.x.dilation)),
        "h"(static_cast<u16>(down_ * product_.y.dilation))
        : "memory");
  }

  const Product& product_;
  int top_, left_;
  int channel_, run_start_ = 0;
  // Within the window.
  int across_ = 0, down_ = 0;
  // The corner of the first row's window.
  int x_ = 0, y_ = 0, image_ = 0;
};

// The instruction names each sum, so there is a list for each width of tile.
#define NAMES_16 "%3,%4,%5,%6,%7,%8,%9,%10"
#define NAMES_32 NAMES_16 ",%11,%12,%13,%14,%15,%16,%17,%18"
#define NAMES_48 NAMES_32 ",%19,%20,%21,%22,%23,%24,%25,%26"
#define NAMES_64 NAMES_48 ",%27,%28,%29,%30,%31,%32,%33,%34"
#define NAMES_96 NAMES_64 ",%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50"
#define NAMES_128 NAMES_96 ",%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63,%64,%65,%66"
#define NAMES_192                                                    \
  NAMES_128                                                          \
  ",%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82" \
  ",%83,%84,%85,%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,%96,%97,%98"
#define NAMES_256                                                                   \
  NAMES_192                                                                         \
  ",%99,%100,%101,%102,%103,%104,%105,%106,%107,%108,%109,%110,%111,%112,%113,%114" \
  ",%115,%116,%117,%118,%119,%120,%121,%122,%123,%124,%125,%126,%127,%128,%129,%130"
#define FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define EIGHT(i) FOUR(i), FOUR(i + 4)
#define SUMS_16 EIGHT(0)
#define SUMS_32 SUMS_16, EIGHT(8)
#define SUMS_48 SUMS_32, EIGHT(16)
#define SUMS_64 SUMS_48, EIGHT(24)
#define SUMS_96 SUMS_64, EIGHT(32), EIGHT(40)
#define SUMS_128 SUMS_96, EIGHT(48), EIGHT(56)
#define SUMS_192 SUMS_128, EIGHT(64), EIGHT(72), EIGHT(80), EIGHT(88)
#define SUMS_256 SUMS_192, EIGHT(96), EIGHT(104), EIGHT(112), EIGHT(120)
#define JOIN(a, b) a##b
#define EXPANDED_JOIN(a, b) JOIN(a, b)
#define SUM_NAMES EXPANDED_JOIN(NAMES_, TILE_COLUMNS)
#define SUMS EXPANDED_JOIN(SUMS_, TILE_COLUMNS)
#define SHAPE_TEXT "m64n" EXPANDED_TEXT_OF(TILE_COLUMNS) "k16"

// Describes rows of 128 bytes, swizzled in groups of 8, as the copy engine leaves them.
__device__ inline u64 DescribeRows(u32 address) {
  return (address & 0x3ffff) >> 4 | u64{1} << 16 | u64{8 * kRowBytes >> 4} << 32 | u64{1} << 62;
}

// Starts adding 16 terms to the sums, or replacing them unless `adds`.
__device__ inline void StartMultiplying(float (&sums)[kSums], u64 a, u64 b, u32 adds) {
  asm volatile(
      "{ .reg .pred adds; setp.ne.u32 adds, %2, 0;"
      " wgmma.mma_async.sync.aligned." SHAPE_TEXT ".f32." ELEMENT_TEXT "." ELEMENT_TEXT
      " {" SUM_NAMES "}, %0, %1, adds, 1, 1, 0, 0; }"
      : "+l"(a), "+l"(b), "+r"(adds), SUMS);
}

// Sets `sums` to the product over the ring's next `steps` stages. With Overlaps, a step starts
// before the last has ended, which keeps the tensor cores busy but holds each stage for longer.
template <bool Overlaps>
__device__ void Multiply(float (&sums)[kSums], Ring& ring, int steps, int group) {
  u32 previous = 0;
#pragma unroll 1
  for (int step = 0; step < steps; ++step, ring.Advance()) {
    const u64 a = DescribeRows(ring.data() + group * 64 * kRowBytes);
    const u64 b = DescribeRows(ring.data() + kLeftBytes);
    ring.AwaitFilled();
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int k = 0; k < kTerms / 16; ++k) StartMultiplying(sums, a + 2 * k, b + 2 * k, step + k);
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(int{Overlaps}) : "memory");
    if (!Overlaps) Release(ring.emptied());
    if (Overlaps && step > 0) Release(previous);
    previous = ring.emptied();
  }
  asm volatile("wgmma.wait_group.sync.aligned 0;" : SUMS::"memory");
  if (Overlaps) Release(previous);
}

// The epilogue, for two neighbouring columns.
__device__ inline u32 Finish(float low, float high, float alpha, float2 offset) {
  float values[2] = {fmaf(low, alpha, offset.x), fmaf(high, alpha, offset.y)};
  Activate(values, ACTIVATION);
  return NarrowPair(values[0], values[1]);
}

__device__ inline float2 AddPair(float2 sum, u32 pair) {
  const float2 more = WidenPair(pair);
  return {sum.x + more.x, sum.y + more.y};
}
