#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "shunter/module/v1/module.pb.h"

namespace shunter::module {

// The entry points of `source` that `importer` calls as "NAME.ENTRY_POINT", as functions, with the
// functions, kernels and weights that they need. Each name gains "NAME."; Data is left as it is.
// `source` has been verified.
absl::StatusOr<v1::Manifest> ExtractCalled(const v1::Manifest& source, const std::string& name,
                                           const v1::Manifest& importer);

}  // namespace shunter::module
