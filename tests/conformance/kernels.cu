// The conformance suite's CUDA kernels. glsl/ has the same ones for Vulkan.
#include <cstdint>

__device__ int64_t Element() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

// Reverses the order of `count` elements of `width` bytes.
extern "C" __global__ void reverse(const char* in, char* out, int64_t count, int32_t width) {
  if (const int64_t i = Element(); i < count) {
    for (int byte = 0; byte < width; ++byte) {
      out[i * width + byte] = in[(count - 1 - i) * width + byte];
    }
  }
}

// out = a * x + y, where a null y is all ones.
extern "C" __global__ void axpy(const float* x, const float* y, float* out, int64_t count,
                                float a) {
  if (const int64_t i = Element(); i < count) out[i] = a * x[i] + (y ? y[i] : 1);
}

// Shows one argument of each kind.
extern "C" __global__ void scalars(double* out, int32_t a, int64_t b, float c, double d, void* e) {
  out[0] = a;
  out[1] = b;
  out[2] = c;
  out[3] = d;
  out[4] = e == nullptr;
}

// Each block writes its own x, y and z.
extern "C" __global__ void coordinates(uint32_t* out) {
  out += 3 * ((blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x);
  out[0] = blockIdx.x;
  out[1] = blockIdx.y;
  out[2] = blockIdx.z;
}

// Raises a constant to the power `*steps`, slowly.
extern "C" __global__ void churn(const uint64_t* steps, uint64_t* out) {
  uint64_t state = 1;
#pragma unroll 1
  for (uint64_t left = *steps; left > 0; --left) state *= 6364136223846793005u;
  *out = state;
}

extern "C" __global__ void decrement(int32_t* counter) { --*counter; }
