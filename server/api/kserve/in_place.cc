#include "server/api/kserve/in_place.h"

#include <algorithm>

#include "server/control/buffer.h"

namespace shunter::api::kserve {
namespace {

// One allocation may be registered under several names.
bool Overlap(const RegionRange& first, const RegionRange& second) {
  return first.region->key == second.region->key &&
         std::max(first.offset, second.offset) <
             std::min(first.offset + first.size, second.offset + second.size);
}

}  // namespace

std::string_view InPlace::device() const {
  if (taken_.empty()) return {};
  return taken_.front().region->buffer->device();
}

control::Place InPlace::Take(const RegionRange& range, bool writes) {
  if (!range.region->buffer || range.offset % control::Place::kAlignment != 0) return {};
  const std::string& holder = range.region->buffer->device();
  if (taken_.empty() ? !model_.Binds(holder) : holder != device()) return {};
  if (writes && std::ranges::any_of(taken_, std::bind_front(&Overlap, range))) return {};
  return taken_.emplace_back(range).place();
}

}  // namespace shunter::api::kserve
