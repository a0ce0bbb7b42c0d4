// The application's own kernels.
#pragma once

#include <cuda_runtime_api.h>

// values[i] = first + i.
void Count(cudaStream_t stream, float* values, int size, float first);
// to[i] = 10 * from[i].
void Scale(cudaStream_t stream, const float* from, float* to, int size);
