// Fused attention on tensor cores, for 16-bit types whose rows are aligned to 16 bytes.
//
// A warp takes 16 queries. The block walks the keys 64 at a time, loading one tile while it works
// on another, and keeps a running softmax. DEPTH is a multiple of 16 that covers both depths.
// BIAS_WIDTH is how many elements of the bias can be loaded at once: 0 if there is none, 1 or 2.
//
// Within a 16x8 fragment, lane l holds columns 2 * (l % 4) and the next, of rows l / 4 and 8 more.
#include "element.cuh"

constexpr int kKeys = 64;
constexpr int kVectorsPerRow = DEPTH / 8;
// The padding spreads a column of vectors over all banks.
constexpr int kRowBytes = (DEPTH + 8) * 2;
constexpr int kTileBytes = kKeys * kRowBytes;
constexpr float kLog2E = 1.44269504089f;

// Starts copying `rows` rows into shared memory, with zeros past `valid_rows` and `valid_depth`.
__device__ void Fetch(u32 to, const Element* from, i64 stride, int rows, int valid_rows,
                      int valid_depth) {
  for (int index = threadIdx.x; index < rows * kVectorsPerRow; index += blockDim.x) {
    const int row = index / kVectorsPerRow;
    const int column = index % kVectorsPerRow * 8;
    const bool valid = row < valid_rows && column < valid_depth;
    asm volatile(
        "cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to + row * kRowBytes + column * 2),
        "l"(valid ? from + row * stride + column : from), "r"(valid ? 16 : 0)
        : "memory");
  }
}

#define LOAD_MATRICES(variant, words, address)                                            \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" variant ".shared.b16 {%0,%1,%2,%3}, [%4];" \
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])           \
               : "r"(address)                                                             \
               : "memory")

__device__ void MultiplyAdd(float (&sums)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32." ELEMENT_TEXT "." ELEMENT_TEXT
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

__device__ u32 LoadBiasPair(const Element* row, int column, int keys) {
  if (column >= keys) return 0;
  if (BIAS_WIDTH == 2) return *reinterpret_cast<const u32*>(row + column);
  return row[column].bits | (column + 1 < keys ? u32{row[column + 1].bits} << 16 : 0);
}

extern "C" __global__ void __launch_bounds__(256, DEPTH <= 64 ? 2 : 1)
    attention_tiled(const Element* query, const Element* key, const Element* value,
                    const Element* bias, Element* out, const AttentionShape shape) {
  // Two tiles of keys, two of values, then the queries.
  extern __shared__ __align__(16) char shared[];
  const u32 tiles = __cvta_generic_to_shared(shared);
  const int lane = threadIdx.x % 32;
  const int warp = threadIdx.x / 32;
  const int queries = shape.queries;
  const int keys = shape.keys;
  const int block_rows = blockDim.x / 2;
  const u32 blocks_per_head = (queries + block_rows - 1) / block_rows;
  // Later queries go first, since under a causal mask they take longest.
  const int top = (blocks_per_head - 1 - blockIdx.x % blocks_per_head) * block_rows;
  const u32 head = blockIdx.x / blocks_per_head % static_cast<u32>(shape.heads);
  const u32 batch = blockIdx.x / blocks_per_head / static_cast<u32>(shape.heads);
  const int own_top = top + 16 * warp;
  const int seen = shape.causal ? min(keys, top + block_rows) : keys;
  const float scale = shape.scale;
  key += shape.key.Offset(batch, head / static_cast<u32>(shape.heads_per_key));
  value += shape.value.Offset(batch, head / static_cast<u32>(shape.heads_per_key));
  const auto fetch_tiles = [&](int first) {
    if (first < seen) {
      const u32 to = tiles + first / kKeys % 2 * kTileBytes;
      Fetch(to, key + first * shape.key.row, shape.key.row, kKeys, keys - first, shape.depth);
      Fetch(to + 2 * kTileBytes, value + first * shape.value.row, shape.value.row, kKeys,
            keys - first, shape.value_depth);
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
  };

  AdmitNextKernel();
  AwaitEarlierKernels();
  Fetch(tiles + 4 * kTileBytes, query + shape.query.Offset(batch, head, top), shape.query.row,
        block_rows, queries - top, shape.depth);
  fetch_tiles(0);

  const int own_offset = 4 * kTileBytes + 16 * warp * kRowBytes;
  // Where this lane points when four 8x8 matrices are loaded down then across, or the reverse.
  const u32 down_first = lane % 16 * kRowBytes + lane / 16 * 16;
  const u32 across_first = (lane % 8 + lane / 16 * 8) * kRowBytes + lane / 8 % 2 * 16;
  float sums[DEPTH / 8][4] = {};
  float largest[2] = {-Infinity(), -Infinity()};
  float total[2] = {};

  for (int first = 0; first < seen; first += kKeys) {
    fetch_tiles(first + kKeys);
    const int own_column = first + lane % 4 * 2;
    u32 biases[2][kKeys / 8] = {};
#pragma unroll
    for (int half = 0; half < 2 && BIAS_WIDTH > 0; ++half) {
      const int row = min(own_top + lane / 4 + 8 * half, queries - 1);
      const Element* bias_row = bias + shape.bias.Offset(batch, head, row);
#pragma unroll
      for (int n = 0; n < kKeys / 8; ++n) {
        biases[half][n] = LoadBiasPair(bias_row, own_column + 8 * n, keys);
      }
    }
    asm volatile("cp.async.wait_group 1;" ::: "memory");
    __syncthreads();
    const u32 key_tile = tiles + first / kKeys % 2 * kTileBytes;

    float scores[kKeys / 8][4] = {};
#pragma unroll
    for (int k = 0; k < DEPTH / 16; ++k) {
      u32 a[4];
      LOAD_MATRICES("", a, tiles + own_offset + down_first + 32 * k);
#pragma unroll
      for (int n = 0; n < kKeys / 16; ++n) {
        u32 b[4];
        LOAD_MATRICES("", b, key_tile + 16 * n * kRowBytes + across_first + 32 * k);
        MultiplyAdd(scores[2 * n], a, b[0], b[1]);
        MultiplyAdd(scores[2 * n + 1], a, b[2], b[3]);
      }
    }

    const bool ragged = first + kKeys > (shape.causal ? min(keys, own_top + 1) : keys);
    u32 weights[kKeys / 16][4];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int n = 0; n < kKeys / 8; ++n) {
        const float2 added = BIAS_WIDTH > 0 ? WidenPair(biases[half][n]) : float2{};
        scores[n][2 * half] = fmaf(scores[n][2 * half], scale, added.x);
        scores[n][2 * half + 1] = fmaf(scores[n][2 * half + 1], scale, added.y);
      }
      if (ragged) {
        const int end = shape.causal ? min(keys, own_top + lane / 4 + 8 * half + 1) : keys;
#pragma unroll
        for (int i = 0; i < kKeys / 4; ++i) {
          if (own_column + i / 2 * 8 + i % 2 >= end) scores[i / 2][2 * half + i % 2] = -Infinity();
        }
      }
      float next = largest[half];
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) next = fmaxf(next, scores[i / 2][2 * half + i % 2]);
      next = fmaxf(next, __shfl_xor_sync(~0u, next, 1));
      next = fmaxf(next, __shfl_xor_sync(~0u, next, 2));
      // Subtracting before scaling keeps a mask of the type's lowest value finite.
      const float origin = next == -Infinity() ? 0 : next;
      const float shrink = QuickExp2((largest[half] - origin) * kLog2E);
      largest[half] = next;
      total[half] *= shrink;
#pragma unroll
      for (int i = 0; i < DEPTH / 4; ++i) sums[i / 2][2 * half + i % 2] *= shrink;
#pragma unroll
      for (int n = 0; n < kKeys / 8; ++n) {
        const float low = QuickExp2((scores[n][2 * half] - origin) * kLog2E);
        const float high = QuickExp2((scores[n][2 * half + 1] - origin) * kLog2E);
        total[half] += low + high;
        weights[n / 2][n % 2 * 2 + half] = NarrowPair(low, high);
      }
    }

#pragma unroll
    for (int k = 0; k < kKeys / 16; ++k) {
#pragma unroll
      for (int n = 0; n < DEPTH / 16; ++n) {
        u32 b[4];
        LOAD_MATRICES(".trans", b,
                      key_tile + 2 * kTileBytes + 16 * k * kRowBytes + down_first + 32 * n);
        MultiplyAdd(sums[2 * n], weights[k], b[0], b[1]);
        MultiplyAdd(sums[2 * n + 1], weights[k], b[2], b[3]);
      }
    }
    __syncthreads();
  }

  // The results pass through the warp's own queries' rows, to leave as whole vectors.
  char* own_rows = shared + own_offset;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    total[half] += __shfl_xor_sync(~0u, total[half], 1);
    total[half] += __shfl_xor_sync(~0u, total[half], 2);
    const float factor = total[half] == 0 ? 0 : 1 / total[half];
#pragma unroll
    for (int n = 0; n < DEPTH / 8; ++n) {
      *reinterpret_cast<u32*>(own_rows + (lane / 4 + 8 * half) * kRowBytes + 16 * n +
                              lane % 4 * 4) =
          NarrowPair(sums[n][2 * half] * factor, sums[n][2 * half + 1] * factor);
    }
  }
  __syncwarp();
  out += shape.out.Offset(batch, head, own_top);
#pragma unroll
  for (int index = lane; index < 16 * kVectorsPerRow; index += 32) {
    const int row = index / kVectorsPerRow;
    const int column = index % kVectorsPerRow * 8;
    if (own_top + row >= queries || column >= shape.value_depth) continue;
    *reinterpret_cast<uint4*>(out + row * shape.out.row + column) =
        *reinterpret_cast<const uint4*>(own_rows + row * kRowBytes + column * 2);
  }
}
