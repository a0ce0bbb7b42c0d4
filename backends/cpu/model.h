#pragma once

#include <algorithm>
#include <memory>

#include "backends/cpu/pace.h"
#include "backends/hal/model.h"
#include "backends/onnx/session.h"

namespace shunter::cpu {

// An ONNX model on a node's cores. Thread-safe.
class Model final : public hal::Model {
 public:
  explicit Model(std::unique_ptr<onnx::Session> session) : session_(std::move(session)) {}

  // Whether it should take less than kQuick. Its time says little of a call with larger tensors, or
  // one whose outputs' sizes depend on the data.
  bool quick(const hal::Infer& infer) const {
    const auto small = [](const hal::ModelTensor& tensor) {
      return tensor.place && tensor.place->size <= kQuickTensorBytes;
    };
    return pace_.quick() && std::ranges::all_of(infer.calls, [&](const hal::ModelCall* call) {
             return std::ranges::all_of(call->inputs, small) &&
                    std::ranges::all_of(call->outputs, small);
           });
  }

  void Run(const hal::Infer& infer) {
    const Time start = Clock::now();
    session_->Run(infer.calls, infer.outcomes);
    // A run that ends early can show that the model is slow, but not that it is quick.
    const bool failed = !infer.outcomes.front().status.ok();
    pace_.Record(Clock::now() - start + (failed ? kQuick : Duration()));
  }

 private:
  static constexpr uint64_t kQuickTensorBytes = 4 << 10;

  const std::unique_ptr<onnx::Session> session_;
  Pace pace_;
};

}  // namespace shunter::cpu
