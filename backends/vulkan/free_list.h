#pragma once

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <map>
#include <optional>

namespace shunter::vulkan {

// The unused parts of a range that starts at 0.
class FreeList {
 public:
  explicit FreeList(uint64_t size) : size_(size), holes_{{0, size}} {}

  bool unused() const { return holes_.size() == 1 && holes_.begin()->second == size_; }

  // The offset of the first hole that is large enough.
  std::optional<uint64_t> Take(uint64_t size) {
    const auto hole = std::find_if(holes_.begin(), holes_.end(),
                                   [&](const auto& one) { return one.second >= size; });
    if (hole == holes_.end()) return std::nullopt;
    const auto [offset, whole] = *hole;
    holes_.erase(hole);
    if (whole > size) holes_[offset + size] = whole - size;
    return offset;
  }

  void Return(uint64_t offset, uint64_t size) {
    if (const auto next = holes_.extract(offset + size)) size += next.mapped();
    const auto hole = holes_.emplace(offset, size).first;
    if (hole == holes_.begin()) return;
    if (auto& [start, length] = *std::prev(hole); start + length == offset) {
      length += size;
      holes_.erase(hole);
    }
  }

 private:
  uint64_t size_;
  // Sizes by offset. No two touch.
  std::map<uint64_t, uint64_t> holes_;
};

}  // namespace shunter::vulkan
