#include "base/string_tensor.h"

#include "absl/strings/str_cat.h"

namespace shunter {

void AppendElement(std::string& data, std::string_view element) {
  const auto length = static_cast<uint32_t>(element.size());
  data.append(reinterpret_cast<const char*>(&length), sizeof(length)).append(element);
}

std::optional<std::string_view> TakeElement(std::string_view& data) {
  uint32_t length = 0;
  if (data.size() < sizeof(length)) return std::nullopt;
  data.copy(reinterpret_cast<char*>(&length), sizeof(length));
  if (length > data.size() - sizeof(length)) return std::nullopt;
  const std::string_view element = data.substr(sizeof(length), length);
  data.remove_prefix(sizeof(length) + length);
  return element;
}

absl::Status CheckElements(std::string_view data, uint64_t count) {
  uint64_t found = 0;
  for (; !data.empty(); ++found) {
    if (TakeElement(data)) continue;
    return absl::InvalidArgumentError(
        absl::StrCat("string ", found, " has a length that runs past the end of the data"));
  }
  if (found == count) return absl::OkStatus();
  return absl::InvalidArgumentError(
      absl::StrCat("the data holds ", found, " strings, but the shape has ", count));
}

}  // namespace shunter
