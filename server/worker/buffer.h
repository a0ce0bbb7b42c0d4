#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "backends/hal/device.h"
#include "base/file.h"

namespace shunter::worker {

// A client's buffer, or a block of staging memory shared with the front. Making one is slow.
struct Buffer {
  static absl::StatusOr<std::unique_ptr<Buffer>> Allocate(hal::Device& device, uint64_t size);
  static absl::StatusOr<std::unique_ptr<Buffer>> Stage(hal::Device& device, int memfd);

  bool staging() const { return !mapping.bytes().empty(); }

  Mapping mapping;
  std::unique_ptr<hal::Memory> memory;
  // For staging on a device that does not share host memory: as many bytes on the device, which
  // calls use in its place. Its fixed address lets them replay cached graphs.
  std::unique_ptr<hal::Memory> mirror;
};

}  // namespace shunter::worker
