#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/container/node_hash_map.h"
#include "backends/hal/device.h"
#include "backends/hal/plugin.h"
#include "server/module/host_commands.h"
#include "server/module/planner.h"
#include "server/worker/batching.h"

namespace shunter::worker {

// A module's kernels and weights on the device, once for all who call it. One that is evicted comes
// back as another of these.
struct LoadedModule {
  struct Plugin {
    hal::Plugin function;
    // Its calls that have passed their timeouts, and are still running.
    std::shared_ptr<int> overdue = std::make_shared<int>();
  };

  // It is slow. `fd` is a file that the store has verified. A lack of memory is Needing.
  static absl::StatusOr<std::unique_ptr<LoadedModule>> Create(hal::Device& device,
                                                              const hal::PluginLoader& load_plugin,
                                                              int fd,
                                                              const internal::Policy& policy);

  // First, so that it is destroyed when all the memory has been given back.
  std::shared_ptr<void> farewell;
  // No other has had it.
  uint64_t serial = 0;
  // What is made for it may be kept for later calls.
  bool cached = false;
  // Of its weights and ONNX models.
  uint64_t bytes = 0;

  std::shared_ptr<const module::Module> file;
  std::vector<std::unique_ptr<hal::Kernel>> kernels;
  std::vector<std::unique_ptr<hal::Memory>> weights;
  hal::Resources resources;
  // ONNX Runtime allocates for itself, so this stands for its models in the budget.
  hal::Budget::Charge models_charge;
  absl::flat_hash_map<const module::EntryPoint*, std::unique_ptr<hal::Model>> models;
  std::map<std::string, Plugin> plugins;
  // Of the entry points that have any.
  absl::flat_hash_map<const module::EntryPoint*, module::Attachments> attachments;
  // Of the programs that have host steps, and of others as the debug modes run them.
  absl::node_hash_map<const module::v1::Program*, module::Script> scripts;
  absl::node_hash_map<const module::v1::Program*, module::Script> debug_scripts;
  Batching batching;
};

}  // namespace shunter::worker
