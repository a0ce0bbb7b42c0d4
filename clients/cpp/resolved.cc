#include "clients/cpp/resolved.h"

#include <algorithm>
#include <cstring>

#include "absl/numeric/int128.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "base/data_type.h"
#include "base/status.h"

namespace shunter::client::internal {
namespace {

absl::StatusOr<Tensor> DescribeState(const v1::Parameter& parameter) {
  Tensor state = {parameter.name(), static_cast<DataType>(parameter.type())};
  for (const std::string& axis : parameter.shape()) {
    if (!absl::SimpleAtoi(axis, &state.shape.emplace_back())) {
      return absl::UnimplementedError(absl::StrFormat(
          "state %s has the axis %s, which is not a number", Quote(state.name), Quote(axis)));
    }
  }
  return state;
}

absl::int128 ValueOf(const Tensor& integer) {
  uint64_t bits = 0;
  const size_t size = std::clamp<size_t>(integer.data.size(), 1, sizeof(bits));
  std::memcpy(&bits, integer.data.data(), size);
  const bool is_signed = integer.type >= DataType::kI8 && integer.type <= DataType::kI64;
  const bool negative = is_signed && bits >> (8 * size - 1) != 0;
  return absl::int128(bits) - (negative ? absl::int128(1) << (8 * size) : 0);
}

}  // namespace

uint64_t BytesOf(DataType type, std::span<const int64_t> shape) {
  uint64_t size = SizeOf(static_cast<shunter::DataType>(type));
  for (const int64_t extent : shape) size *= extent;
  return size;
}

absl::Status Resolved::Annotate(const v1::Module& module, const std::string& entry_point) {
  const auto& all = module.entry_points();
  const auto signature =
      entry_point.empty() && all.size() == 1
          ? all.begin()
          : std::find_if(all.begin(), all.end(), [&](const v1::Signature& one) {
              return one.name() == (entry_point.empty() ? "forward" : entry_point);
            });
  const auto mismatch = [&] {
    return absl::InternalError("the daemon's accounts of " + Quote(module.label()) + " differ");
  };
  if (signature == all.end()) return mismatch();
  label = module.label() + "/" + signature->name();

  const auto place_of = [&](const std::string& name) -> size_t {
    return std::ranges::find(outputs, name, &Tensor::name) - outputs.begin();
  };
  for (const v1::Parameter& output : signature->outputs()) {
    if (output.state()) {
      ASSIGN_OR_RETURN(states.emplace_back(), DescribeState(output));
    } else if (!output.length().empty()) {
      const auto [rows, count] =
          lengths.emplace_back(place_of(output.name()), place_of(output.length()));
      if (std::max(rows, count) == outputs.size() || outputs[rows].shape.empty()) return mismatch();
    }
  }
  return absl::OkStatus();
}

absl::Status Resolved::Cut(std::span<Tensor> results) const {
  for (const Length& length : lengths) {
    Tensor& rows = results[length.rows];
    const absl::int128 count = ValueOf(results[length.count]);
    if (count < 0 || count > rows.shape[0]) {
      return absl::OutOfRangeError(absl::StrFormat(
          "%s: output %s is %d, but it is the length of %s, which has %d rows", label,
          Quote(results[length.count].name), count, Quote(rows.name), rows.shape[0]));
    }
    rows.shape[0] = static_cast<int64_t>(count);
    rows.data.resize(BytesOf(rows.type, rows.shape));
  }
  return absl::OkStatus();
}

}  // namespace shunter::client::internal
