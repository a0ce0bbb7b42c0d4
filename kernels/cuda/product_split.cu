// A product too small to fill the card, where latency is what counts. Each tile goes to one
// cluster, whose blocks share out the terms and then add up each other's sums.
//
// Of a tile's strips of 8 columns, block r of a cluster of n finishes strips r, r + n and so on.
// The partial sums that it receives follow the ring: by its strip, by sender, by thread.
#include "product.cuh"

constexpr int kStrips = TILE_COLUMNS / 8;
constexpr int kStripBytes = kMultipliers * sizeof(float4);

__device__ u32 InBlock(u32 address, int rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// Leaves the totals of this block's strips at the start of `sums`.
__device__ void AddAcrossCluster(float (&sums)[kSums], u32 inbox, u32 received) {
  const int blocks = gridDim.x;
  const int rank = blockIdx.x;
  inbox += threadIdx.x * sizeof(float4);
  u32 place = inbox + rank * kStripBytes;
  int owner = 0;
#pragma unroll
  for (int strip = 0; strip < kStrips; ++strip) {
    const float* own = sums + 4 * strip;
    if (owner == rank) {
      *static_cast<float4*>(__cvta_shared_to_generic(place)) = {own[0], own[1], own[2], own[3]};
    } else {
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32"
          " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(InBlock(place, owner)),
          "f"(own[0]), "f"(own[1]), "f"(own[2]), "f"(own[3]), "r"(InBlock(received, owner))
          : "memory");
    }
    if (++owner < blocks) continue;
    owner = 0;
    place += blocks * kStripBytes;
  }
  AWAIT_BARRIER("cluster", received, 0);
#pragma unroll
  for (int index = 0; index < kStrips / 2; ++index) {
    if (rank + index * blocks >= kStrips) break;
    float4 total = {};
#pragma unroll 2
    for (int sender = 0; sender < blocks; ++sender, inbox += kStripBytes) {
      const float4 part = *static_cast<const float4*>(__cvta_shared_to_generic(inbox));
      total = {total.x + part.x, total.y + part.y, total.z + part.z, total.w + part.w};
    }
    sums[4 * index] = total.x;
    sums[4 * index + 1] = total.y;
    sums[4 * index + 2] = total.z;
    sums[4 * index + 3] = total.w;
  }
}

__device__ u32 LoadPair(const Element* address) {
  u32 pair;
  asm volatile("ld.global.cg.u32 %0, [%1];" : "=r"(pair) : "l"(address) : "memory");
  return pair;
}

// The grid is (blocks of a cluster, tiles across, tiles down).
extern "C" __global__ void __launch_bounds__(kThreads, 2)
    product_split(const __grid_constant__ Product product) {
  extern __shared__ __align__(1024) char shared[];
  Ring ring = {static_cast<u32>(__cvta_generic_to_shared(shared)), product.stages};
  const u32 received = ring.header + kBarrierBytes;
  const u32 blocks = gridDim.x;
  const u32 rank = blockIdx.x;
  const int top = blockIdx.z * kTileRows;
  const int left = blockIdx.y * TILE_COLUMNS;
  const int first = product.steps * rank / blocks;
  const int steps = product.steps * (rank + 1) / blocks - first;
  const int strips = (kStrips - rank + blocks - 1) / blocks;

  if (threadIdx.x == kMultipliers) {
    PrefetchMap(product.b);
    PrefetchMap(product.a);
    InitBarrier(received, 1);
    ArriveExpecting(received, strips * (blocks - 1) * kStripBytes);
    ring.InitBarriers();
  }
  __syncthreads();
  if (blocks > 1) {
    asm volatile("barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;" ::
                     : "memory");
  }

  if (threadIdx.x >= kMultipliers) {
    if (threadIdx.x > kMultipliers) return;
    Loader loader(product, top, left, first);
    const int loaded_early = loader.LoadWeightsEarly(ring, steps);
    AwaitEarlierKernels();
    AdmitNextKernel();
    loader.Load(ring, steps, loaded_early);
    return;
  }

  const int row = top + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
  const int own_left = left + 8 * rank + threadIdx.x % 4 * 2;
  const int gap = 8 * blocks;
  const int own_right = min(product.columns, left + TILE_COLUMNS);
  AwaitEarlierKernels();
  // No sooner, or a whole chain of waiting kernels would crowd the multiprocessors.
  AdmitNextKernel();

  // These arrive while the product is computed.
  u32 biases[kStrips] = {};
  u32 addends[kStrips][2] = {};
#pragma unroll
  for (int index = 0; index < kStrips; ++index) {
    const int column = own_left + index * gap;
    if (column >= own_right) continue;
    if (product.bias != nullptr) biases[index] = LoadPair(product.bias + column);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (product.addend == nullptr || row + 8 * half >= product.rows) continue;
      addends[index][half] =
          LoadPair(product.addend + (row + 8 * half) * product.addend_stride + column);
    }
  }

  float sums[kSums];
  Multiply<true>(sums, ring, steps, 0);
  if (blocks > 1) {
    AddAcrossCluster(sums, ring.header + kHeaderBytes + ring.stages * kStageBytes, received);
  }

#pragma unroll
  for (int index = 0; index < kStrips; ++index) {
    const int column = own_left + index * gap;
    if (column >= own_right) break;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float* own = sums + 4 * index + 2 * half;
      const u32 result = Finish(own[0], own[1], product.alpha,
                                AddPair(WidenPair(biases[index]), addends[index][half]));
      if (row + 8 * half >= product.rows) continue;
      *reinterpret_cast<u32*>(product.out + (row + 8 * half) * product.out_stride + column) =
          result;
    }
  }
}
