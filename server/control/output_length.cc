#include "server/control/output_length.h"

#include <cstring>

#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace shunter::control {

absl::StatusOr<int64_t> ReadLength(const module::TensorLayout& output,
                                   const module::TensorLayout& count, const std::byte* value) {
  uint64_t bits = 0;
  std::memcpy(&bits, value, count.size);
  const uint64_t unused = 64 - 8 * count.size;
  const int64_t extended = static_cast<int64_t>(bits << unused) >> unused;
  const bool negative = count.type >= DataType::kI8 && count.type <= DataType::kI64 && extended < 0;
  const int64_t most = output.shape.front();
  if (!negative && bits <= static_cast<uint64_t>(most)) return static_cast<int64_t>(bits);
  return absl::OutOfRangeError(absl::StrCat(Quote(count.name), " is ",
                                            negative ? absl::StrCat(extended) : absl::StrCat(bits),
                                            ", but it is the length of output ", Quote(output.name),
                                            ", which has from 0 to ", most, " rows"));
}

}  // namespace shunter::control
