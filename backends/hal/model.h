// ONNX models, which a device runs whole through ONNX Runtime. Unlike a plan, one takes any shape,
// and may not know its outputs' shapes until it has run.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "backends/hal/memory.h"
#include "base/data_type.h"

namespace shunter::hal {

// The bytes outlive the Model.
struct ModelSource {
  // Names it in errors.
  std::string label;
  std::span<const std::byte> model;
  // By location.
  std::vector<std::pair<std::string, std::span<const std::byte>>> external_data;
  // How many of its calls are meant to run at once. 0 if nobody has said.
  uint32_t instances = 0;
};

// Destroyed as Memory is. It may run on several lanes at once.
class Model {
 public:
  virtual ~Model() = default;
};

struct ModelTensor {
  std::string name;
  DataType type = DataType::kUnspecified;
  Shape shape;
  // An output may have none, and then has no shape either.
  std::optional<Span> place;
  // The place holds some earlier call's data, and an operator may leave its output unwritten.
  bool reused = false;
};

struct ModelCall {
  std::vector<ModelTensor> inputs;
  std::vector<ModelTensor> outputs;
  // The most that the outcome may carry of outputs that have no place, or come out at another
  // shape. With none, such an output is an error.
  std::optional<uint64_t> max_returned_bytes;
};

struct ModelOutcome {
  // More than this is returned in a file.
  static constexpr uint64_t kMaxDataBytes = 64 << 10;

  struct Returned {
    // Among the call's outputs.
    uint32_t index = 0;
    Shape shape;
    uint64_t size = 0;
  };

  absl::Status status;
  std::vector<Returned> returned;
  // One of these holds their bytes, one after another.
  std::string data;
  UniqueFd file;
};

// Runs calls that differ only along the first axis of every input, as one if it can. As an
// operation it always succeeds: each call gets the outcome that it would have had alone.
struct Infer {
  Model* model = nullptr;
  std::span<const ModelCall* const> calls;
  std::span<ModelOutcome> outcomes;
};

}  // namespace shunter::hal
