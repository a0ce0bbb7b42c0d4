/* Calls IREE's CPU kernels through Shunter's kernel interface. The structures are the parts of
 * IREE's executable library interface, version 0, that its kernels read. The list of kernels, as
 * ADAPT lines, is appended to this file. */
#include <shunter/abi.h>
#include <stddef.h>

enum { kMostArguments = 256, kMemoryAlignment = 64 };

struct environment {
  const void* constants_and_imports[4];
  /* All zeros, so kernels use only the features that they were compiled for. */
  uint64_t processor[8];
};

struct dispatch {
  uint32_t size_x, size_y;
  uint16_t size_z, constant_count;
  uint32_t count_x, count_y;
  uint16_t count_z;
  uint8_t concurrency, binding_count;
  const uint32_t* constants;
  void* const* addresses;
  const size_t* lengths;
};

struct workgroup {
  uint32_t x, y;
  uint16_t z, reserved;
  uint32_t processor;
  void* memory;
  uint32_t memory_bytes;
};

typedef int generated_kernel(const struct environment*, const struct dispatch*,
                             const struct workgroup*);

/* A dispatch gives its buffers, and then its numbers as i32. */
static inline int32_t adapt(const shunter_call* call, generated_kernel* kernel, uint8_t buffers,
                            void* memory, uint32_t memory_bytes) {
  static const struct environment kEnvironment;
  void* addresses[kMostArguments];
  size_t lengths[kMostArguments];
  uint32_t constants[kMostArguments];
  for (uint32_t i = 0; i < buffers; ++i) {
    addresses[i] = call->arguments[i].buffer.data;
    lengths[i] = call->arguments[i].buffer.size;
  }
  for (uint32_t i = buffers; i < call->argument_count; ++i) {
    constants[i - buffers] = (uint32_t)call->arguments[i].i32;
  }
  const struct dispatch dispatch = {.size_x = 1,
                                    .size_y = 1,
                                    .size_z = 1,
                                    .constant_count = (uint16_t)(call->argument_count - buffers),
                                    .count_x = call->grid[0],
                                    .count_y = call->grid[1],
                                    .count_z = (uint16_t)call->grid[2],
                                    .concurrency = 1,
                                    .binding_count = buffers,
                                    .constants = constants,
                                    .addresses = addresses,
                                    .lengths = lengths};
  const struct workgroup workgroup = {.x = call->workgroup[0],
                                      .y = call->workgroup[1],
                                      .z = (uint16_t)call->workgroup[2],
                                      .memory = memory,
                                      .memory_bytes = memory_bytes};
  return kernel(&kEnvironment, &dispatch, &workgroup);
}

#define ADAPT(number, buffers, memory_bytes)                                 \
  __attribute__((visibility("hidden"))) generated_kernel generated_##number; \
  SHUNTER_KERNEL(kernel_##number) {                                          \
    _Alignas(kMemoryAlignment) char memory[(memory_bytes) + 1];              \
    return adapt(call, generated_##number, buffers, memory, memory_bytes);   \
  }
