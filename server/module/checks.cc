#include "server/module/checks.h"

#include <algorithm>

#include "absl/strings/ascii.h"
#include "base/status.h"
#include "server/module/invalid.h"

namespace shunter::module {

absl::Status CheckLength(const char* what, const std::string& text, size_t limit) {
  if (text.size() <= limit) return absl::OkStatus();
  return Invalid(what, " has ", text.size(), " characters; the limit is ", limit);
}

absl::Status CheckText(const char* what, const std::string& text) {
  RETURN_IF_ERROR(CheckLength(what, text, kMaxTextLength));
  if (std::ranges::all_of(text, absl::ascii_isprint)) return absl::OkStatus();
  return Invalid(what, " is ", Quote(text), "; it may hold only printable ASCII characters");
}

absl::Status CheckPrivateName(const std::string& name) {
  return name.empty() ? Invalid("name is missing") : CheckText("name", name);
}

absl::Status CheckPublicName(const std::string& name, size_t limit) {
  if (name.empty()) return Invalid("name is missing");
  RETURN_IF_ERROR(CheckLength("name", name, limit));
  const auto allowed = [](char c) {
    return absl::ascii_isalnum(c) || c == '_' || c == '.' || c == '-';
  };
  if (std::ranges::all_of(name, allowed) && name.front() != '.' && name.front() != '-') {
    return absl::OkStatus();
  }
  return Invalid("name ", Quote(name),
                 " may hold only ASCII letters, digits, \"_\", \".\" and \"-\", and may not start "
                 "with \".\" or \"-\"");
}

absl::Status CheckCount(const char* noun, int count, int least, int most) {
  if (count < least) return Invalid("there is no ", noun, "; at least one is needed");
  if (count > most) return Invalid("the ", noun, " count is ", count, "; the limit is ", most);
  return absl::OkStatus();
}

}  // namespace shunter::module
