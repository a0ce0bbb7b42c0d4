// Every function that a worker looks for and driver.cc does not define.
#include "backends/cuda/driver.h"

#define SHUNTER_UNSUPPORTED(name)                                                        \
  extern "C" [[gnu::weak]] CUresult Unsupported_##name() asm(SHUNTER_SYMBOL_TEXT(name)); \
  CUresult Unsupported_##name() { return CUDA_ERROR_NOT_SUPPORTED; }

SHUNTER_DRIVER_FUNCTIONS(SHUNTER_UNSUPPORTED)
