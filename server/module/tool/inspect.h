// `shunter inspect`: what a module holds.
#pragma once

#include <string>

#include "server/module/module.h"

namespace shunter::module {

// Each result ends with a line break.
std::string DescribeAsText(const Module& module);
std::string DescribeAsJson(const Module& module);

}  // namespace shunter::module
