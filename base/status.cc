#include "base/status.h"

#include <array>
#include <cerrno>
#include <system_error>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace shunter {
namespace {

absl::StatusCode CodeFor(int error) {
  switch (error) {
    case ENOENT:
      return absl::StatusCode::kNotFound;
    case EACCES:
    case EPERM:
    case EROFS:
      return absl::StatusCode::kPermissionDenied;
    case ENOMEM:
    case ENOSPC:
    case EDQUOT:
    case EFBIG:
    case EMFILE:
    case ENFILE:
      return absl::StatusCode::kResourceExhausted;
    case EISDIR:
    case ENOTDIR:
    case ENAMETOOLONG:
      return absl::StatusCode::kInvalidArgument;
    default:
      return absl::StatusCode::kInternal;
  }
}

}  // namespace

absl::Status WithContext(const absl::Status& status, std::string_view context) {
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(std::string(context), ": ", status.message())};
}

absl::Status SystemError(std::string_view action, int error) {
  return {CodeFor(error), std::string(action) + ": " + std::generic_category().message(error)};
}

std::string Quote(std::string_view text) {
  constexpr size_t kLongest = 200;
  const std::string_view shown = text.substr(0, kLongest);
  return absl::StrCat("\"", absl::CHexEscape({shown.data(), shown.size()}),
                      text.size() > kLongest ? "...\"" : "\"");
}

std::string Printable(std::string_view message) {
  constexpr size_t kEnd = 1000;
  constexpr std::string_view kGap = "...";
  constexpr size_t kLongest = 2 * kEnd + kGap.size();
  const auto shorten = [&](std::string_view text) {
    if (text.size() <= kLongest) return std::string(text);
    return std::string(text.substr(0, kEnd)).append(kGap).append(text.substr(text.size() - kEnd));
  };
  std::string shown;
  for (const char character : shorten(message)) {
    if (character >= ' ' && character <= '~') {
      shown.push_back(character);
    } else {
      absl::StrAppendFormat(&shown, "\\x%02x", static_cast<uint8_t>(character));
    }
  }
  return shorten(shown);
}

std::string FormatBytes(uint64_t bytes) {
  if (bytes < 1024) return absl::StrCat(bytes, " B");
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double value = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; value >= 1024; ++unit) value /= 1024;
  return absl::StrFormat("%.1f %s", value, kUnits.at(unit));
}

}  // namespace shunter
