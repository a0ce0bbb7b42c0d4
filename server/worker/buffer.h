#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "backends/hal/device.h"
#include "base/file.h"
#include "server/worker/pool.h"
#include "shunter/internal/worker.pb.h"

namespace shunter::worker {

class Callback;
struct ClientFile;

// What a client's handle stands for: a buffer, a file or a callback. Or a block of staging memory.
struct Buffer {
  // It is slow. `fd` is the memory to import, if the request says so. The front has checked its
  // kind and size.
  static absl::StatusOr<std::unique_ptr<Buffer>> Create(hal::Device& device,
                                                        const internal::CreateBuffer& request,
                                                        int fd);

  // No other has had it.
  uint64_t handle = 0;
  bool staging = false;
  // For memory that an earlier worker allocated, which the device takes for imported.
  hal::Budget::Charge restored;
  Mapping mapping;
  std::unique_ptr<hal::Memory> memory;
  // For staging on a device that does not share host memory: as many bytes on the device, which
  // calls use in its place. Its fixed address lets them replay cached graphs.
  std::unique_ptr<hal::Memory> mirror;
  local::v1::Memory description;
  // For new memory, until the front has it.
  UniqueFd fd;
  // `memory`, if it is a pooled buffer's.
  Pool::Pooled* pooled = nullptr;
  // In place of memory.
  std::shared_ptr<const ClientFile> file;
  std::shared_ptr<Callback> callback;
  // See BufferTable::census_.
  std::shared_ptr<void> census;
};

}  // namespace shunter::worker
