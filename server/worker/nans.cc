#include "server/worker/nans.h"

#include <cstring>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"

namespace shunter::worker {
namespace {

uint64_t BitsOfInfinity(DataType type) {
  switch (type) {
    case DataType::kF16:
      return 0x7C00;
    case DataType::kBf16:
      return 0x7F80;
    case DataType::kF32:
      return 0x7F80'0000;
    default:
      return 0x7FF0'0000'0000'0000;
  }
}

}  // namespace

absl::Status CheckForNans(const hal::View& tensor, std::span<const std::byte> bytes) {
  const size_t element = SizeOf(tensor.type);
  const uint64_t infinity = BitsOfInfinity(tensor.type);
  const uint64_t magnitude = (uint64_t{1} << (8 * element - 1)) - 1;
  Shape index(tensor.shape.size());
  int64_t place = 0;
  for (uint64_t left = CountElements(tensor.shape); left > 0; --left) {
    uint64_t bits = 0;
    std::memcpy(&bits, &bytes[place * element], element);
    if ((bits & magnitude) > infinity) {
      return absl::AbortedError(absl::StrCat("it has written a NaN at [", absl::StrJoin(index, ","),
                                             "] of ", FormatTensorType(tensor.type, tensor.shape)));
    }
    for (size_t axis = index.size(); axis-- > 0;) {
      place += tensor.strides[axis];
      if (++index[axis] < tensor.shape[axis]) break;
      place -= tensor.strides[axis] * std::exchange(index[axis], 0);
    }
  }
  return absl::OkStatus();
}

}  // namespace shunter::worker
