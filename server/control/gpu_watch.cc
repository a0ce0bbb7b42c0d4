#include "server/control/gpu_watch.h"

#include <sys/wait.h>

#include <algorithm>
#include <csignal>
#include <cstring>
#include <thread>
#include <utility>

#include "base/log/log.h"
#include "base/status.h"
#include "proto/ipc/socket.h"
#include "server/control/worker_process.h"

namespace shunter::control {
namespace {

// NVML's calls take the driver's locks, so they are not made more often than this.
constexpr Duration kReadingIsFresh = std::chrono::milliseconds(500);
constexpr Duration kPatienceForGauges = std::chrono::seconds(1);
constexpr Duration kReadingIsStale = std::chrono::seconds(5);
// A child that is silent for this long is killed, and one that has failed is replaced after it.
constexpr Duration kGaugesRetry = std::chrono::seconds(30);

}  // namespace

GpuWatch::Readings GpuWatch::Read(const std::set<std::string>& uuids) {
  if (uuids.empty()) return {};
  const std::lock_guard lock(mutex_);
  if (const absl::Status status = Refresh(uuids); !status.ok()) {
    const int ending = EndChild();
    const bool absent = WIFEXITED(ending) && WEXITSTATUS(ending) == ipc::kNoGaugesStatus;
    next_start_ = absent ? kNever : Clock::now() + kGaugesRetry;
    if (absent) {
      log::Info("there are no figures of GPUs' use and power, for lack of libnvidia-ml.so.1");
    } else {
      log::Warning("NVML has failed, and will be tried again: " + std::string(status.message()));
    }
  }
  Readings readings;
  for (const auto& [uuid, sample] : samples_) {
    if (uuids.contains(uuid) && Clock::now() - sample.taken < kReadingIsStale) {
      readings[uuid] = sample.reading;
    }
  }
  return readings;
}

absl::Status GpuWatch::Refresh(const std::set<std::string>& uuids) {
  if (child_ == 0) {
    if (Clock::now() < next_start_) return absl::OkStatus();
    ASSIGN_OR_RETURN(auto sockets, ipc::CreateSocketPair());
    ASSIGN_OR_RETURN(child_, ExecuteWorker(ipc::kGaugesFlag, sockets.second.get(), -1));
    socket_ = std::move(sockets.first);
  }
  // Those that came too late for an earlier reader.
  RETURN_IF_ERROR(Collect({}));
  if (!asked_.empty()) {
    return Clock::now() - asked_at_ < kGaugesRetry ? absl::OkStatus()
                                                   : absl::UnavailableError("it does not answer");
  }
  asked_at_ = Clock::now();
  for (const std::string& uuid : uuids) {
    const auto known = samples_.find(uuid);
    if (known != samples_.end() && asked_at_ - known->second.taken < kReadingIsFresh) continue;
    RETURN_IF_ERROR(ipc::SendPacket(socket_.get(), uuid));
    asked_.push_back(uuid);
  }
  return Collect(kPatienceForGauges);
}

absl::Status GpuWatch::Collect(Duration patience) {
  const Time deadline = Clock::now() + patience;
  for (; !asked_.empty(); asked_.pop_front()) {
    const absl::StatusOr<ipc::Packet> packet =
        ipc::ReceivePacket(socket_.get(), std::max(deadline - Clock::now(), Duration::zero()));
    if (absl::IsDeadlineExceeded(packet.status())) break;
    if (!packet.ok() || packet->bytes.size() != sizeof(ipc::GpuReading)) {
      return absl::UnavailableError("the process that reads it has ended");
    }
    Sample& sample = samples_[asked_.front()];
    sample.taken = asked_at_;
    std::memcpy(&sample.reading, packet->bytes.data(), sizeof(sample.reading));
  }
  return absl::OkStatus();
}

int GpuWatch::EndChild() {
  asked_.clear();
  socket_ = {};
  const pid_t child = std::exchange(child_, 0);
  if (child == 0) return 0;
  kill(child, SIGKILL);
  // One that is stuck inside the driver cannot even be killed, and is left.
  int ending = 0;
  const Time deadline = Clock::now() + kPatienceForGauges;
  while (waitpid(child, &ending, WNOHANG) == 0 && Clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return ending;
}

}  // namespace shunter::control
