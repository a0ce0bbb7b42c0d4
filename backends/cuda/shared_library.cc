#include "backends/cuda/shared_library.h"

#include <dlfcn.h>

#include <cstdlib>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/status.h"

namespace shunter::cuda {

SharedLibrary::SharedLibrary(std::string name) : name_(std::move(name)) {
  const char* folders = std::getenv("SHUNTER_CUDA_LIBRARY_PATH");
  for (auto folder : absl::StrSplit(folders != nullptr ? folders : "", ':', absl::SkipEmpty())) {
    handle_ = dlopen(absl::StrCat(folder, "/", name_).c_str(), RTLD_NOW | RTLD_LOCAL);
    if (handle_ != nullptr) return;
  }
  handle_ = dlopen(name_.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (handle_ != nullptr) return;
  status_ = absl::FailedPreconditionError(
      absl::StrCat("cannot open ", name_,
                   " from SHUNTER_CUDA_LIBRARY_PATH or the loader's path: ", Quote(dlerror())));
}

void* SharedLibrary::Find(const char* symbol) {
  if (!status_.ok()) return nullptr;
  void* address = dlsym(handle_, symbol);
  if (address == nullptr) {
    status_ = absl::FailedPreconditionError(
        absl::StrCat(name_, " has no ", symbol, "; a release for CUDA 13 or later is needed"));
  }
  return address;
}

}  // namespace shunter::cuda
