#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "base/data_type.h"
#include "shunter/module/v1/module.pb.h"

namespace shunter::module {

// A tensor as a caller describes it. Nothing about it has been checked.
struct GivenTensor {
  std::string_view name;
  DataType type = DataType::kUnspecified;
  std::span<const int64_t> shape;
};

struct TensorLayout {
  // Points into the Module.
  std::string_view name;
  DataType type = DataType::kUnspecified;
  Shape shape;
  // At most 2^48.
  uint64_t size = 0;
  uint32_t alignment = 1;
};

// An entry point's signature at one call's dimensions. All but `given` are in the manifest's order.
struct CallLayout {
  Shape dimensions;
  std::vector<TensorLayout> inputs;
  std::vector<TensorLayout> outputs;
  // inputs[i] is the caller's given[i]th tensor.
  std::vector<uint32_t> given;
};

// A verified entry point, owned by its Module. Immutable.
class EntryPoint {
 public:
  const v1::EntryPoint& manifest() const;

  // "module/entry point".
  const std::string& label() const;

  // Checks a call's inputs, in any order, against the signature and works out its outputs. Errors
  // start with label(). It runs on every call, so it parses nothing.
  absl::StatusOr<CallLayout> Resolve(std::span<const GivenTensor> inputs) const;
};

}  // namespace shunter::module
