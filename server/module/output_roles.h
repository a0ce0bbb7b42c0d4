// The rules for outputs that are states, or that have a length.
#pragma once

#include <map>
#include <string_view>

#include "absl/status/status.h"
#include "shunter/module/v1/module.pb.h"

namespace shunter::module {

// For parameters that can be neither.
absl::Status CheckNoRoles(
    const google::protobuf::RepeatedPtrField<shunter::v1::Parameter>& parameters);

absl::Status CheckOutputRoles(const v1::EntryPoint& entry_point);

// The first of each name. They point into the manifest.
using States = std::map<std::string_view, const shunter::v1::Parameter*>;

// Adds the entry point's states to `states`, which has those of the entry points before it.
absl::Status CheckStatesAgree(const v1::EntryPoint& entry_point, States& states);

}  // namespace shunter::module
