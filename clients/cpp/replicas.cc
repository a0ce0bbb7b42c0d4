#include "clients/cpp/replicas.h"

#include <algorithm>

#include "absl/container/inlined_vector.h"
#include "base/status.h"

namespace shunter::client::internal {
namespace {

// Asking is what starts another replica, so a client that finds them all busy asks soon. It
// waits twice as long after each time that this brings none.
constexpr Duration kAskWhenBusy = std::chrono::milliseconds(20);
// Another client may have given the name to a module that is elsewhere.
constexpr Duration kAskAnyway = std::chrono::seconds(1);
constexpr size_t kMaxKnownModules = 4096;

}  // namespace

absl::Status Replicas::Choose(LocalSocket& socket, const std::string& module,
                              absl::FunctionRef<bool(const std::string&)> has_data,
                              const Patience& patience, Choice& choice) {
  if (never_spreads_) return absl::OkStatus();
  ASSIGN_OR_RETURN(const std::shared_ptr<const List> list, Find(socket, module, patience));
  if (list->empty()) return absl::OkStatus();
  absl::InlinedVector<ipc::Replica, 8> replicas;
  for (const local::v1::Replica& one : *list) {
    replicas.push_back(
        {.slot = one.slot(), .has_data = list->size() > 1 && has_data(one.device())});
  }
  choice.device = list->Get(static_cast<int>(board_->Choose(replicas, choice.claim))).device();
  return absl::OkStatus();
}

void Replicas::Forget() {
  const std::lock_guard lock(mutex_);
  modules_.clear();
}

bool Replicas::AllBusy(const List& list) const {
  return std::all_of(list.begin(), list.end(),
                     [&](const auto& one) { return board_->LoadOf(one.slot()) > 0; });
}

bool Replicas::IsStale(const Known& known) const {
  if (known.list->empty()) return false;
  const Duration age = Clock::now() - known.asked;
  return age > kAskAnyway || (age > known.pause && AllBusy(*known.list));
}

absl::StatusOr<std::shared_ptr<const Replicas::List>> Replicas::Find(LocalSocket& socket,
                                                                     const std::string& module,
                                                                     const Patience& patience) {
  std::unique_lock lock(mutex_);
  if (const auto found = modules_.find(module); found != modules_.end()) {
    if (!IsStale(found->second)) return found->second.list;
    // Other threads carry on with the old list.
    found->second.asked = Clock::now();
  }
  lock.unlock();
  local::v1::Request request;
  request.set_find_replicas(module);
  ASSIGN_OR_RETURN(const LocalSocket::Answer answer, socket.Call(request, patience));
  const auto list = std::make_shared<const List>(answer.reply.replicas());
  if (std::any_of(list->begin(), list->end(),
                  [](const auto& one) { return one.slot() >= ipc::kMaxDevices; })) {
    return absl::UnimplementedError("the daemon has more devices than this client can follow");
  }
  lock.lock();
  if (!board_ && answer.fds.empty()) {
    if (!list->empty()) return absl::ResourceExhaustedError("the load board did not arrive");
    never_spreads_ = true;
  } else if (!board_) {
    ASSIGN_OR_RETURN(board_, ipc::LoadBoard::Open(answer.fds[0].get(), Mapping::Access::kRead));
  }
  if (modules_.size() >= kMaxKnownModules) modules_.clear();
  Known& known = modules_[module];
  const bool in_vain = known.list && known.list->size() == list->size() && AllBusy(*list);
  known = {list, Clock::now(), in_vain ? std::min(2 * known.pause, kAskAnyway) : kAskWhenBusy};
  return list;
}

}  // namespace shunter::client::internal
