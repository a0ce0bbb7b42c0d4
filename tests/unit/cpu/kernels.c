#include <sched.h>
#include <stdatomic.h>
#include <unistd.h>

#include "kernels/abi.h"

SHUNTER_KERNEL(variant) { return VARIANT; }

/* Adds 1 to this workgroup's counter. */
SHUNTER_KERNEL(visit) {
  int32_t* counters = call->arguments[0].buffer.data;
  const uint32_t* at = call->workgroup;
  ++counters[(at[2] * call->grid[1] + at[1]) * call->grid[0] + at[0]];
  return 0;
}

SHUNTER_KERNEL(echo) {
  const shunter_argument* arguments = call->arguments;
  double* out = arguments[0].buffer.data;
  out[0] = call->abi_version;
  out[1] = call->argument_count;
  out[2] = (double)arguments[0].buffer.size;
  out[3] = arguments[1].i32;
  out[4] = (double)arguments[2].i64;
  out[5] = arguments[3].f32;
  out[6] = arguments[4].f64;
  out[7] = arguments[5].buffer.data == 0;
  return 0;
}

SHUNTER_KERNEL(fail_in_fifth) { return call->workgroup[0] == 5 ? 42 : 0; }

/* Waits while word 0 is set, then puts its thread's id in word 1. */
SHUNTER_KERNEL(gate) {
  atomic_int* words = call->arguments[0].buffer.data;
  while (atomic_load(&words[0]) != 0) sched_yield();
  atomic_store(&words[1], gettid());
  return 0;
}
