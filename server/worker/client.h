#pragma once

#include <array>
#include <deque>
#include <functional>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "proto/ipc/channel.h"
#include "proto/ipc/step.h"
#include "server/worker/executor.h"

namespace shunter::worker {

// A client process that submits through a ring of its own (proto/ipc/ring_layout.h). Report, in
// worker.proto, says how the work is shared with the front. For the scheduler thread only.
class Client final : public Executor::Listener {
 public:
  // The front has a copy of this limit.
  static constexpr size_t kMaxUnfinished = 65536;
  // Of submissions that the front takes: larger ones go to it, to be refused.
  static constexpr size_t kMaxPoints = 256;
  static constexpr size_t kMaxQuickBytes = 16 << 10;
  static constexpr size_t kMaxRemembered = 256;

  struct Hooks {
    std::function<void(internal::Report)> report;
    // A submission has finished, so Flush has something to do.
    std::function<void()> stir;
    // Whether a failure is to be left for the front to report, since the device is lost.
    std::function<bool(const absl::Status&)> withhold;
  };

  // `held_by_all` counts the completions that wait for the front, over all of a worker's clients.
  Client(Executor& executor, uint64_t key, const internal::AttachClient& terms,
         ipc::Channel channel, size_t& held_by_all, Hooks hooks)
      : executor_(executor),
        key_(key),
        tenant_(terms.tenant()),
        max_priority_(terms.max_priority()),
        channel_(std::move(channel)),
        held_by_all_(held_by_all),
        hooks_(std::move(hooks)) {}

  ipc::Channel& channel() { return channel_; }

  // Whether Read would take a step if there were one.
  bool listening() const {
    return cause_.ok() && !asked_ && !channel_.has_kept() && held_.size() < kMaxUnfinished &&
           unreported_.size() < kMaxUnfinished;
  }
  // Takes in steps up to position `end`, though only so many. Returns whether there were any.
  bool Read(uint64_t end, Time now);
  // Sends the completions and the report that are due. Returns when it must next be called, even
  // if nothing happens.
  Time Flush(Time now);

  // The front has sent back the question as the submission `id`.
  void Adopt(uint64_t id);
  // `generation` is the catalog's, as far as the worker has heard.
  void Take(const internal::Answer& answer, uint64_t generation);
  void Revoke(uint64_t handle);
  // Lets go of the programs that it has used.
  void ForgetWork() { remembered_ = {}; }
  // Likewise, and forgets what its module references mean.
  void ForgetModules();
  // Its next use of each is a question for the front.
  void ForgetBuffers();

  // Cancels its unissued work, and reads no more. The first cause is kept.
  void Stop(const absl::Status& cause);
  const absl::Status& cause() const { return cause_; }
  // It has stopped, and nothing more will come of it.
  bool done() const { return !cause_.ok() && running_.empty() && !report_due_ && !reporting_; }

  void Finished(uint64_t id, const absl::Status& status) override;

 private:
  struct Known {
    uint64_t object = 0;
    int32_t priority = 0;
    bool may_signal = false;
    v1::DebugMode debug = v1::NO_DEBUGGING;
    uint64_t deadline_microseconds = 0;
  };
  using KnownMap = absl::flat_hash_map<uint64_t, Known>;

  struct Running {
    uint64_t step_id = 0;
    // Rises in the client's order.
    uint64_t number = 0;
    // The front sent it, and sees to its signals.
    bool adopted = false;
    ipc::Step::Points waits;
    ipc::Step::Points signals;
  };

  // A Report::Signal, in little memory: a failure's text is shared.
  struct Signal {
    ipc::StepPoint point;
    internal::Report::Signal::Kind kind;
    absl::Status outcome;
  };

  struct Completion {
    uint64_t step_id = 0;
    absl::Status status;
    // It is held until the front has answered for this many events.
    uint64_t events = 0;
  };

  struct Question {
    uint64_t step_id = 0;
    std::string module;
    bool sent = false;
  };

  absl::Status TakeStep(const ipc::Step& step, Time now);
  // False if it takes the front to tell what to do.
  bool TrySubmit(const ipc::Step& step, Time now);
  bool TranslatePoints(const ipc::Step& step, scheduler::Submission& submission) const;
  std::shared_ptr<Work> TranslateWork(const ipc::Step& step) const;
  absl::Status Ask(const ipc::Step& step);
  void Track(uint64_t id, Running running);
  void Report(const ipc::Step::Points& points, internal::Report::Signal::Kind kind,
              const absl::Status& outcome = {});
  // With `after_report`, only once the front has taken in all that has happened.
  void Complete(uint64_t step_id, const absl::Status& status, bool after_report);
  void Send(uint64_t step_id, const absl::Status& status);
  void SendReport();

  Executor& executor_;
  const uint64_t key_;
  const uint32_t tenant_;
  const int32_t max_priority_;
  ipc::Channel channel_;
  size_t& held_by_all_;
  Hooks hooks_;
  std::string record_;
  absl::Status cause_;

  // By handle, and by reference.
  KnownMap buffers_, timelines_, queues_;
  absl::flat_hash_map<std::string, uint64_t> modules_;
  // Work that has been validated, by kind and payload. Most clients repeat themselves.
  std::array<absl::flat_hash_map<std::string, std::shared_ptr<Work>>, 8> remembered_;

  // By the executor's id, and that id by the client's.
  absl::flat_hash_map<uint64_t, Running> running_;
  absl::flat_hash_map<uint64_t, uint64_t> ids_;
  uint64_t last_number_ = 0;
  size_t adopted_ = 0;
  std::deque<Completion> held_;
  std::optional<Question> asked_;

  // Only its question and refusal.
  internal::Report question_;
  std::deque<Signal> unreported_;
  std::array<uint64_t, 17> finished_by_code_ = {};
  // An event is a completion that waits for the front.
  uint64_t events_ = 0;
  uint64_t events_reported_ = 0;
  uint64_t events_answered_ = 0;
  // A report is on its way.
  bool reporting_ = false;
  // Something waits for the next report's answer.
  bool report_due_ = false;
  // The front has yet to hear of something that can wait, and until when.
  bool news_ = false;
  Time news_deadline_ = kNever;
};

}  // namespace shunter::worker
