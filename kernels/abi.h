/* The interface between Shunter and a CPU kernel. Kernel sources include it as <shunter/abi.h>.
 *
 *   SHUNTER_KERNEL(negate) {
 *     const float* in = call->arguments[0].buffer.data;
 *     float* out = call->arguments[1].buffer.data;
 *     out[call->workgroup[0]] = -in[call->workgroup[0]];
 *     return 0;
 *   }
 *
 * A kernel is called once for each workgroup of a dispatch, in any order and from several threads
 * at once. It must not wait for another workgroup or keep a pointer after it returns. It returns 0,
 * or a code of its own choosing, which fails the submission; the workgroups not yet started may
 * then be skipped.
 *
 * Later versions only add fields at the end of shunter_call, so a compiled kernel keeps working.
 */
#ifndef SHUNTER_ABI_H_
#define SHUNTER_ABI_H_

#include <stdint.h>

#define SHUNTER_ABI_VERSION 1

typedef struct shunter_buffer {
  /* Writable only if the dispatch lists it under `write`. NULL for a `null` argument. */
  void* data;
  /* In bytes. With 0, `data` must not be followed. */
  uint64_t size;
} shunter_buffer;

/* The dispatch in the manifest decides which member holds the value. */
typedef union shunter_argument {
  shunter_buffer buffer;
  int32_t i32;
  int64_t i64;
  float f32;
  double f64;
} shunter_argument;

typedef struct shunter_call {
  /* The caller's SHUNTER_ABI_VERSION. */
  uint32_t abi_version;
  uint32_t argument_count;
  const shunter_argument* arguments;
  /* Along each axis, workgroup < grid. */
  uint32_t workgroup[3];
  uint32_t grid[3];
} shunter_call;

typedef int32_t (*shunter_kernel)(const shunter_call* call);

#ifdef __cplusplus
#define SHUNTER_KERNEL_LINKAGE extern "C"
#else
#define SHUNTER_KERNEL_LINKAGE
#endif

/* Starts the definition of an exported kernel, whose parameter is `call`. */
#define SHUNTER_KERNEL(name)                                                  \
  SHUNTER_KERNEL_LINKAGE __attribute__((visibility("default"))) int32_t name( \
      __attribute__((unused)) const shunter_call* call)

#endif /* SHUNTER_ABI_H_ */
