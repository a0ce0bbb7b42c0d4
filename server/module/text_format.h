// Messages that people write by hand, in protobuf's text format.
#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "google/protobuf/text_format.h"

namespace shunter::module {

// UTF-8 with "\n" line ends, from what any editor saves.
absl::StatusOr<std::string> ToPlainText(std::string text);

// An error starts with `label`, the line and the column.
absl::Status ParseText(const std::string& text, const std::string& label,
                       google::protobuf::Message& message,
                       google::protobuf::TextFormat::ParseInfoTree* locations = nullptr);

}  // namespace shunter::module
