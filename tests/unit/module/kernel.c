#include "kernels/abi.h"

SHUNTER_KERNEL(present) { return 0; }
