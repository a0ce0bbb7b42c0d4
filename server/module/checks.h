// The verifier's checks of single names, texts and counts.
#pragma once

#include <cstddef>
#include <string>

#include "absl/status/status.h"
#include "server/module/limits.h"

namespace shunter::module {

absl::Status CheckLength(const char* what, const std::string& text, size_t limit);

// For text that is shown in messages as it is.
absl::Status CheckText(const char* what, const std::string& text);

// For names that stay within the module.
absl::Status CheckPrivateName(const std::string& name);

// For names that callers use, which become file names and metric labels.
absl::Status CheckPublicName(const std::string& name, size_t limit = kMaxPublicNameLength);

absl::Status CheckCount(const char* noun, int count, int least, int most);

}  // namespace shunter::module
