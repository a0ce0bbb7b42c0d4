#pragma once

#include <cstddef>
#include <functional>
#include <span>

#include "absl/status/statusor.h"
#include "backends/hal/kernel.h"

namespace shunter::hal {

// A CPU kernel that runs on the host beside any device. It is called once, with these buffers as
// its arguments, and from any thread.
using Plugin = std::function<absl::Status(std::span<const std::span<std::byte>>)>;

// Thread-safe.
using PluginLoader = std::function<absl::StatusOr<Plugin>(const KernelSource&)>;

}  // namespace shunter::hal
