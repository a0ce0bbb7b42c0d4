// The checks that hold at every shape. The planner makes those that depend on dimensions.
#pragma once

#include <vector>

#include "absl/status/status.h"
#include "shunter/module/v1/module.pb.h"

namespace shunter::module {

// One level of the way from a manifest to a part of it: an element of a repeated field, or
// with an index of -1 a field that is not repeated.
struct Step {
  int field_number = 0;
  int index = 0;
};

// Checks everything but the Data messages. On failure `fault`, if given, leads to the part at
// fault.
absl::Status VerifyManifest(const v1::Manifest& manifest, std::vector<Step>* fault = nullptr);

}  // namespace shunter::module
