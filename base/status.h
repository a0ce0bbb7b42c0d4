// Shorthand for passing errors up and adding to them.
#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

#define RETURN_IF_ERROR(expression)                                         \
  do {                                                                      \
    if (absl::Status shunter_status = (expression); !shunter_status.ok()) { \
      return shunter_status;                                                \
    }                                                                       \
  } while (false)

#define SHUNTER_JOIN_EXPANDED(a, b) a##b
#define SHUNTER_JOIN(a, b) SHUNTER_JOIN_EXPANDED(a, b)
// NOLINTBEGIN(bugprone-macro-parentheses): `target` may be a declaration.
#define SHUNTER_ASSIGN_OR_RETURN(result, target, expression) \
  auto result = (expression);                                \
  if (!result.ok()) return std::move(result).status();       \
  target = *std::move(result)
// NOLINTEND(bugprone-macro-parentheses)
#define ASSIGN_OR_RETURN(target, expression) \
  SHUNTER_ASSIGN_OR_RETURN(SHUNTER_JOIN(shunter_result_, __LINE__), target, expression)

namespace shunter {

// Puts "context: " before a failure's message. An OK status passes through.
absl::Status WithContext(const absl::Status& status, std::string_view context);

// A failure for `error`, an errno value: "action: No such file or directory".
absl::Status SystemError(std::string_view action, int error);

// Text from outside, made safe for a message or a log line: in double quotes, with control
// characters and bytes outside ASCII escaped, and cut at 200 bytes.
std::string Quote(std::string_view text);

// A whole message made safe in the same way, with no quotes. A long one keeps 1,000 bytes at each
// end, since its cause comes last.
std::string Printable(std::string_view message);

// "512 B", "1.5 KiB", "2.1 GiB".
std::string FormatBytes(uint64_t bytes);

}  // namespace shunter
