#pragma once

#include <cstdint>
#include <map>

namespace shunter::control {

// A union of ranges of bytes. It ignores a range that would make too many separate ones.
class Cover {
 public:
  // The sum does not overflow.
  void Add(uint64_t offset, uint64_t size);
  // Whether it has every byte below `size`, which is not 0.
  bool HasAll(uint64_t size) const;

 private:
  // Their ends, by their starts. No two touch.
  std::map<uint64_t, uint64_t> ranges_;
};

}  // namespace shunter::control
