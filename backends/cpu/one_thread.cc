#include "backends/cpu/one_thread.h"

#include <dlfcn.h>

namespace shunter::cpu {

void KeepOneDnnOnThisThread() {
  // Looked up, not linked, so that it belongs to whichever OpenMP runtime oneDNN was built with.
  static const auto set_threads =
      reinterpret_cast<void (*)(int)>(dlsym(RTLD_DEFAULT, "omp_set_num_threads"));
  if (set_threads != nullptr) set_threads(1);
}

}  // namespace shunter::cpu
