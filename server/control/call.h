// A call that is answered with its outputs, whichever API it came by.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "backends/hal/memory.h"
#include "base/clock.h"
#include "base/data_type.h"

namespace shunter::control {

class Buffer;

// Part of a buffer, which holds all of it. Nowhere, if the buffer is null.
struct Place {
  // An offset that is a multiple of this suits any entry point.
  static constexpr uint64_t kAlignment = hal::kAlignment;

  std::shared_ptr<Buffer> buffer;
  uint64_t offset = 0;
  uint64_t size = 0;
};

// Nothing about it has been checked.
struct Input {
  std::string_view name;
  DataType type = DataType::kUnspecified;
  Shape shape;
  // Dense and row-major. Each element of a string tensor has its 32-bit length in front.
  std::string_view data;
  // On the call's device, in place of `data`. Not for strings.
  Place place;
};

// As in shunter.v1.Sequence. Nothing about it has been checked.
struct Sequence {
  // Each has ids of its own.
  enum class Origin { kNative, kKServeNumber, kKServeText };

  Origin origin = Origin::kNative;
  std::string id;
  bool start = false;
  bool end = false;
  // How long its state is kept after this call, if not the usual time.
  std::optional<Duration> idle;
  // Each has ids of its own too. The invocation fills it in.
  uint32_t tenant = 0;
  // And so has each name of the module, since names for identical files lead to one module.
  std::string name;
};

// All that it points to stays valid until its outcome is known.
struct Call {
  std::string_view entry_point;
  // Empty lets the daemon choose.
  std::string_view device;
  std::vector<Input> inputs;
  // The outputs to return, in this order. None means all but the states.
  std::vector<std::string_view> outputs;
  // None, or for each of those a place on the call's device. An output whose size is known before
  // the call, and fits, is written there and returned without its data.
  std::vector<Place> output_places;
  // As in shunter.v1.CreateQueueRequest and shunter.v1.Submission.
  int32_t priority = 0;
  uint64_t timeout_microseconds = 0;
  // It means nothing to a module that has no state.
  std::optional<Sequence> sequence;
  uint32_t tenant = 0;
  // It is dropped once it cannot be expected to end by then.
  Time deadline = kNever;
  // It is part of a request whose caller holds an Admission::Ticket, so a drain lets it through.
  bool admitted = false;
};

}  // namespace shunter::control
