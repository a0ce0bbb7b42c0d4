#include "server/control/stalls.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "base/log/log.h"
#include "proto/ipc/status_message.h"
#include "server/control/session.h"

namespace shunter::control {
namespace {

constexpr Duration kPatienceForLists = std::chrono::seconds(1);
constexpr Duration kStallRecheck = std::chrono::seconds(2);
// Listing a backlog holds up its worker, so a long one is listed less often.
constexpr Duration kPauseForEachSubmission = std::chrono::microseconds(20);

bool IsWhole(const DeviceActivity& device) {
  return device.status.ok() && !device.activity.truncated();
}

std::string InOneLine(const Chain& chain, const Viewer& viewer) {
  return absl::StrJoin(DescribeChain(chain, viewer), "; ");
}

// Tells each submission's owner of a cycle, in its own terms.
class Causes {
 public:
  explicit Causes(std::vector<std::shared_ptr<Session>> sessions) : sessions_(std::move(sessions)) {
    for (const auto& session : sessions_) {
      for (const uint64_t queue : session->View().queues) owners_[queue] = session.get();
    }
  }

  // Null if none is known.
  const Session* OwnerOf(const Chain::Step& step) const {
    const auto found = owners_.find(step.submission->queue());
    return found == owners_.end() ? nullptr : found->second;
  }

  // A failure flows down timelines to the other members. So if the cycle is `shared` between
  // sessions, it names no work, not even the owner's.
  absl::Status For(const Session* owner, const Chain& cycle, bool shared) {
    const auto [view, fresh] = views_.try_emplace(owner);
    if (fresh && owner != nullptr) view->second = owner->View();
    return absl::FailedPreconditionError(
        shared ? "a cycle of waits between sessions: " +
                     InOneLine(cycle, {.timelines = view->second.timelines})
               : "a cycle of waits: " + InOneLine(cycle, view->second));
  }

 private:
  const std::vector<std::shared_ptr<Session>> sessions_;
  absl::flat_hash_map<uint64_t, const Session*> owners_;
  std::map<const Session*, Viewer> views_;
};

}  // namespace

void Stalls::Stir() {
  if (!stirred_ && !stirred_.exchange(true)) alarm_.Set(Clock::now() + pause_.load());
}

void Stalls::Explain(std::shared_ptr<Session> asker, std::shared_ptr<SharedTimeline> timeline,
                     uint64_t value, Explained explained) {
  if (timeline->Outcome(value)) return explained("");
  const std::lock_guard lock(mutex_);
  questions_.push_back({std::move(asker), std::move(timeline), value, std::move(explained)});
  alarm_.Set(Clock::now());
}

void Stalls::Look() {
  stirred_ = false;
  std::unique_lock lock(mutex_);
  const std::vector<Question> questions = std::exchange(questions_, {});
  lock.unlock();

  std::vector<DeviceActivity> snapshot = ListWorkers(supervisor_);
  for (DeviceActivity& device : snapshot) {
    // Requests must not pile up at one that hangs. A trace accounts for one.
    if (device.worker->inquiries > 1) {
      device.status = absl::DeadlineExceededError("the worker does not answer");
    }
  }
  internal::Request request;
  request.set_list_unfinished(true);
  AskWorkers(request, kPatienceForLists, snapshot);
  int64_t backlog = 0;
  for (const DeviceActivity& device : snapshot) backlog += device.activity.submissions_size();
  pause_ = StallPolicy::kConfirmation + backlog * kPauseForEachSubmission;

  const WaitGraph graph(snapshot);
  for (const Question& question : questions) question.explained(Answer(question, snapshot, graph));
  const StallPolicy::Decision decision =
      policy_.Decide(graph, std::ranges::all_of(snapshot, IsWhole), Clock::now());
  stalled_ = decision.still_stalled;
  cycles_ += decision.cycles.size();
  if (!decision.cycles.empty()) Break(decision.cycles);
  for (const Chain& chain : decision.stalled) {
    log::Warning(absl::StrCat(
        "a wait has lasted over ",
        std::chrono::duration_cast<std::chrono::seconds>(StallPolicy::kLongWait).count(),
        " s: ", InOneLine(chain, {.sees_all = true})));
  }
  if (decision.more_stalled > 0) {
    log::Warning(absl::StrCat(decision.more_stalled, " more waits have lasted as long"));
  }
  alarm_.Set(decision.next);
  // Nothing else tells of such a wait's end.
  if (decision.still_stalled > 0) alarm_.Set(Clock::now() + kStallRecheck + pause_.load());
}

std::string Stalls::Answer(const Question& question, std::span<const DeviceActivity> snapshot,
                           const WaitGraph& graph) {
  if (question.timeline->Outcome(question.value)) return "";
  v1::TimelinePoint point;
  point.set_timeline(question.timeline->handle());
  point.set_value(question.value);
  std::vector<std::string> lines = DescribeChain(graph.Follow(point), question.asker->View());
  for (const DeviceActivity& device : snapshot) {
    if (IsWhole(device)) continue;
    lines.push_back(
        absl::StrCat("this leaves out work on ", device.device, ": ",
                     device.status.ok() ? "it has too much to list" : device.status.message()));
  }
  return absl::StrJoin(lines, "\n");
}

void Stalls::Break(std::span<const Chain> cycles) const {
  Causes causes(list_sessions_());
  for (const Chain& cycle : cycles) {
    log::Warning("failing a cycle of waits: " + InOneLine(cycle, {.sees_all = true}));
    std::vector<Chain::Step> members(cycle.steps.begin() + 1, cycle.steps.end());
    // The latest first: failing the head of a queue would let the work behind it start.
    std::ranges::stable_sort(members, std::greater(),
                             [](const Chain::Step& step) { return step.submission->submitted(); });
    std::map<const Session*, absl::Status> told;
    for (const Chain::Step& member : members) told.try_emplace(causes.OwnerOf(member));
    for (auto& [owner, cause] : told) cause = causes.For(owner, cycle, told.size() > 1);
    for (const Chain::Step& member : members) {
      internal::Request request;
      request.mutable_abandon()->set_id(member.submission->id());
      ipc::ToMessage(told.at(causes.OwnerOf(member)), *request.mutable_abandon()->mutable_cause());
      member.device->worker->Send(request);
    }
  }
}

}  // namespace shunter::control
