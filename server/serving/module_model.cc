#include "server/serving/module_model.h"

#include <algorithm>

#include "proto/ipc/module_reference.h"
#include "server/control/invocation.h"
#include "server/control/limits.h"

namespace shunter::serving {
namespace {

// The model's default level ranks with all other work on the device.
int32_t PriorityOf(const inference::ModelDynamicBatching& batching, uint64_t level) {
  if (level == 0 || level > batching.priority_levels()) return 0;
  const uint64_t usual = batching.default_priority_level();
  const auto steps = static_cast<int32_t>(
      std::min<uint64_t>(std::max(level, usual) - std::min(level, usual), control::kMaxPriority));
  return level < usual ? steps : -steps;
}

uint64_t TimeoutOf(const inference::ModelQueuePolicy& policy, uint64_t requested) {
  if (requested == Request::kNoTimeout) return 0;
  const bool rejects = policy.timeout_action() == inference::ModelQueuePolicy::REJECT;
  const uint64_t usual = rejects ? policy.default_timeout_microseconds() : 0;
  return usual == 0 || requested == 0 ? usual + requested : std::min(usual, requested);
}

}  // namespace

bool ModuleModel::Binds(const std::string& device) const {
  const absl::StatusOr<control::Device*> found = services_.supervisor.Find(device);
  return found.ok() && (*found)->CanRun(module_->file()) && module_->MeantFor(device);
}

bool ModuleModel::Quarantined() const {
  bool refused = false;
  for (const auto& device : services_.supervisor.devices()) {
    if (!Binds(device->name())) continue;
    if (device->CheckAdmits(*module_).ok()) return false;
    refused = true;
  }
  return refused;
}

Cancel ModuleModel::Run(Request request, Ran ran) {
  const inference::ModelDynamicBatching& batching = config().dynamic_batching();
  if (const uint64_t idle = config().sequence_batching().max_sequence_idle_microseconds();
      request.sequence && idle > 0) {
    request.sequence->idle = std::chrono::microseconds(idle);
  }
  if (request.sequence) {
    // The entry points of "name:entry" share their sequences.
    const std::string_view name = ipc::WithoutPin(config().name());
    request.sequence->name = name.substr(0, name.find(':'));
  }
  const auto response = std::make_shared<v1::InvokeResponse>();
  const auto invocation = std::make_shared<control::Invocation>(
      services_, module_,
      control::Call{.entry_point = entry_point_.manifest().name(),
                    .device = request.device,
                    .inputs = std::move(request.inputs),
                    .outputs = std::move(request.outputs),
                    .output_places = std::move(request.output_places),
                    .priority = PriorityOf(batching, request.priority),
                    .timeout_microseconds =
                        TimeoutOf(batching.default_queue_policy(), request.timeout_microseconds),
                    .sequence = std::move(request.sequence),
                    .tenant = request.tenant,
                    .deadline = request.deadline,
                    .admitted = request.admitted},
      *response);
  // The invocation holds this, and calls it only while it is alive.
  auto done = [&execution = invocation->execution(), response,
               ran = std::move(ran)](const absl::Status& status) {
    if (!status.ok()) return ran(status, {});
    auto& outputs = *response->mutable_outputs();
    ran(Outputs(std::make_move_iterator(outputs.begin()), std::make_move_iterator(outputs.end())),
        {std::chrono::nanoseconds(execution.queued_nanoseconds()),
         std::chrono::nanoseconds(execution.running_nanoseconds()), execution.rows(),
         !execution.joined()});
  };
  if (const std::optional<absl::Status> outcome = invocation->Start()) {
    done(*outcome);
    return nullptr;
  }
  invocation->Then(std::move(done));
  return [weak = std::weak_ptr(invocation)] {
    if (const auto running = weak.lock()) running->Cancel();
  };
}

}  // namespace shunter::serving
