#include <shunter/abi.h>

// Puts the keys and values of `n` tokens in the cache, from `position` on.
SHUNTER_KERNEL(append) {
  const float* entries = call->arguments[0].buffer.data;
  const int32_t* position = call->arguments[1].buffer.data;
  float* cache = call->arguments[2].buffer.data;
  const int64_t features = call->arguments[3].i64, context = call->arguments[4].i64;
  const int64_t begin = (int64_t)call->workgroup[0] * 256, row = call->workgroup[1];
  for (int64_t i = begin; i < begin + 256 && i < features; ++i) {
    cache[i * context + *position + row] = entries[row * features + i];
  }
  return 0;
}

// Takes in the token that follows those, and says whether to go on.
SHUNTER_KERNEL(advance) {
  const int32_t* token = call->arguments[0].buffer.data;
  const int32_t* end = call->arguments[1].buffer.data;
  const int32_t* limit = call->arguments[2].buffer.data;
  int32_t* position = call->arguments[3].buffer.data;
  int32_t* last = call->arguments[4].buffer.data;
  int32_t* tokens = call->arguments[5].buffer.data;
  int32_t* count = call->arguments[6].buffer.data;
  int32_t* going = call->arguments[7].buffer.data;
  const int32_t n = call->arguments[8].i32, context = call->arguments[9].i32;
  *position += n;
  *last = tokens[(*count)++] = *token;
  *going = *token != *end && *count < *limit && *position + 1 < context;
  return 0;
}
