// out = activation(the sum of up to three strided tensors), WIDTH elements at a time.
#include "element.cuh"

constexpr int kInputs = 3;
constexpr int kMostAxes = 5;

struct alignas(sizeof(Element) * WIDTH) Vector {
  Element elements[WIDTH];
};

// An input may be null.
struct Addresses {
  const Element* inputs[kInputs];
  Element* out;
};

struct Walk {
  // From the innermost. Strides are the inputs', then the output's.
  struct {
    i64 extent;
    i64 strides[kInputs + 1];
  } axes[kMostAxes];
  i64 rank;
  i64 count;
};

extern "C" __global__ void __launch_bounds__(256)
    elementwise(const Addresses addresses, const Walk walk, int activation) {
  AdmitNextKernel();
  AwaitEarlierKernels();
  const i64 step = i64{gridDim.x} * blockDim.x;
  for (i64 index = i64{blockIdx.x} * blockDim.x + threadIdx.x; index < walk.count; index += step) {
    i64 offsets[kInputs + 1] = {};
    u64 rest = index;
#pragma unroll
    for (int axis = 0; axis < kMostAxes; ++axis) {
      const bool last = axis + 1 >= walk.rank;
      const u64 outer = last ? 0 : rest / walk.axes[axis].extent;
      const i64 position = rest - outer * walk.axes[axis].extent;
#pragma unroll
      for (int i = 0; i <= kInputs; ++i) offsets[i] += position * walk.axes[axis].strides[i];
      if (last) break;
      rest = outer;
    }

    Wide sums[WIDTH] = {};
#pragma unroll
    for (int i = 0; i < kInputs; ++i) {
      if (addresses.inputs[i] == nullptr) continue;
      const Vector input = *reinterpret_cast<const Vector*>(addresses.inputs[i] + offsets[i]);
#pragma unroll
      for (int j = 0; j < WIDTH; ++j) sums[j] += input.elements[j].Widen();
    }
    Activate(sums, activation);
    Vector result;
#pragma unroll
    for (int j = 0; j < WIDTH; ++j) result.elements[j] = Element::Narrow(sums[j]);
    *reinterpret_cast<Vector*>(addresses.out + offsets[kInputs]) = result;
  }
}
