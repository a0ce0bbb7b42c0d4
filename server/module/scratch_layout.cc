#include "server/module/scratch_layout.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <set>
#include <tuple>
#include <utility>

#include "backends/hal/memory.h"
#include "base/status.h"
#include "server/module/container.h"
#include "server/module/invalid.h"
#include "server/module/limits.h"

namespace shunter::module {
namespace {

// Best-fit allocation from a block that grows at its end.
class Block {
 public:
  uint64_t size() const { return size_; }

  uint64_t Take(uint64_t size) {
    if (const auto fit = by_size_.lower_bound({size, 0}); fit != by_size_.end()) {
      const auto [room, offset] = *fit;
      RemoveGap(offset);
      if (room > size) AddGap(offset + size, room - size);
      return offset;
    }
    const uint64_t offset = RemoveGapEndingAt(size_);
    size_ = offset + size;
    return offset;
  }

  void Release(uint64_t offset, uint64_t size) {
    uint64_t end = offset + size;
    if (by_offset_.contains(end)) end += RemoveGap(end);
    offset = RemoveGapEndingAt(offset);
    AddGap(offset, end - offset);
  }

 private:
  void AddGap(uint64_t offset, uint64_t size) {
    by_offset_.emplace(offset, size);
    by_size_.emplace(size, offset);
  }

  // Returns its size.
  uint64_t RemoveGap(uint64_t offset) {
    const uint64_t size = by_offset_.extract(offset).mapped();
    by_size_.erase({size, offset});
    return size;
  }

  // Returns where the gap began, or `end` if there is none.
  uint64_t RemoveGapEndingAt(uint64_t end) {
    const auto next = by_offset_.lower_bound(end);
    if (next == by_offset_.begin()) return end;
    const auto [offset, size] = *std::prev(next);
    return offset + size == end ? end - RemoveGap(offset) : end;
  }

  std::map<uint64_t, uint64_t> by_offset_;
  std::set<std::pair<uint64_t, uint64_t>> by_size_;
  uint64_t size_ = 0;
};

}  // namespace

absl::StatusOr<ScratchLayout> LayOutScratch(std::span<const Lifetime> buffers) {
  std::vector<size_t> order(buffers.size());
  std::iota(order.begin(), order.end(), 0);
  // Among buffers that start together the largest goes first, while the large gaps are whole.
  std::ranges::sort(order, [&](size_t a, size_t b) {
    return std::tuple(buffers[a].first, buffers[b].size, a) <
           std::tuple(buffers[b].first, buffers[a].size, b);
  });
  const auto padded_size = [&](size_t i) { return RoundUp(buffers[i].size, hal::kAlignment); };

  ScratchLayout layout = {.offsets = std::vector<uint64_t>(buffers.size())};
  Block block;
  std::multimap<uint32_t, size_t> live_by_last;
  for (const size_t i : order) {
    if (buffers[i].size == 0) continue;
    while (!live_by_last.empty() && live_by_last.begin()->first < buffers[i].first) {
      const size_t dead = live_by_last.extract(live_by_last.begin()).mapped();
      block.Release(layout.offsets[dead], padded_size(dead));
    }
    layout.offsets[i] = block.Take(padded_size(i));
    live_by_last.emplace(buffers[i].last, i);
    if (block.size() > kMaxBytes) {
      return Invalid("scratch needs at least ", FormatBytes(block.size()), "; the limit is ",
                     FormatBytes(kMaxBytes));
    }
  }
  layout.size = block.size();
  return layout;
}

}  // namespace shunter::module
