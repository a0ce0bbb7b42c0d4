#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "backends/hal/model.h"
#include "backends/onnx/value.h"

namespace shunter::onnx {

// One model in ONNX Runtime, on memory that the host can reach. Thread-safe.
class Session {
 public:
  // Where a span's bytes are.
  using Locate = std::byte* (*)(const hal::Span&);

  // `runtime` outlives the result. With no `own_threads`, which count a call's own, it uses the
  // shared pool.
  static absl::StatusOr<std::unique_ptr<Session>> Create(const Runtime& runtime,
                                                         const hal::ModelSource& source,
                                                         size_t own_threads, Locate locate);

  Session(const Runtime& runtime, Owned<OrtSession> session, std::string label, Locate locate)
      : runtime_(runtime),
        session_(std::move(session)),
        label_(std::move(label)),
        locate_(locate) {}

  // As hal::Infer.
  void Run(std::span<const hal::ModelCall* const> calls, std::span<hal::ModelOutcome> outcomes);

 private:
  // An output that ONNX Runtime has allocated, or one call's rows of it.
  struct Piece {
    uint32_t index = 0;
    Shape shape;
    std::string_view bytes;
  };

  std::string_view BytesOf(const hal::ModelTensor& tensor) const;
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
  const Owned<OrtSession> session_;
  const std::string label_;
  const Locate locate_;
  // An output has come out at another shape than the model declares, so none is written in place.
  std::atomic<bool> misdeclared_ = false;
};

}  // namespace shunter::onnx
