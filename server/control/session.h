#pragma once

#include <atomic>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "server/control/admission.h"
#include "server/control/buffer.h"
#include "server/control/call.h"
#include "server/control/catalog.h"
#include "server/control/handles.h"
#include "server/control/metrics.h"
#include "server/control/relays.h"
#include "server/control/shared_timeline.h"
#include "server/control/supervisor.h"

namespace shunter::control {

class Sequences;
class Stalls;
struct Viewer;

// What all sessions share. It outlives them.
struct Services {
  const Supervisor& supervisor;
  Catalog& catalog;
  Handles& handles;
  Metrics& metrics;
  // For copies that would hold up a worker's other replies.
  TaskRunner& copiers;
  Relays& relays;
  Sequences& sequences;
  Stalls& stalls;
  Admission& admission;
};

// One client: the handles that it owns, the modules that it holds and the work that it has pending.
// Thread-safe. Callbacks may run before the call that took them returns, but never under its lock.
class Session : public std::enable_shared_from_this<Session> {
 public:
  enum class Right { kWait, kSignal };

  // One of its rings, by the worker's name for it.
  struct Ring {
    std::shared_ptr<Worker> worker;
    uint64_t client = 0;
  };

  // What operators know it by.
  struct Label {
    uint64_t number = 0;
    // The client's choice, made Printable.
    std::string name;
  };

  struct Summary {
    struct Queue {
      uint64_t handle = 0;
      std::string device;
      int32_t priority = 0;
    };
    std::vector<Queue> queues;
    // The latest few, whose work may be unfinished.
    std::vector<uint64_t> released_queues;
    uint64_t buffer_bytes = 0;
    // Its submissions, by any transport.
    uint64_t finished = 0;
    uint64_t failed = 0;
    bool local = false;
  };

  // `token` is its secret. `id` is not, and starts the tokens of its grants.
  Session(Services services, std::string token, std::string id, uint32_t tenant, Label label)
      : services_(services),
        token_(std::move(token)),
        id_(std::move(id)),
        tenant_(tenant),
        label_(std::move(label)) {}

  const std::string& token() const { return token_; }
  const std::string& id() const { return id_; }
  uint32_t tenant() const { return tenant_; }
  const Label& label() const { return label_; }
  Summary Summarize() const;
  // `device` is empty if the work was refused before it had one.
  void CountFinished(const std::string& device, absl::StatusCode code, uint64_t count = 1);

  void CreateBuffer(std::string_view device, Buffer::Source source,
                    const std::function<void(absl::StatusOr<uint64_t>)>& created);
  absl::StatusOr<uint64_t> CreateTimeline();
  absl::StatusOr<uint64_t> CreateQueue(std::string_view device, int32_t priority,
                                       v1::DebugMode debug = v1::NO_DEBUGGING,
                                       uint64_t deadline_microseconds = 0);
  absl::Status Release(uint64_t handle);

  // Refuses a file or a callback.
  absl::StatusOr<std::shared_ptr<Buffer>> FindBuffer(uint64_t handle) const;
  absl::StatusOr<std::shared_ptr<SharedTimeline>> FindTimeline(uint64_t handle,
                                                               Right right = Right::kWait) const;

  // What it may be told of a chain of waits.
  Viewer View() const;

  // In sharing.cc. `granter` is the session whose id starts the token.
  absl::StatusOr<std::string> Grant(uint64_t handle, bool may_signal);
  absl::StatusOr<v1::AcceptResponse> Accept(Session& granter, const std::string& token,
                                            HandleKind kind);
  static absl::Status UnknownToken();
  // `attach` tells the worker, before anything else can be said to it about the ring.
  absl::Status AddRing(const Ring& ring, absl::FunctionRef<absl::Status()> attach);
  void RemoveRing(const Ring& ring);
  // Fails if it already has a local connection.
  absl::Status Join();

  // Takes over one of the catalog's holds on a module, and gives one back.
  void AdoptHold(const std::string& id);
  bool DropHold(const std::string& id, Done done);

  // `done` is called after the submission's signals have been raised or failed. Returns a number
  // for Cancel, which rises with each submission.
  uint64_t Submit(v1::Submission submission, Done done);
  void Cancel(uint64_t number);
  // Submits what a worker could not judge, and sends the worker an Answer.
  void Answer(const Ring& ring, v1::Submission& question, const absl::Status& no_room);

  // Cancels unissued work, fails the timelines that it may signal, and releases everything. Later
  // calls fail.
  void End();

 private:
  // Only a name for an order, so it outlives its device's worker.
  struct Queue {
    const Device* device = nullptr;
    int32_t priority = 0;
    v1::DebugMode debug = v1::NO_DEBUGGING;
    uint64_t deadline_microseconds = 0;
  };
  struct HeldTimeline {
    std::shared_ptr<SharedTimeline> timeline;
    bool may_signal = true;
  };
  using Object =
      std::variant<std::shared_ptr<Buffer>, std::shared_ptr<HeldTimeline>, std::shared_ptr<Queue>>;

  // A submission that has not finished, and what it keeps alive.
  struct Pending {
    std::shared_ptr<Worker> worker;
    uint64_t request = 0;
    std::shared_ptr<StoredModule> module;
    std::vector<std::pair<std::shared_ptr<SharedTimeline>, uint64_t>> waits;
    std::vector<std::pair<std::shared_ptr<SharedTimeline>, uint64_t>> signals;
    Done done;
    // For a copy with a buffer on another device.
    std::shared_ptr<Relays::Copy> relayed;
    // The parts of suspect buffers that it writes.
    std::vector<Place> overwritten;
  };

  absl::StatusOr<uint64_t> Add(uint64_t handle, const Object& object);
  absl::StatusOr<std::shared_ptr<SharedTimeline>> FindTimelineLocked(uint64_t handle,
                                                                     Right right) const;
  template <typename T>
  absl::StatusOr<std::shared_ptr<T>> FindLocked(uint64_t handle, HandleKind kind) const;

  // In submit.cc. Those that check do so under the lock.
  absl::Status CheckSignals(v1::Submission& submission, Pending& pending);
  absl::Status CheckWaits(v1::Submission& submission, Pending& pending);
  absl::Status CheckWork(internal::Submit& submit, Pending& pending);
  absl::Status CheckCall(internal::Submit& submit, Pending& pending);
  absl::Status CheckRelayed(internal::Submit& submit, Pending& pending);
  // `ring` is the one that it came by, if any, and `no_room` that worker's refusal.
  absl::Status Forward(uint64_t number, v1::Submission submission, Pending& pending,
                       const Ring* ring = nullptr, const absl::Status& no_room = {});
  // Fails if the module is quarantined there.
  absl::Status CheckAdmitted(const StoredModule& module, const Worker& worker) const;
  void Teach(const Ring& ring, v1::Submission& question, internal::Answer& answer);
  void Finish(uint64_t number, const absl::Status& status, bool by_worker);

  const Services services_;
  const std::string token_;
  const std::string id_;
  const uint32_t tenant_;
  const Label label_;
  std::atomic<uint64_t> finished_ = 0;
  std::atomic<uint64_t> failed_ = 0;
  mutable std::mutex mutex_;
  absl::Status ended_;
  absl::flat_hash_map<uint64_t, Object> objects_;
  // The latest few. Their work may still be unfinished.
  std::deque<uint64_t> released_queues_;
  std::map<std::string, size_t> holds_;
  std::map<uint64_t, Pending> pending_;
  uint64_t last_submission_ = 0;
  // By secret: a handle, and whether its taker may signal.
  absl::flat_hash_map<std::string, std::pair<uint64_t, bool>> grants_;
  std::vector<Ring> rings_;
  bool joined_ = false;
};

template <typename T>
absl::StatusOr<std::shared_ptr<T>> Session::FindLocked(uint64_t handle, HandleKind kind) const {
  if (!ended_.ok()) return ended_;
  const auto found = objects_.find(handle);
  if (found == objects_.end() || Handles::KindOf(handle) != kind) {
    return services_.handles.ExplainAbsence(handle, kind);
  }
  return std::get<std::shared_ptr<T>>(found->second);
}

}  // namespace shunter::control
