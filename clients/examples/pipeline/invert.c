#include <shunter/abi.h>

// One row for each workgroup.
SHUNTER_KERNEL(invert) {
  const int64_t width = call->arguments[2].i64;
  const int64_t start = call->workgroup[0] * width;
  const uint8_t* frame = call->arguments[0].buffer.data;
  uint8_t* negative = call->arguments[1].buffer.data;
  for (int64_t i = start; i < start + width; ++i) negative[i] = 255 - frame[i];
  return 0;
}
