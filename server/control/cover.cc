#include "server/control/cover.h"

#include <algorithm>

#include "server/control/limits.h"

namespace shunter::control {

void Cover::Add(uint64_t offset, uint64_t size) {
  if (size == 0) return;
  uint64_t end = offset + size;
  auto next = ranges_.upper_bound(offset);
  if (next != ranges_.begin() && std::prev(next)->second >= offset) --next;
  for (; next != ranges_.end() && next->first <= end; next = ranges_.erase(next)) {
    offset = std::min(offset, next->first);
    end = std::max(end, next->second);
  }
  if (ranges_.size() < kMaxOverwrittenRanges) ranges_.emplace(offset, end);
}

bool Cover::HasAll(uint64_t size) const {
  return !ranges_.empty() && ranges_.begin()->first == 0 && ranges_.begin()->second >= size;
}

}  // namespace shunter::control
