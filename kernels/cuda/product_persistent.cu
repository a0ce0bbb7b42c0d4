// A product with tiles for the whole card. RESIDENT blocks stay on each multiprocessor, and take
// tile after tile; with two, one's epilogue hides behind the other's arithmetic.
//
// The epilogue goes through the ring too. After a tile's last step, each 128 of its columns get a
// stage, in two panels of 64. The addend arrives there, and the result replaces it and is copied
// out. The stage's part of the bias is in the header.
#include "product.cuh"

constexpr int kPanels = TILE_COLUMNS / 64;
constexpr int kPanelBytes = kLeftBytes;
constexpr int kPanelsPerStage = 2 * kPanelBytes <= kStageBytes ? 2 : 1;
constexpr int kBiasBytes = 2 * kRowBytes;

__device__ u32 BiasOf(const Ring& ring) {
  return ring.header + kBarrierBytes + ring.stage * kBiasBytes;
}

__device__ void LoadEpilogue(const Product& product, Ring& ring, int top, int left) {
#pragma unroll
  for (int first = 0; first < kPanels; first += kPanelsPerStage, ring.Advance()) {
    const int panels = min(kPanelsPerStage, kPanels - first);
    const int column = left + 64 * first;
    const int loaded = product.addend != nullptr ? panels : 0;
    const int bias_columns = product.bias != nullptr ? product.columns - column : 0;
    const int bias_bytes = max(0, min(bias_columns, 64 * panels)) * sizeof(Element);
    ring.AwaitEmptied();
    ArriveExpecting(ring.filled(), loaded * kPanelBytes + bias_bytes);
    for (int panel = 0; panel < loaded; ++panel) {
      LoadBox(ring.data() + panel * kPanelBytes, product.addend_map, column + 64 * panel, top,
              ring.filled());
    }
    if (bias_bytes == 0) continue;
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(BiasOf(ring)),
        "l"(product.bias + column), "r"(bias_bytes), "r"(ring.filled())
        : "memory");
  }
}

// Finishes a warp's 16 rows of a panel, which start at `rows` in shared memory.
template <bool HasAddend>
__device__ void FinishPanel(const Product& product, const float* sums, u32 rows, u32 bias) {
  const int lane = threadIdx.x % 32;
  const u32* biases = static_cast<const u32*>(__cvta_shared_to_generic(bias)) + lane % 4;
#pragma unroll
  for (int square = 0; square < 4; ++square) {
    const u32 address = rows + lane % 16 * kRowBytes + ((2 * square + lane / 16) ^ lane % 8) * 16;
    u32 pairs[4];
    if (HasAddend) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                   : "=r"(pairs[0]), "=r"(pairs[1]), "=r"(pairs[2]), "=r"(pairs[3])
                   : "r"(address)
                   : "memory");
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float2 offset = WidenPair(product.bias != nullptr ? biases[8 * square + i / 2 * 4] : 0);
      if (HasAddend) offset = AddPair(offset, pairs[i]);
      const float* own = sums + 8 * square + 2 * i;
      pairs[i] = Finish(own[0], own[1], product.alpha, offset);
    }
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(address),
                 "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                 : "memory");
  }
}

__device__ void StoreTile(const Product& product, const float (&sums)[kSums], Ring& ring, int top,
                          int left, int warp) {
  Ring held = ring;
#pragma unroll
  for (int panel = 0; panel < kPanels; ++panel) {
    const int place = panel % kPanelsPerStage;
    if (place == 0) ring.AwaitFilled();
    const u32 rows = ring.data() + place * kPanelBytes + 16 * warp * kRowBytes;
    const u32 bias = BiasOf(ring) + place * kRowBytes;
    if (product.addend != nullptr) {
      FinishPanel<true>(product, sums + 32 * panel, rows, bias);
    } else {
      FinishPanel<false>(product, sums + 32 * panel, rows, bias);
    }
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncwarp();
    if (threadIdx.x % 32 == 0) {
      asm volatile(
          "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
          " cp.async.bulk.commit_group;" ::"l"(&product.out_map),
          "r"(left + 64 * panel), "r"(top + 16 * warp), "r"(rows)
          : "memory");
    }
    if (place + 1 == kPanelsPerStage || panel + 1 == kPanels) ring.Advance();
  }
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
#pragma unroll
  for (int panel = 0; panel < kPanels; panel += kPanelsPerStage, held.Advance()) {
    // Each thread has read the bias for itself.
    Arrive(held.emptied(), 1);
  }
  __syncwarp();
}

extern "C" __global__ void __launch_bounds__(kThreads, RESIDENT)
    product_persistent(const __grid_constant__ Product product) {
  extern __shared__ __align__(1024) char shared[];
  Ring ring = {static_cast<u32>(__cvta_generic_to_shared(shared)), product.stages};
  const u32 across = (product.columns + TILE_COLUMNS - 1) / TILE_COLUMNS;
  const u32 tiles = across * ((product.rows + kTileRows - 1) / kTileRows);
  // The shuffle tells the compiler that this is the same for the whole warp.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);

  AdmitNextKernel();
  if (threadIdx.x == kMultipliers) {
    PrefetchMap(product.b);
    PrefetchMap(product.a);
    PrefetchMap(product.out_map);
    if (product.addend != nullptr) PrefetchMap(product.addend_map);
    ring.InitBarriers();
  }
  __syncthreads();

  // The other warps touch only what this one has given them, so it waits for them all.
  if (warp == kMultipliers / 32) {
    if (threadIdx.x > kMultipliers) return;
    for (u32 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
      const int top = tile / across * kTileRows;
      const int left = tile % across * TILE_COLUMNS;
      Loader loader(product, top, left, 0);
      int loaded_early = 0;
      if (tile == blockIdx.x) {
        loaded_early = loader.LoadWeightsEarly(ring, product.steps);
        AwaitEarlierKernels();
      }
      loader.Load(ring, product.steps, loaded_early);
      LoadEpilogue(product, ring, top, left);
    }
    return;
  }

  for (u32 tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    float sums[kSums];
    Multiply<RESIDENT == 1>(sums, ring, product.steps, warp / 4);
    StoreTile(product, sums, ring, tile / across * kTileRows, tile % across * TILE_COLUMNS, warp);
  }
}
