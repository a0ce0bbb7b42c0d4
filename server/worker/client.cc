#include "server/worker/client.h"

#include <algorithm>

#include "absl/container/flat_hash_set.h"
#include "absl/strings/str_cat.h"
#include "base/status.h"
#include "proto/ipc/status_message.h"
#include "proto/ipc/submission.h"

namespace shunter::worker {
namespace {

using ipc::StepKind;
using Reported = internal::Report::Signal;
using std::chrono::milliseconds;

// Steps taken before other clients, and the device, get a turn.
constexpr int kStepsPerTurn = 4;
// How stale the front's metrics may get.
constexpr Duration kReportInterval = milliseconds(50);
// The most that a reported signal takes, besides its text.
constexpr size_t kSignalBytes = 40;
// The front refuses any lower.
constexpr int32_t kMinPriority = -100;
constexpr Duration kRetrySending = milliseconds(5);

}  // namespace

bool Client::Read(uint64_t end, Time now) {
  int count = 0;
  for (; count < kStepsPerTurn && listening() && channel_.position() != end; ++count) {
    const absl::StatusOr<bool> received = channel_.Receive(record_);
    if (received.ok() && !*received) break;
    const absl::StatusOr<ipc::Step> step =
        received.ok() ? ipc::Step::Parse(record_) : received.status();
    const absl::Status status = step.ok() ? TakeStep(*step, now) : step.status();
    if (!status.ok()) Stop(absl::InvalidArgumentError(status.message()));
  }
  return count > 0;
}

absl::Status Client::TakeStep(const ipc::Step& step, Time now) {
  const auto running = ids_.find(step.header.id);
  if (step.header.kind == StepKind::kCancel) {
    if (running != ids_.end()) executor_.Cancel(running->second);
    return absl::OkStatus();
  }
  if (running != ids_.end()) {
    return absl::InvalidArgumentError(
        absl::StrCat("submission id ", step.header.id, " is already in use"));
  }
  if (step.header.kind == StepKind::kFence) {
    Complete(step.header.id, absl::OkStatus(), /*after_report=*/true);
    return absl::OkStatus();
  }
  return TrySubmit(step, now) ? absl::OkStatus() : Ask(step);
}

bool Client::TrySubmit(const ipc::Step& step, Time now) {
  const ipc::StepHeader& header = step.header;
  const auto queue = queues_.find(header.queue);
  scheduler::Submission submission = {.deadline = DeadlineAfter(now, header.timeout_microseconds)};
  if ((header.queue != 0 && queue == queues_.end()) || header.kind == StepKind::kRefusal ||
      running_.size() >= kMaxUnfinished || step.payload.size() > kMaxQuickBytes ||
      !TranslatePoints(step, submission)) {
    return false;
  }
  auto& remembered = remembered_[static_cast<size_t>(header.kind) - 1];
  const absl::string_view payload(step.payload.data(), step.payload.size());
  const auto known = remembered.find(payload);
  const v1::DebugMode debug = header.queue != 0 ? queue->second.debug : v1::NO_DEBUGGING;
  const bool plain = debug == v1::NO_DEBUGGING;
  std::shared_ptr<Work> work = plain && known != remembered.end() ? known->second : nullptr;
  if (work == nullptr || !work->ready) {
    work = TranslateWork(step);
    if (work == nullptr) return false;
    work->debug = debug;
    if (remembered.size() >= kMaxRemembered) remembered.clear();
    if (plain) remembered[payload] = work;
  }
  const uint64_t id = submission.id = executor_.NewId();
  submission.queue = header.queue;
  submission.tenant = tenant_;
  submission.priority = header.queue != 0 ? queue->second.priority : std::min(0, max_priority_);
  uint64_t deadline = header.queue != 0 ? queue->second.deadline_microseconds : 0;
  const v1::Call& call = work->submission.call();
  if (call.has_priority()) submission.priority = call.priority();
  if (call.has_deadline_microseconds()) deadline = call.deadline_microseconds();
  submission.end_by = DeadlineAfter(now, deadline);
  Running running = {.step_id = header.id, .waits = step.waits, .signals = step.signals};
  Report(running.signals, Reported::EXPECTED);
  Track(id, std::move(running));
  executor_.Submit(std::move(submission), std::move(work), this);
  return true;
}

bool Client::TranslatePoints(const ipc::Step& step, scheduler::Submission& submission) const {
  const auto translate = [&](const ipc::Step::Points& points, bool signals, auto& to) {
    if (points.size() > kMaxPoints) return false;
    for (const auto& [handle, value] : points) {
      const auto known = timelines_.find(handle);
      if (known == timelines_.end()) return false;
      const Timeline* timeline = executor_.FindTimeline(known->second.object);
      if (timeline == nullptr || !timeline->failure().ok() ||
          (signals && (!known->second.may_signal || value <= timeline->value()))) {
        return false;
      }
      to.push_back({known->second.object, value});
    }
    return true;
  };
  return translate(step.waits, false, submission.waits) &&
         translate(step.signals, true, submission.signals);
}

std::shared_ptr<Work> Client::TranslateWork(const ipc::Step& step) const {
  absl::StatusOr<v1::Submission> submission = step.ToSubmission();
  if (!submission.ok() || submission->has_refusal() || ipc::HasUnknownField(*submission))
    return nullptr;
  bool all_known = true;
  ipc::TranslateBuffers(*submission, [&](uint64_t handle) {
    const auto known = buffers_.find(handle);
    all_known = all_known && known != buffers_.end();
    return all_known ? known->second.object : 0;
  });
  auto work = std::make_shared<Work>();
  if (submission->has_call()) {
    const v1::Call& call = submission->call();
    if (call.has_priority() &&
        (call.priority() > max_priority_ || call.priority() < kMinPriority)) {
      return nullptr;
    }
    const auto module = modules_.find(call.module());
    if (module == modules_.end() || !executor_.HasModule(module->second)) return nullptr;
    work->module = module->second;
  }
  work->submission = *std::move(submission);
  return all_known ? work : nullptr;
}

absl::Status Client::Ask(const ipc::Step& step) {
  ASSIGN_OR_RETURN(*question_.mutable_question(), step.ToSubmission());
  if (running_.size() >= kMaxUnfinished) {
    ipc::ToMessage(
        absl::ResourceExhaustedError(absl::StrCat("the session has ", kMaxUnfinished,
                                                  " unfinished submissions, which is the limit")),
        *question_.mutable_refusal());
  }
  // The report must fit in a record. The front would refuse this size too.
  if (question_.question().ByteSizeLong() > ipc::kMaxRecordBytes * 3 / 4) {
    question_.clear_question();
    question_.clear_refusal();
    return absl::InvalidArgumentError("a submission's message is far over the limit");
  }
  asked_ = {step.header.id, question_.question().call().module()};
  report_due_ = true;
  return absl::OkStatus();
}

void Client::Adopt(uint64_t id) {
  ++adopted_;
  Track(id, {.step_id = asked_->step_id, .adopted = true});
  if (!cause_.ok()) executor_.Cancel(id);
}

void Client::Track(uint64_t id, Running running) {
  running.number = ++last_number_;
  ids_[running.step_id] = id;
  executor_.recorder().SetOrigin(id, key_, running.step_id);
  running_.emplace(id, std::move(running));
  news_ = true;
}

void Client::Take(const internal::Answer& answer, uint64_t generation) {
  reporting_ = false;
  events_answered_ = events_reported_;
  if (!asked_ || !asked_->sent) return;
  const auto learn = [](KnownMap& map, const internal::Answer::Known& known) {
    map[known.handle()] = {known.object(), known.priority(), known.may_signal(), known.debug(),
                           known.deadline_microseconds()};
  };
  for (const auto& buffer : answer.buffers()) learn(buffers_, buffer);
  for (const auto& timeline : answer.timelines()) learn(timelines_, timeline);
  if (answer.has_queue()) learn(queues_, answer.queue());
  if (answer.module() != 0 && answer.generation() >= generation) {
    modules_[asked_->module] = answer.module();
  }
  if (answer.has_failure()) Complete(asked_->step_id, ipc::FromMessage(answer.failure()), false);
  asked_.reset();
}

void Client::Revoke(uint64_t handle) {
  timelines_.erase(handle);
  queues_.erase(handle);
  if (buffers_.erase(handle) > 0) remembered_ = {};
}

void Client::ForgetBuffers() {
  buffers_.clear();
  remembered_ = {};
}

void Client::ForgetModules() {
  modules_.clear();
  remembered_ = {};
}

void Client::Stop(const absl::Status& cause) {
  cause_.Update(cause);
  remembered_ = {};
  std::vector<std::pair<uint64_t, uint64_t>> order;
  order.reserve(running_.size());
  for (const auto& [id, running] : running_) order.emplace_back(running.number, id);
  // The latest first: cancelling the head of a queue would let the work behind it start.
  std::ranges::sort(order, std::greater());
  for (const auto& [number, id] : order) executor_.Cancel(id);
}

void Client::Finished(uint64_t id, const absl::Status& status) {
  const auto node = running_.extract(id);
  const Running& running = node.mapped();
  ids_.erase(running.step_id);
  news_ = true;
  if (running.adopted) {
    --adopted_;
  } else {
    ++finished_by_code_[std::min<size_t>(status.raw_code(), finished_by_code_.size() - 1)];
  }
  hooks_.stir();
  if (hooks_.withhold(status)) return;
  // A wait may have been met by another client's signal, of which the front has yet to hear.
  const bool overtakes = status.ok() && !running.waits.empty() && held_by_all_ > held_.size();
  if (overtakes) Report(running.waits, Reported::REACHED);
  Report(running.signals, Reported::SETTLED, status);
  // Work that Stop has cancelled gets the reason for stopping.
  const bool stopped = !cause_.ok() && absl::IsCancelled(status);
  Complete(running.step_id, stopped ? cause_ : status,
           running.adopted || overtakes || !running.signals.empty());
}

void Client::Report(const ipc::Step::Points& points, Reported::Kind kind,
                    const absl::Status& outcome) {
  for (const ipc::StepPoint& point : points) unreported_.push_back({point, kind, outcome});
}

void Client::Complete(uint64_t step_id, const absl::Status& status, bool after_report) {
  if (after_report) report_due_ = true;
  if (!after_report && held_.empty()) return Send(step_id, status);
  held_.push_back({step_id, status, after_report ? ++events_ : 0});
  ++held_by_all_;
}

void Client::Send(uint64_t step_id, const absl::Status& status) {
  const ipc::CompletionHeader header = {step_id, static_cast<uint32_t>(status.raw_code())};
  const std::string_view bytes(reinterpret_cast<const char*>(&header), sizeof(header));
  if (status.ok()) {
    channel_.Send(bytes);
  } else {
    channel_.Send(std::string(bytes) + Printable(std::string(status.message())));
  }
}

Time Client::Flush(Time now) {
  for (; !held_.empty() && held_.front().events <= events_answered_; held_.pop_front()) {
    Send(held_.front().step_id, held_.front().status);
    --held_by_all_;
  }
  if (std::exchange(news_, false) && news_deadline_ == kNever) {
    news_deadline_ = now + kReportInterval;
  }
  if (news_deadline_ != kNever && (news_deadline_ <= now || !cause_.ok())) report_due_ = true;
  if (report_due_ && !reporting_) SendReport();
  return std::min(report_due_ ? kNever : news_deadline_,
                  channel_.Flush() ? kNever : now + kRetrySending);
}

// A report is one record, so a backlog of signals takes several, and a question goes after them.
void Client::SendReport() {
  internal::Report report;
  size_t bytes = 0;
  absl::flat_hash_set<uint64_t> failed;
  for (; !unreported_.empty() && bytes < ipc::kMaxRecordBytes / 8; unreported_.pop_front()) {
    const auto& [point, kind, outcome] = unreported_.front();
    Reported& signal = *report.add_signals();
    signal.set_timeline(point.timeline);
    signal.set_value(point.value);
    signal.set_kind(kind);
    if (!outcome.ok()) {
      // Only a timeline's first cause is kept, so the others need no text.
      const bool first = failed.insert(point.timeline).second;
      ipc::ToMessage(first ? outcome : absl::Status(outcome.code(), ""), *signal.mutable_outcome());
    }
    bytes += kSignalBytes + signal.outcome().message().size();
  }
  report_due_ = !unreported_.empty();
  if (!report_due_) {
    events_reported_ = events_;
    report.MergeFrom(std::exchange(question_, {}));
    if (report.has_question()) asked_->sent = true;
  }
  for (size_t code = 0; code < finished_by_code_.size(); ++code) {
    if (const uint64_t count = std::exchange(finished_by_code_[code], 0)) {
      (*report.mutable_finished())[static_cast<int32_t>(code)] = count;
    }
  }
  report.set_unfinished(running_.size() - adopted_);
  news_deadline_ = kNever;
  reporting_ = true;
  hooks_.report(std::move(report));
}

}  // namespace shunter::worker
