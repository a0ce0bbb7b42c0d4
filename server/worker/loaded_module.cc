#include "server/worker/loaded_module.h"

#include <algorithm>
#include <set>

#include "base/status.h"
#include "server/module/needs.h"
#include "server/worker/background.h"
#include "server/worker/load_limits.h"

namespace shunter::worker {
namespace {

// Weights with equal contents, such as tied embeddings, are one range of the file.
using FileRange = std::pair<const std::byte*, size_t>;

uint64_t BytesOfWeights(const module::Needs& needs) {
  std::set<FileRange> ranges;
  uint64_t total = 0;
  for (const auto& bytes : needs.weights) {
    if (bytes && ranges.emplace(bytes->data(), bytes->size()).second) total += bytes->size();
  }
  return total;
}

uint64_t BytesOfModels(const module::Needs& needs, const Batching& batching) {
  uint64_t total = 0;
  for (const auto& [entry_point, source] : needs.models) {
    total += source.model.size();
    for (const auto& [location, bytes] : source.external_data) total += bytes.size();
  }
  return batching.model_lanes ? total * batching.policy->instances : total;
}

absl::Status LoadCode(hal::Device& device, const hal::PluginLoader& load_plugin,
                      const module::Needs& needs, LoadedModule& loaded) {
  for (const auto& source : needs.kernels) {
    if (source) {
      ASSIGN_OR_RETURN(loaded.kernels.emplace_back(), device.LoadKernel(*source));
    }
    loaded.resources.kernels.push_back(source ? loaded.kernels.back().get() : nullptr);
  }
  for (const auto& [name, source] : needs.plugins) {
    if (!load_plugin) return absl::FailedPreconditionError("this worker runs no plug-ins");
    ASSIGN_OR_RETURN(loaded.plugins[name].function, load_plugin(source));
  }
  ASSIGN_OR_RETURN(loaded.models_charge, device.Reserve(BytesOfModels(needs, loaded.batching)));
  for (auto [entry_point, source] : needs.models) {
    if (loaded.batching.policy) source.instances = loaded.batching.policy->instances;
    ASSIGN_OR_RETURN(loaded.models[entry_point], device.LoadModel(source));
  }
  return absl::OkStatus();
}

absl::Status LoadWeights(hal::Device& device, const module::Needs& needs, LoadedModule& loaded) {
  std::map<FileRange, const hal::Memory*> by_range;
  for (const auto& bytes : needs.weights) {
    const hal::Memory*& weight = loaded.resources.weights.emplace_back();
    if (!bytes) continue;
    const hal::Memory*& known = by_range[{bytes->data(), bytes->size()}];
    if (known == nullptr) {
      ASSIGN_OR_RETURN(loaded.weights.emplace_back(), device.LoadWeight(*bytes));
      known = loaded.weights.back().get();
    }
    weight = known;
  }
  return absl::OkStatus();
}

absl::Status ListHostSteps(const hal::DeviceInfo& device, LoadedModule& loaded) {
  const bool indirect = device.capabilities.dispatches_indirectly;
  for (const module::EntryPoint& entry_point : loaded.file->entry_points()) {
    ASSIGN_OR_RETURN(auto attachments, module::ListAttachments(entry_point.manifest()));
    if (!attachments.empty()) loaded.attachments[&entry_point] = std::move(attachments);
    for (const module::v1::Program& program : entry_point.manifest().programs()) {
      if (module::ListsTarget(program, device.target) &&
          module::NameHostStep(program.commands(), indirect) != nullptr) {
        loaded.scripts[&program] = module::Script::Of(entry_point, program, indirect);
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<LoadedModule>> LoadedModule::Create(
    hal::Device& device, const hal::PluginLoader& load_plugin, int fd,
    const internal::Policy& policy) {
  auto loaded = std::make_unique<LoadedModule>();
  ASSIGN_OR_RETURN(loaded->file, module::Module::Open(fd, module::Module::Checksum::kTrust));
  loaded->batching = Batching::From(policy, device.info().capabilities, loaded->file->has_onnx());
  ASSIGN_OR_RETURN(const module::Needs needs, module::ListNeeds(*loaded->file, device.info()));
  loaded->bytes = BytesOfWeights(needs) + BytesOfModels(needs, loaded->batching);

  // A module that is over the budget finds that out before it has loaded anything.
  absl::Status status = device.Reserve(loaded->bytes).status();
  if (status.ok()) status = LoadCode(device, load_plugin, needs, *loaded);
  if (status.ok()) status = LoadWeights(device, needs, *loaded);
  if (!status.ok()) return Background::Needing(loaded->bytes, status);
  RETURN_IF_ERROR(ListHostSteps(device.info(), *loaded));
  RETURN_IF_ERROR(CheckLimitsAtLoad(device, *loaded->file, loaded->resources));
  return loaded;
}

}  // namespace shunter::worker
