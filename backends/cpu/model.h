#pragma once

#include <memory>

#include "backends/hal/model.h"
#include "backends/onnx/session.h"

namespace shunter::cpu {

// An ONNX model on a node's cores.
struct Model final : hal::Model {
  explicit Model(std::unique_ptr<onnx::Session> session) : session(std::move(session)) {}

  const std::unique_ptr<onnx::Session> session;
};

}  // namespace shunter::cpu
