#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "absl/status/statusor.h"

namespace shunter::module {

// A buffer that commands `first` to `last`, inclusive, need. Its size is at most kMaxBytes.
struct Lifetime {
  uint64_t size = 0;
  uint32_t first = 0;
  uint32_t last = 0;
};

struct ScratchLayout {
  // One per buffer, each a multiple of hal::kAlignment.
  std::vector<uint64_t> offsets;
  uint64_t size = 0;
};

// Places buffers in one block, where those that are never needed together may share bytes.
// O(n log n). Fails if the block would be over the size limit.
absl::StatusOr<ScratchLayout> LayOutScratch(std::span<const Lifetime> buffers);

}  // namespace shunter::module
