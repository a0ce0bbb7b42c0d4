#pragma once

#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "server/module/module.h"

namespace shunter::module {

// Plans every entry point, for each of its targets, at the corners of its dimensions' ranges, and
// returns warnings. A manifest cannot say that dimensions constrain each other, so a corner may be
// one that no call would use: it is an error only if every corner tried fails.
absl::StatusOr<std::vector<std::string>> TryPlanning(const Module& module);

}  // namespace shunter::module
