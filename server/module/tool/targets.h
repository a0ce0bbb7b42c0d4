#pragma once

#include <string>
#include <vector>

#include "shunter/module/v1/module.pb.h"

namespace shunter::module {

// Takes a target out of a verified manifest, with the programs, code, kernels and weights that
// served it alone. Returns the names of the entry points that went too, having no program left.
std::vector<std::string> RemoveTarget(const std::string& target, v1::Manifest& manifest);

// Whether any program lists the target.
bool HasTarget(const v1::Manifest& manifest, const std::string& target);

}  // namespace shunter::module
