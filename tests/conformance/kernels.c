/* The conformance suite's CPU kernels. kernels.cu has the same ones, and says what they do. */
#include <shunter/abi.h>
#include <string.h>

#define BUFFER(index) (call->arguments[index].buffer.data)
#define VALUE(index, type) (call->arguments[index].type)

/* A workgroup covers 256 elements, as a block does. */
#define FOR_EACH(i, count) \
  for (int64_t i = call->workgroup[0] * 256LL, end = i + 256; i < end && i < (count); ++i)

SHUNTER_KERNEL(reverse) {
  const int64_t count = VALUE(2, i64), width = VALUE(3, i32);
  FOR_EACH(i, count) {
    memcpy((char*)BUFFER(1) + i * width, (const char*)BUFFER(0) + (count - 1 - i) * width, width);
  }
  return 0;
}

SHUNTER_KERNEL(axpy) {
  const float *x = BUFFER(0), *y = BUFFER(1);
  float* out = BUFFER(2);
  FOR_EACH(i, VALUE(3, i64)) { out[i] = VALUE(4, f32) * x[i] + (y ? y[i] : 1); }
  return 0;
}

SHUNTER_KERNEL(scalars) {
  const double values[] = {VALUE(1, i32), VALUE(2, i64), VALUE(3, f32), VALUE(4, f64), !BUFFER(5)};
  memcpy(BUFFER(0), values, sizeof values);
  return 0;
}

SHUNTER_KERNEL(coordinates) {
  const uint32_t* at = call->workgroup;
  uint32_t* out = BUFFER(0);
  memcpy(out + 3 * ((at[2] * call->grid[1] + at[1]) * call->grid[0] + at[0]), at, 3 * sizeof *at);
  return 0;
}

SHUNTER_KERNEL(churn) {
  uint64_t state = 1;
  for (uint64_t steps = *(const uint64_t*)BUFFER(0); steps > 0; --steps) {
    state *= 6364136223846793005u;
  }
  *(uint64_t*)BUFFER(1) = state;
  return 0;
}

SHUNTER_KERNEL(decrement) {
  --*(int32_t*)BUFFER(0);
  return 0;
}

/* Returns its input as its status, which a CUDA kernel cannot do. */
SHUNTER_KERNEL(report) { return *(int32_t*)BUFFER(1) = *(const int32_t*)BUFFER(0); }
