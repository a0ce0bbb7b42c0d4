// Files that clients have passed, and transfers between them and buffers.
#pragma once

#include <cstdint>
#include <memory>
#include <shared_mutex>

#include "base/file.h"
#include "server/worker/performer.h"

namespace shunter::worker {

struct ClientFile {
  // Bytes go through host memory in pieces of this size, each of which has this long.
  static constexpr uint64_t kPieceBytes = uint64_t{8} << 20;
  static constexpr Duration kPatience = std::chrono::seconds(60);

  // It may block.
  static absl::StatusOr<ClientFile> Adopt(std::shared_ptr<const UniqueFd> fd);

  std::shared_ptr<const UniqueFd> fd;
  bool readable = false;
  bool writable = false;
  // Keeps a piece of a write that has been cancelled from landing after later transfers.
  std::shared_ptr<std::shared_mutex> order = std::make_shared<std::shared_mutex>();
};

// The copy of the last piece is left for the performer's next step.
Task ReadFromFile(Performer& performer, std::shared_ptr<const ClientFile> file, uint64_t position,
                  hal::Span to);

Task WriteToFile(Performer& performer, std::shared_ptr<const ClientFile> file, uint64_t position,
                 hal::Span from);

}  // namespace shunter::worker
