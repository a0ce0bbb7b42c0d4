#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "backends/hal/device.h"
#include "base/clock.h"
#include "base/file.h"
#include "proto/ipc/load_board.h"
#include "server/scheduler/scheduler.h"
#include "server/worker/background.h"
#include "server/worker/batch.h"
#include "server/worker/buffer_table.h"
#include "server/worker/durations.h"
#include "server/worker/flight_recorder.h"
#include "server/worker/meter.h"
#include "server/worker/performer.h"
#include "server/worker/quotas.h"
#include "server/worker/relief.h"
#include "server/worker/residency.h"
#include "server/worker/tracer.h"
#include "server/worker/work.h"
#include "shunter/internal/worker.pb.h"

namespace shunter::worker {

// A timeout of zero means none.
Time DeadlineAfter(Time now, uint64_t timeout_microseconds);

// Carries out requests on one device, whatever transport brought them. It holds what each
// submission uses until that submission finishes. For the scheduler thread only; it never blocks
// that thread.
class Executor : private scheduler::Scheduler::Owner {
 public:
  struct Settings {
    v1::DebugMode debug = v1::NO_DEBUGGING;
    // As in hal::DeviceOptions.
    uint64_t memory_budget = 0;
    // May be null.
    hal::PluginLoader load_plugin;
    // For its tenants, its limits and `no_priorities`.
    internal::Start start;
    // Where to count. May be null.
    const ipc::Tally* tally = nullptr;
  };

  struct Hooks {
    // With the buffer, if the request has made one. It takes the buffer's fd.
    std::function<void(uint64_t id, const absl::Status& status, Buffer* buffer)> reply;
    // In place of `reply`, for an Invoke that has succeeded.
    std::function<void(uint64_t id, internal::Execution execution, UniqueFd outputs)> executed;
    // The fd that the request being handled carries.
    std::function<absl::StatusOr<UniqueFd>()> take_fd;
    // Called from other threads when Step has something to do.
    std::function<void()> wake;
    // A relayed submission's turn has come.
    std::function<void(uint64_t id)> relay;
    // As `reply`, for a request whose answer is in a file.
    std::function<void(uint64_t id, UniqueFd file)> reply_with_file;
    // As Reply.running, in worker.proto.
    std::function<void(std::string commands)> running;
    // Where to show the device's load, as ipc::LoadSlot defines it. May be null.
    std::atomic<uint32_t>* load = nullptr;
  };

  // Hears that a submission has finished. It must not call the executor from there.
  class Listener {
   public:
    virtual ~Listener() = default;
    virtual void Finished(uint64_t id, const absl::Status& status) = 0;
  };

  // The device must have no unfinished work when the executor is destroyed.
  Executor(hal::Device& device, Hooks hooks, Settings settings);
  ~Executor() override { background_.Close(); }

  // For a Submit, `listener` hears of its end after the reply.
  void Handle(internal::Request request, Time now, Listener* listener = nullptr);

  // Submits work that has not come from the front, and gets no reply. The id is from NewId, and
  // queue 0 is a queue of its own.
  uint64_t NewId() { return kOwnId | ++last_id_; }
  void Submit(scheduler::Submission submission, std::shared_ptr<Work> work, Listener* listener);
  void Cancel(uint64_t id,
              absl::Status cause = absl::CancelledError("the submission was cancelled"));

  // In relay.cc. A copy from another device has left the buffer half written.
  void FailReaders(uint64_t buffer);

  // Collects finished work and issues ready work. Returns whether there was any of either.
  bool Step(Time now);

  Time next_deadline() const {
    return std::min({scheduler_.next_deadline(), background_.next_deadline(), show_due_});
  }
  FlightRecorder& recorder() { return recorder_; }
  bool device_busy() const { return scheduler_.device_busy(); }
  const Timeline* FindTimeline(uint64_t id) const { return scheduler_.Find(id); }
  // Whether it is loaded, loading or evicted.
  bool HasModule(uint64_t key) const {
    const std::shared_ptr<Resident>& resident = residency_.Find(key);
    return resident && resident->failure().ok();
  }
  // Rises when a program or a module makes way. Whoever keeps Work should then let it go.
  uint64_t evictions() const { return programs_.evictions() + residency_.evictions(); }

 private:
  // Handles and the front's request ids stay below these bits.
  static constexpr uint64_t kOwnId = uint64_t{1} << 62;
  static constexpr uint64_t kOwnQueue = uint64_t{1} << 63;

  struct Entry {
    std::shared_ptr<Work> work;
    Listener* listener = nullptr;
    Time arrived;
    // Rises in the order of submission.
    uint64_t number = 0;
    // The clock's start until it has been.
    Time issued;
    // These are for an Invoke's reply.
    uint32_t batch_rows = 0;
    bool joined = false;
    std::unique_ptr<hal::ModelOutcome> outcome;
    // For work in steps once it has started, with the end of its last step or wait.
    std::shared_ptr<Steps> steps;
    Time stirred;
    // For the executor's own work.
    Outcome ended;
    // It is part of the device's load.
    bool counted = false;
    // Whose unfinished work it counts as, if anybody's.
    Account* account = nullptr;
    // For a relayed submission, its gate; and for the gate, that submission. See relay.cc.
    uint64_t gate = 0;
    uint64_t guards = 0;
    Meter::Mark mark;
  };

  void CreateBuffer(uint64_t id, const internal::CreateBuffer& create);
  void Submit(uint64_t id, internal::Submit& submit, Time now, Listener* listener);
  Work& Enqueue(scheduler::Submission submission, std::shared_ptr<Work> work, Listener* listener);
  // For a client's submission that has been enqueued. If there is no room, it is barred.
  bool Accept(uint64_t id, uint32_t tenant);

  // In preparation.cc.
  void Prepare(uint64_t id, Work& work);
  void Ready(uint64_t id, Work& work);
  absl::Status HoldBuffer(uint64_t handle, Work& work);
  absl::Status PrepareTransfer(Work& work);
  absl::Status ChooseScript(Work& work);
  // Unless they fail, these lead to Scheduler::Prepared, now or later.
  absl::Status PrepareCall(uint64_t id, Work& work);
  absl::Status PrepareProgram(uint64_t id, const std::shared_ptr<LoadedModule>& module);

  // In shelving.cc. Each of the first two leads to Scheduler::Prepared, now or later.
  void MeetModule(uint64_t id, Work& work, bool due);
  void EndAwait(uint64_t id, const absl::Status& status);
  void Shelve(uint64_t id);
  void Unshelve(uint64_t id) override { unshelved_.push_back(id); }
  Residency::Progress ProgressOf(uint64_t id) const;
  void ForgetModule(uint64_t serial);
  void DropCaches(bool deep);

  // In showing.cc.
  void Show(bool worked);
  void PlanToShow();

  void Count(Entry& entry, bool counted);

  // In relay.cc.
  void SubmitRelayed(scheduler::Submission submission, Listener* listener);
  void PassGate(uint64_t relayed, const absl::Status& status);

  // In in_steps.cc.
  hal::Ticket IssueStep(uint64_t id, Entry& entry, uint32_t lane);
  // Returns false if the completion is not that of a step with more to come.
  bool CompleteStep(const hal::Completion& completion);
  std::function<bool()> MarkIssued() const;
  Outcome SubmitMoves(std::vector<hal::Operation> moves);

  // In activity.cc.
  void StartTrace(uint32_t room);
  void EndTrace(uint64_t id);
  void ListUnfinished(uint64_t id);
  void SendActivity(uint64_t id, std::unique_ptr<Tracer> tracer);
  // `result` is null if it has not finished.
  void Record(Tracer& tracer, uint64_t id, const Entry& entry, const absl::Status* result) const;
  void SayRunning(uint64_t id, const std::string& command);

  hal::Ticket Issue(uint64_t id, uint32_t lane, std::span<const hal::Ticket> waits) override;
  hal::Ticket IssueOnDevice(uint64_t id, uint32_t lane, std::span<const hal::Ticket> waits,
                            std::span<const hal::Operation> operations,
                            std::string_view label = {});
  void Yield(std::optional<Duration> expected) override { device_.YieldWork(expected); }
  uint32_t Admit(uint64_t leader, uint32_t rows) override;
  hal::Ticket IssueBatch(const scheduler::Batcher::Batch& calls, uint32_t lane) override;
  hal::Ticket Launch(std::unique_ptr<Batch> batch, uint32_t lane,
                     std::span<const hal::Ticket> waits = {});
  void Complete(const hal::Completion& completion);
  void Finish(uint64_t id, const absl::Status& status) override;

  hal::Device& device_;
  FlightRecorder recorder_{device_};
  const Hooks hooks_;
  const v1::DebugMode debug_;
  Meter meter_;
  // When Show must next do all of its work.
  Time show_due_;
  size_t shown_ready_ = 0;
  // The most bytes that the device could hold.
  const uint64_t capacity_;
  // For work in steps that need not wait for other such work.
  const std::shared_ptr<const scheduler::Membership> unlimited_ =
      std::make_shared<scheduler::Membership>(std::make_shared<scheduler::Policy>(UINT32_MAX));
  Quotas quotas_;
  // Outlives all that it has shared.
  Background background_;
  Residency residency_;
  ProgramCache programs_;
  Buckets buckets_;
  Loans loans_;
  Pool pool_;
  Flows flows_;
  const Services services_ = {background_, programs_, loans_, pool_, flows_};
  Relief relief_;
  Callbacks callbacks_;
  BufferTable buffers_;
  Durations durations_;
  absl::flat_hash_map<uint64_t, Entry> entries_;
  // By their tickets' lanes and numbers.
  absl::flat_hash_map<std::pair<uint32_t, uint64_t>, std::unique_ptr<Batch>> batches_;
  // Likewise, the submissions of steps that are not their last.
  absl::flat_hash_map<std::pair<uint32_t, uint64_t>, uint64_t> steps_;
  scheduler::Scheduler scheduler_;
  std::vector<hal::Completion> completions_;
  std::vector<uint64_t> unshelved_;
  // Submissions that are over a quota, or whose gates have failed, and why.
  std::vector<std::pair<uint64_t, absl::Status>> barred_;
  // The numbers of tickets, by lane.
  std::vector<uint64_t> last_issued_;
  std::vector<uint64_t> last_ended_;
  // Null unless a trace is on.
  std::unique_ptr<Tracer> tracer_;
  // The commands that are on the device in a debug mode, by submission.
  std::map<uint64_t, std::string> running_;
  uint64_t last_number_ = 0;
  uint32_t load_ = 0;
  uint64_t last_id_ = 0;
  bool issued_ = false;
  Time now_;
};

}  // namespace shunter::worker
