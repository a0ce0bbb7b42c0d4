#pragma once

#include <cstddef>
#include <span>
#include <string>

#include "base/clock.h"
#include "server/control/activity.h"

namespace shunter::control {

// Draws what the devices did between two times, as docs/debugging.md describes, in Chrome's JSON
// trace format. It stops drawing after about `max_bytes`. Pure.
std::string WriteChromeTrace(std::span<const DeviceActivity> devices, Time start, Time end,
                             size_t max_bytes);

}  // namespace shunter::control
