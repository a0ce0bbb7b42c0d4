#pragma once

#include <cstddef>
#include <memory>

#include "absl/status/statusor.h"
#include "backends/onnx/api.h"

namespace shunter::onnx {

template <typename T>
using Owned = std::unique_ptr<T, void (*)(T*)>;

// ONNX Runtime's library, and the pool of threads that models share. Thread-safe.
class Runtime {
 public:
  // Opens the file or folder in SHUNTER_ONNXRUNTIME, or else the library on the loader's path. The
  // pool's threads inherit the caller's cores.
  static absl::StatusOr<std::unique_ptr<Runtime>> Open(size_t threads);

  // Whether that library has a CUDA provider that is fit for use. False if it cannot be opened.
  static bool HasCudaProvider();

  explicit Runtime(const Api& api) : api_(api) {}

  const Api& api() const { return api_; }
  const OrtEnv* environment() const { return environment_.get(); }
  const OrtMemoryInfo* host_memory() const { return host_memory_.get(); }

  // Takes what a call has returned. A failure is INVALID_ARGUMENT or ABORTED.
  absl::Status Check(OrtStatus* status) const;

  // Calls `create`, whose last parameter receives the object.
  template <typename T, typename Create, typename... Arguments>
  absl::StatusOr<Owned<T>> Make(void (*release)(T*), Create create, Arguments... arguments) const {
    T* made = nullptr;
    if (absl::Status status = Check(create(arguments..., &made)); !status.ok()) return status;
    return Owned<T>(made, release);
  }

 private:
  absl::Status Start(size_t threads);

  const Api api_;
  Owned<OrtEnv> environment_{nullptr, nullptr};
  Owned<OrtMemoryInfo> host_memory_{nullptr, nullptr};
};

}  // namespace shunter::onnx
