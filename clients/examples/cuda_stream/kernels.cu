#include "kernels.h"

namespace {

constexpr int kThreads = 256;

__global__ void CountKernel(float* values, int size, float first) {
  const int i = blockIdx.x * kThreads + threadIdx.x;
  if (i < size) values[i] = first + i;
}

__global__ void ScaleKernel(const float* from, float* to, int size) {
  const int i = blockIdx.x * kThreads + threadIdx.x;
  if (i < size) to[i] = 10 * from[i];
}

}  // namespace

void Count(cudaStream_t stream, float* values, int size, float first) {
  CountKernel<<<(size + kThreads - 1) / kThreads, kThreads, 0, stream>>>(values, size, first);
}

void Scale(cudaStream_t stream, const float* from, float* to, int size) {
  ScaleKernel<<<(size + kThreads - 1) / kThreads, kThreads, 0, stream>>>(from, to, size);
}
