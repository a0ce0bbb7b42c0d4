#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backends/hal/model.h"
#include "backends/onnx/value.h"

namespace shunter::onnx {

// Where a session runs.
struct Site {
  struct Address {
    std::byte* start = nullptr;
    bool on_gpu = false;
  };

  struct Gpu {
    int ordinal = 0;
    // A CUstream for this session alone, which outlives it.
    void* stream = nullptr;
    // Between the host and the GPU. The bytes have arrived when it returns.
    std::function<absl::Status(void* to, const void* from, size_t size)> copy;
  };

  // Strings, and places that are reused, are never on the GPU.
  Address (*locate)(const hal::Span&) = nullptr;
  // They count a call's own. With none, it uses the shared pool.
  size_t own_threads = 0;
  std::optional<Gpu> gpu;
};

// One model in ONNX Runtime. Thread-safe, but on a GPU its runs must not overlap.
class Session {
 public:
  // `runtime` outlives the result.
  static absl::StatusOr<std::unique_ptr<Session>> Create(const Runtime& runtime,
                                                         const hal::ModelSource& source, Site site);

  Session(const Runtime& runtime, std::string label, Site site)
      : runtime_(runtime), label_(std::move(label)), site_(std::move(site)) {}

  // As hal::Infer.
  void Run(std::span<const hal::ModelCall* const> calls, std::span<hal::ModelOutcome> outcomes);

 private:
  // An output that ONNX Runtime has allocated, or one call's rows of it.
  struct Piece {
    uint32_t index = 0;
    Shape shape;
    std::string_view bytes;
  };

  absl::Status Load(const hal::ModelSource& source);
  absl::Status UseGpu(const Site::Gpu& gpu, OrtSessionOptions* options);

  absl::StatusOr<Value> WrapInPlace(const hal::ModelTensor& tensor) const;
  // One of the two is on the host, and the other is on the GPU if `crosses`.
  absl::Status Copy(void* to, const void* from, size_t size, bool crosses) const;
  absl::Status RunAlone(const hal::ModelCall& call, hal::ModelOutcome& outcome);

  absl::Status RunTogether(std::span<const hal::ModelCall* const> calls,
                           std::span<hal::ModelOutcome> outcomes);
  // Gives the outputs that it has not written in place, with their indices.
  absl::StatusOr<std::vector<std::pair<uint32_t, Result>>> Execute(const hal::ModelCall& call,
                                                                   std::span<const Value> inputs,
                                                                   bool in_place) const;
  absl::Status Deliver(const hal::ModelCall& call, std::span<const Piece> pieces,
                       hal::ModelOutcome& outcome) const;

  const Runtime& runtime_;
  const std::string label_;
  const Site site_;
  Owned<OrtMemoryInfo> gpu_memory_{nullptr, nullptr};
  Owned<OrtSession> session_{nullptr, nullptr};
  // An output has come out at another shape than the model declares, so none is written in place.
  std::atomic<bool> misdeclared_ = false;
};

}  // namespace shunter::onnx
