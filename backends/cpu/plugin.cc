#include "backends/cpu/plugin.h"

#include <exception>
#include <memory>
#include <vector>

#include "absl/strings/str_cat.h"
#include "backends/cpu/kernel_loader.h"
#include "base/status.h"

namespace shunter::cpu {
namespace {

absl::Status CallPlugin(const hal::Kernel& kernel, std::span<const std::span<std::byte>> buffers) {
  std::vector<shunter_argument> arguments(buffers.size());
  for (size_t i = 0; i < buffers.size(); ++i) {
    arguments[i].buffer = {buffers[i].data(), buffers[i].size()};
  }
  const shunter_call call = {.abi_version = SHUNTER_ABI_VERSION,
                             .argument_count = static_cast<uint32_t>(arguments.size()),
                             .arguments = arguments.data(),
                             .grid = {1, 1, 1}};
  try {
    const int32_t code = static_cast<const LoadedKernel&>(kernel).function(&call);
    if (code == 0) return absl::OkStatus();
    return absl::AbortedError(absl::StrCat("it returned error ", code));
  } catch (const std::exception& error) {
    return absl::AbortedError("it threw " + Quote(error.what()));
  } catch (...) {
    return absl::AbortedError("it threw an exception");
  }
}

}  // namespace

hal::PluginLoader MakePluginLoader() {
  return [loader = std::make_shared<KernelLoader>(HostLevel())](
             const hal::KernelSource& source) -> absl::StatusOr<hal::Plugin> {
    ASSIGN_OR_RETURN(const std::shared_ptr<hal::Kernel> kernel, loader->Load(source));
    return hal::Plugin([kernel](auto buffers) { return CallPlugin(*kernel, buffers); });
  };
}

}  // namespace shunter::cpu
