#include "server/control/supervisor.h"

#include <algorithm>
#include <thread>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/log/log.h"
#include "base/status.h"
#include "proto/ipc/status_message.h"

namespace shunter::control {
namespace {

// Lower is better. A card seen through both CUDA and Vulkan is faster through CUDA.
int RankOf(const std::unique_ptr<Device>& device) {
  if (device->software()) return 3;
  if (device->target() == "cpu") return 2;
  return device->target() == "cuda" ? 0 : 1;
}

}  // namespace

absl::Status Supervisor::Start(std::span<const std::string> targets,
                               const internal::Start& common) {
  for (const std::string& target : targets) {
    internal::Start start = common;
    start.set_target(target);
    if (const absl::Status status = StartTarget(start); !status.ok()) AddMissing(target, status);
  }
  if (devices_.empty()) {
    std::string message = "there is no device to serve";
    for (const auto& missing : missing_) {
      absl::StrAppend(&message, "; ", missing.target(), ": ", missing.reason());
    }
    return absl::FailedPreconditionError(message);
  }
  std::ranges::stable_sort(devices_, {}, RankOf);
  for (const auto& device : devices_) {
    log::Info(device->name() + " is " + device->Describe().description());
  }
  for (const auto& missing : missing_) {
    log::Info("no " + missing.target() + " device: " + missing.reason());
  }
  return absl::OkStatus();
}

absl::Status Supervisor::StartTarget(internal::Start start) {
  // The front loads no driver, so the first worker counts the devices. The rest open theirs
  // together.
  std::vector<std::unique_ptr<WorkerProcess>> processes;
  ASSIGN_OR_RETURN(processes.emplace_back(), WorkerProcess::Spawn(start));
  for (uint32_t index = 0; index < processes.size(); ++index) {
    ASSIGN_OR_RETURN(const internal::Hello hello, processes[index]->AwaitHello());
    while (processes.size() < hello.device_count()) {
      start.set_index(processes.size());
      ASSIGN_OR_RETURN(processes.emplace_back(), WorkerProcess::Spawn(start));
    }
    start.set_index(index);
    if (const absl::Status failure = ipc::FromMessage(hello.failure()); !failure.ok()) {
      const std::string& name = processes[index]->worker()->device();
      AddMissing(start.target(), hello.device_count() > 0 ? WithContext(failure, name) : failure);
      continue;
    }
    devices_.push_back(std::make_unique<Device>(start, std::move(processes[index]), hello,
                                                [this] { ReportReadiness(); }));
  }
  return absl::OkStatus();
}

void Supervisor::AddMissing(const std::string& target, const absl::Status& reason) {
  auto& missing = missing_.emplace_back();
  missing.set_target(target);
  missing.set_reason(Printable(std::string(reason.message())));
}

v1::ListDevicesResponse Supervisor::Describe() const {
  v1::ListDevicesResponse list;
  for (const auto& device : devices_) *list.add_devices() = device->Describe();
  for (const auto& missing : missing_) *list.add_missing() = missing;
  return list;
}

std::string Supervisor::ListNames() const {
  return absl::StrJoin(devices_, ", ",
                       [](std::string* list, const auto& device) { *list += device->name(); });
}

absl::StatusOr<Device*> Supervisor::Find(std::string_view name) const {
  for (const auto& device : devices_) {
    if (device->name() == name) return device.get();
  }
  std::string message = "there is no device " + Quote(name) + "; this daemon has " + ListNames();
  for (const auto& missing : missing_) {
    if (name.starts_with(missing.target())) absl::StrAppend(&message, " (", missing.reason(), ")");
  }
  return absl::NotFoundError(message);
}

absl::StatusOr<Device*> Supervisor::Choose(std::string_view name,
                                           const module::Module& module) const {
  if (!name.empty()) return Find(name);
  for (const auto& device : devices_) {
    if (device->CanRun(module)) return device.get();
  }
  return absl::FailedPreconditionError(
      absl::StrCat("module ", Quote(module.manifest().name()), " has code for ",
                   absl::StrJoin(module.targets(), ", "), ", but this daemon has ", ListNames()));
}

bool Supervisor::ready() const {
  return !starting_ && !draining_ &&
         std::ranges::all_of(devices_, [](const auto& device) { return device->link().ok(); });
}

void Supervisor::SetStarting(bool starting) {
  starting_ = starting;
  ReportReadiness();
}

void Supervisor::ListenForReadiness(std::function<void(bool)> listener) {
  {
    const std::lock_guard lock(listener_mutex_);
    listener_ = std::move(listener);
  }
  ReportReadiness();
}

void Supervisor::ReportReadiness() {
  const std::lock_guard lock(listener_mutex_);
  if (listener_) listener_(ready());
}

void Supervisor::Drain(Duration patience) {
  draining_ = true;
  ReportReadiness();
  const auto busy = [](const auto& device) {
    const absl::StatusOr<Link> link = device->link();
    return link.ok() && link->worker->unanswered() > 0;
  };
  const Time deadline = Clock::now() + patience;
  while (std::ranges::any_of(devices_, busy) && Clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
}

void Supervisor::Stop() {
  for (const auto& device : devices_) device->Stop();
}

}  // namespace shunter::control
