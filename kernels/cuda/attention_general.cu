// Attention for any type, depth and alignment. A warp takes one query; each lane scores one key
// of 32, and then gathers a few columns of the values.
#include "element.cuh"

constexpr int kColumnsPerLane = 4;
constexpr u32 kWholeWarp = ~0u;

extern "C" __global__ void __launch_bounds__(128)
    attention_general(const Element* query, const Element* key, const Element* value,
                      const Element* bias, Element* out, const AttentionShape shape) {
  AwaitEarlierKernels();
  const int lane = threadIdx.x % 32;
  const i64 warps = blockDim.x / 32;
  const i64 rows = shape.batch * shape.heads * shape.queries;
  for (i64 index = blockIdx.x * warps + threadIdx.x / 32; index < rows;
       index += gridDim.x * warps) {
    const i64 row = index % shape.queries;
    const i64 head = index / shape.queries % shape.heads;
    const i64 batch = index / shape.queries / shape.heads;
    const Element* own_query = query + shape.query.Offset(batch, head, row);
    const Element* keys = key + shape.key.Offset(batch, head / shape.heads_per_key);
    const Element* values = value + shape.value.Offset(batch, head / shape.heads_per_key);
    const i64 seen = shape.causal ? min(shape.keys, row + 1) : shape.keys;

    for (i64 left = 0; left < shape.value_depth; left += 32 * kColumnsPerLane) {
      Wide largest = -Infinity();
      Wide total = 0;
      Wide sums[kColumnsPerLane] = {};
      for (i64 first = 0; first < seen; first += 32) {
        Wide score = -Infinity();
        if (first + lane < seen) {
          const Element* own_key = keys + (first + lane) * shape.key.row;
          score = 0;
          for (i64 i = 0; i < shape.depth; ++i) score += own_query[i].Widen() * own_key[i].Widen();
          score *= static_cast<Wide>(shape.scale);
          if (bias != nullptr) {
            score += bias[shape.bias.Offset(batch, head, row) + first + lane].Widen();
          }
        }
        Wide next = fmax(largest, score);
        for (int gap = 16; gap > 0; gap /= 2) {
          next = fmax(next, __shfl_xor_sync(kWholeWarp, next, gap));
        }
        const Wide origin = next == -Infinity() ? 0 : next;
        const Wide shrink = exp(largest - origin);
        const Wide own_weight = exp(score - origin);
        largest = next;
        total *= shrink;
        for (Wide& sum : sums) sum *= shrink;
        for (int other = 0; other < min(i64{32}, seen - first); ++other) {
          const Wide weight = __shfl_sync(kWholeWarp, own_weight, other);
          total += weight;
#pragma unroll
          for (int i = 0; i < kColumnsPerLane; ++i) {
            const i64 column = left + 32 * i + lane;
            if (column >= shape.value_depth) continue;
            sums[i] += weight * values[(first + other) * shape.value.row + column].Widen();
          }
        }
      }
#pragma unroll
      for (int i = 0; i < kColumnsPerLane; ++i) {
        const i64 column = left + 32 * i + lane;
        if (column >= shape.value_depth) continue;
        out[shape.out.Offset(batch, head, row) + column] =
            Element::Narrow(total == 0 ? 0 : sums[i] / total);
      }
    }
  }
}
