// The checks on the bytes that follow a module's manifest.
#pragma once

#include <cstddef>
#include <span>

#include "absl/status/status.h"
#include "shunter/module/v1/module.pb.h"

namespace shunter::module {

// Checks the Data messages of a verified manifest, and the code that they point to.
absl::Status VerifyData(const v1::Manifest& manifest, std::span<const std::byte> data_section);

}  // namespace shunter::module
