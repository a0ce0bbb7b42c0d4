#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "backends/hal/device.h"
#include "base/file.h"
#include "shunter/internal/worker.pb.h"

namespace shunter::worker {

// A client's buffer, or a block of staging memory. Making one is slow.
struct Buffer {
  // `fd` is the memory to import, if the request says so. The front has checked its kind and size.
  static absl::StatusOr<std::unique_ptr<Buffer>> Create(hal::Device& device,
                                                        const internal::CreateBuffer& request,
                                                        int fd);

  bool staging = false;
  Mapping mapping;
  std::unique_ptr<hal::Memory> memory;
  // For staging on a device that does not share host memory: as many bytes on the device, which
  // calls use in its place. Its fixed address lets them replay cached graphs.
  std::unique_ptr<hal::Memory> mirror;
  local::v1::Memory description;
  // For new memory, until the front has it.
  UniqueFd fd;
  // See Executor::census_.
  std::shared_ptr<void> census;
};

}  // namespace shunter::worker
