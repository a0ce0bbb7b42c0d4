#include "server/api/kserve/elements.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/status.h"
#include "server/serving/types.h"

namespace shunter::api::kserve {

absl::StatusOr<DataType> ParseDataType(std::string_view name) {
  const DataType type = serving::FromProtocol(name);
  if (type != DataType::kUnspecified) return type;
  return absl::InvalidArgumentError("the datatype is " + Quote(name) +
                                    ", which is none of BOOL, INT8, INT16, INT32, INT64, UINT8, "
                                    "UINT16, UINT32, UINT64, FP16, BF16, FP32, FP64 and BYTES");
}

absl::Status CheckElementCount(std::span<const int64_t> shape, uint64_t count) {
  const auto refuse = [shape](const std::string& problem) {
    constexpr size_t kMostShown = 16;
    return absl::InvalidArgumentError(absl::StrCat(
        "the shape [", absl::StrJoin(shape.first(std::min(shape.size(), kMostShown)), ","),
        shape.size() > kMostShown ? ",...] " : "] ", problem));
  };
  uint64_t expected = std::ranges::find(shape, 0) == shape.end() ? 1 : 0;
  for (const int64_t size : shape) {
    if (size < 0) return refuse("has a negative dimension");
    if (__builtin_mul_overflow(expected, size, &expected)) return refuse("overflows 64 bits");
  }
  if (expected == count) return absl::OkStatus();
  return refuse(absl::StrCat("has ", expected, " elements, but the data has ", count));
}

}  // namespace shunter::api::kserve
