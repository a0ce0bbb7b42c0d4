#include "base/data_type.h"

#include <array>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace shunter {
namespace {

struct Traits {
  const char* name;
  uint32_t size;
};

const Traits& TraitsOf(DataType type) {
  static constexpr auto kTraits = std::to_array<Traits>({{"unknown", 0},
                                                         {"bool", 1},
                                                         {"i8", 1},
                                                         {"i16", 2},
                                                         {"i32", 4},
                                                         {"i64", 8},
                                                         {"u8", 1},
                                                         {"u16", 2},
                                                         {"u32", 4},
                                                         {"u64", 8},
                                                         {"f16", 2},
                                                         {"bf16", 2},
                                                         {"f32", 4},
                                                         {"f64", 8},
                                                         {"string", 0}});
  const auto index = static_cast<size_t>(type);
  return kTraits[index < kTraits.size() ? index : 0];
}

}  // namespace

uint32_t SizeOf(DataType type) { return TraitsOf(type).size; }

uint64_t CountElements(std::span<const int64_t> shape) {
  uint64_t count = 1;
  for (const int64_t extent : shape) count *= extent;
  return count;
}

const char* NameOf(DataType type) { return TraitsOf(type).name; }

std::string FormatTensorType(DataType type, std::span<const int64_t> shape) {
  return absl::StrCat(NameOf(type), "[", absl::StrJoin(shape, ","), "]");
}

}  // namespace shunter
