// The kernels of record.c.

extern "C" __global__ void append(const float* entries, const int* position, float* cache,
                                  long long features, long long context) {
  const long long i = blockIdx.x * 256LL + threadIdx.x, row = blockIdx.y;
  if (i < features) cache[i * context + *position + row] = entries[row * features + i];
}

extern "C" __global__ void advance(const int* token, const int* end, const int* limit,
                                   int* position, int* last, int* tokens, int* count, int* going,
                                   int n, int context) {
  const int chosen = *token, cached = *position + n, made = *count + 1;
  *going = chosen != *end && made < *limit && cached + 1 < context;
  *position = cached;
  *last = tokens[made - 1] = chosen;
  *count = made;
}
