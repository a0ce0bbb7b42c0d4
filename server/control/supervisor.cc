#include "server/control/supervisor.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <thread>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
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

// An entry of --devices is a target, or "cpu@" and a core or a range of them.
absl::Status ParseEntry(const std::string& entry, internal::Start& start) {
  absl::string_view range = entry;
  if (!absl::ConsumePrefix(&range, "cpu@")) {
    start.set_target(entry);
    if (entry == "cpu" || entry == "cuda" || entry == "vulkan") return absl::OkStatus();
    return absl::InvalidArgumentError("expected cpu, cuda, vulkan, cpu@CORE or cpu@FIRST-LAST");
  }
  const std::vector<absl::string_view> ends = absl::StrSplit(range, absl::MaxSplits('-', 1));
  uint32_t first = 0;
  uint32_t last = 0;
  if (!absl::SimpleAtoi(ends.front(), &first) || !absl::SimpleAtoi(ends.back(), &last) ||
      first > last) {
    return absl::InvalidArgumentError("expected a core or a rising range, such as cpu@0-3");
  }
  start.set_target("cpu");
  start.mutable_cores()->set_first(first);
  start.mutable_cores()->set_last(last);
  return absl::OkStatus();
}

}  // namespace

absl::Status Supervisor::CheckEntry(const std::string& entry) {
  internal::Start unused;
  return ParseEntry(entry, unused);
}

absl::Status Supervisor::Start(std::span<const std::string> entries, const internal::Start& common,
                               Device::Recovery recovery) {
  recovery_ = std::move(recovery);
  ASSIGN_OR_RETURN(board_memory_, ipc::LoadBoard::CreateMemory());
  ASSIGN_OR_RETURN(board_, ipc::LoadBoard::Open(board_memory_.get(), Mapping::Access::kReadWrite));
  for (const std::string& entry : entries) {
    internal::Start start = common;
    absl::Status status = ParseEntry(entry, start);
    if (status.ok()) status = StartEntry(start);
    if (absl::IsInvalidArgument(status)) return WithContext(status, "--devices " + Quote(entry));
    if (!status.ok()) AddMissing(start.target(), status);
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
    has_peer_[device->slot()] = std::ranges::any_of(
        devices_, [&](const auto& other) { return other != device && other->SameKindAs(*device); });
    log::Info(device->name() + " is " + device->Describe().description());
  }
  for (const auto& missing : missing_) {
    log::Info("no " + missing.target() + " device: " + missing.reason());
  }
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<WorkerProcess>> Supervisor::Spawn(internal::Start& start) {
  if (slots_ == ipc::kMaxDevices) {
    return absl::InvalidArgumentError(
        absl::StrCat("it passes the limit of ", ipc::kMaxDevices, " devices"));
  }
  start.set_slot(slots_++);
  start.set_name(absl::StrCat(start.target(), ":", named_[start.target()]++));
  if (keeps_tallies_) {
    ASSIGN_OR_RETURN(UniqueFd memory, ipc::Tally::CreateMemory(start.tenants_size()));
    ASSIGN_OR_RETURN(ipc::Tally tally, ipc::Tally::Open(memory.get(), start.tenants_size()));
    tallies_.try_emplace(start.slot(), std::move(memory), std::move(tally));
  }
  const Device::Board board = BoardOf(start.slot());
  ASSIGN_OR_RETURN(auto process, WorkerProcess::Spawn(start, board.fd, board.tally_fd));
  RETURN_IF_ERROR(process->Open());
  return process;
}

absl::Status Supervisor::StartEntry(internal::Start start) {
  // The front loads no driver, so the first worker counts the devices. The rest open theirs
  // together.
  std::vector<internal::Start> starts = {start};
  std::vector<std::unique_ptr<WorkerProcess>> processes;
  ASSIGN_OR_RETURN(processes.emplace_back(), Spawn(starts.back()));
  for (uint32_t index = 0; index < processes.size(); ++index) {
    ASSIGN_OR_RETURN(const internal::Hello hello, processes[index]->AwaitHello());
    while (processes.size() < hello.device_count()) {
      start.set_index(processes.size());
      ASSIGN_OR_RETURN(processes.emplace_back(), Spawn(starts.emplace_back(start)));
    }
    const internal::Start& own = starts[index];
    if (const absl::Status failure = ipc::FromMessage(hello.failure()); !failure.ok()) {
      if (own.has_cores()) return failure;
      AddMissing(own.target(),
                 hello.device_count() > 0 ? WithContext(failure, own.name()) : failure);
      continue;
    }
    const Device::Board board = BoardOf(own.slot());
    devices_.push_back(std::make_unique<Device>(own, std::move(processes[index]), hello, board,
                                                recovery_, [this] { ReportReadiness(); }));
  }
  return absl::OkStatus();
}

Device::Board Supervisor::BoardOf(uint32_t slot) const {
  Device::Board board = {board_memory_.get(), board_->published(slot)};
  if (const auto found = tallies_.find(slot); found != tallies_.end()) {
    board.tally_fd = found->second.first.get();
    board.tally = &found->second.second;
  }
  return board;
}

std::set<std::string> Supervisor::ListGpus() const {
  std::set<std::string> uuids;
  for (const auto& device : devices_) {
    const std::string& uuid = device->description().uuid();
    if (device->is_gpu() && !uuid.empty()) uuids.insert(uuid);
  }
  return uuids;
}

absl::StatusOr<UniqueFd> Supervisor::ShareBoard() const {
  // Or any user could open it again through /proc, for writing.
  if (fchmod(board_memory_.get(), S_IRUSR) != 0) return SystemError("the load board", errno);
  return OpenFile(absl::StrCat("/proc/self/fd/", board_memory_.get()), O_RDONLY);
}

void Supervisor::AddMissing(const std::string& target, const absl::Status& reason) {
  const std::string text = Printable(std::string(reason.message()));
  // A kind that is listed twice is missing only once.
  for (const auto& known : missing_) {
    if (known.target() == target && known.reason() == text) return;
  }
  auto& missing = missing_.emplace_back();
  missing.set_target(target);
  missing.set_reason(text);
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

absl::StatusOr<Device*> Supervisor::FindFirstFor(const module::Module& module) const {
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
