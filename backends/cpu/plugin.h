#pragma once

#include "backends/hal/plugin.h"

namespace shunter::cpu {

hal::PluginLoader MakePluginLoader();

}  // namespace shunter::cpu
