// A call whose tensors are in the front's memory, whichever API it came by.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "base/data_type.h"

namespace shunter::control {

// Nothing about it has been checked.
struct Input {
  std::string_view name;
  DataType type = DataType::kUnspecified;
  Shape shape;
  // Dense and row-major. Each element of a string tensor has its 32-bit length in front.
  std::string_view data;
};

// All that it points to stays valid until its outcome is known.
struct Call {
  std::string_view entry_point;
  // Empty lets the daemon choose.
  std::string_view device;
  std::vector<Input> inputs;
  // The outputs to return, in this order. None means all.
  std::vector<std::string_view> outputs;
  // As in shunter.v1.CreateQueueRequest and shunter.v1.Submission.
  int32_t priority = 0;
  uint64_t timeout_microseconds = 0;
};

}  // namespace shunter::control
