// The two calls that last as long as a client does.
#include <algorithm>
#include <deque>
#include <mutex>
#include <vector>

#include "absl/strings/str_cat.h"
#include "proto/ipc/status_message.h"
#include "server/api/reactors.h"
#include "server/control/limits.h"

namespace shunter::api {
namespace {

class SessionReactor : public Reactor<grpc::ServerWriteReactor<v1::SessionEvent>> {
 public:
  SessionReactor(CallRecord call, const v1::OpenSessionRequest& request,
                 const std::string& local_socket)
      : Reactor(call) {
    auto opened = daemon().OpenSession(request.client_name(), call.caller.tenant);
    if (!opened.ok()) {
      End(opened.status());
      return;
    }
    session_ = *std::move(opened);
    event_.set_session(session_->token());
    event_.set_local_socket(local_socket);
    StartWrite(&event_);
  }

 private:
  // Cancelling is how a client closes its session, so that counts as success.
  void OnCancel() override {
    if (!session_) return;
    daemon().EndSession(*session_);
    End(absl::OkStatus());
  }

  std::shared_ptr<control::Session> session_;
  v1::SessionEvent event_;
};

// Completions come from any thread. The call ends only when none is still to come.
class SubmitReactor
    : public Reactor<grpc::ServerBidiReactor<v1::SubmitRequest, v1::SubmitResponse>> {
 public:
  explicit SubmitReactor(CallRecord call) : Reactor(call) { StartRead(Marked(request_)); }

 private:
  using Lock = std::unique_lock<std::mutex>;

  // Keeps a response under gRPC's default limit of 4 MiB, even if every completion is an error.
  static constexpr size_t kCompletionsPerWrite = 1024;

  void OnReadDone(bool ok) override {
    const absl::Status status = ok ? TakeSteps() : CheckStreamEnded(request_);
    if (!status.ok()) Break(status);
    Lock lock(mutex_);
    // A cancellation may have come while steps were still being taken.
    if (!broken_.ok()) CancelUnfinished();
    reading_ = false;
    read_all_ = !ok;
    Proceed(lock);
  }

  void OnWriteDone(bool ok) override {
    if (!ok) Break(absl::CancelledError("the client has gone"));
    Lock lock(mutex_);
    writing_ = false;
    Proceed(lock);
  }

  void OnCancel() override {
    Break(absl::CancelledError("the client has gone"));
    Lock lock(mutex_);
    Proceed(lock);
  }

  absl::Status TakeSteps() {
    if (!session_) {
      ASSIGN_OR_RETURN(auto session, call().FindSession(request_.session()));
      const Lock lock(mutex_);
      session_ = std::move(session);
    }
    for (v1::SubmitRequest::Step& step : *request_.mutable_steps()) {
      if (step.has_submit()) {
        RETURN_IF_ERROR(Start(std::move(*step.mutable_submit())));
      } else if (step.has_cancel()) {
        const Lock lock(mutex_);
        const auto found = unfinished_.find(step.cancel());
        if (found != unfinished_.end()) session_->Cancel(found->second);
      } else if (step.has_release()) {
        session_->Release(step.release()).IgnoreError();
      } else {
        return absl::InvalidArgumentError("a step is empty, or of a kind that this daemon lacks");
      }
    }
    return absl::OkStatus();
  }

  absl::Status Start(v1::Submission submission) {
    const uint64_t id = submission.id();
    Lock lock(mutex_);
    if (!unfinished_.emplace(id, 0).second) {
      return absl::InvalidArgumentError(absl::StrCat("submission id ", id, " is already in use"));
    }
    lock.unlock();
    const uint64_t number = session_->Submit(
        std::move(submission), [this, id](const absl::Status& status) { Complete(id, status); });
    lock.lock();
    if (const auto found = unfinished_.find(id); found != unfinished_.end()) found->second = number;
    return absl::OkStatus();
  }

  void Complete(uint64_t id, const absl::Status& status) {
    Lock lock(mutex_);
    unfinished_.erase(id);
    if (broken_.ok()) unsent_.emplace_back(id, status);
    Proceed(lock);
  }

  void Break(const absl::Status& cause) {
    const Lock lock(mutex_);
    broken_.Update(cause);
    unsent_.clear();
    CancelUnfinished();
  }

  void CancelUnfinished() {
    std::vector<uint64_t> numbers;
    numbers.reserve(unfinished_.size());
    for (const auto& [id, number] : unfinished_) numbers.push_back(number);
    // The latest first: cancelling the head of a queue would let the work behind it start.
    std::ranges::sort(numbers, std::greater());
    for (const uint64_t number : numbers) session_->Cancel(number);
  }

  // Unlocks, and starts whatever can start.
  void Proceed(Lock& lock) {
    const bool more_to_read = !read_all_ && broken_.ok();
    // A client that does not read its completions is not read from either.
    const bool read =
        !reading_ && more_to_read && unsent_.size() < control::kMaxUnfinishedSubmissions;
    const bool write = !writing_ && !unsent_.empty();
    reading_ = reading_ || read;
    writing_ = writing_ || write;
    const bool end = !ended_ && !reading_ && !writing_ && !more_to_read && unfinished_.empty();
    ended_ = ended_ || end;
    if (write) FillResponse();
    const absl::Status outcome = broken_;
    lock.unlock();
    if (write) StartWrite(&response_);
    if (read) StartRead(Marked(request_));
    if (end) End(outcome);
  }

  void FillResponse() {
    response_.Clear();
    for (size_t i = 0; i < kCompletionsPerWrite && !unsent_.empty(); ++i, unsent_.pop_front()) {
      const auto& [id, status] = unsent_.front();
      v1::SubmitResponse::Completion& completion = *response_.add_completions();
      completion.set_id(id);
      if (!status.ok()) ipc::ToMessage(status, *completion.mutable_status());
    }
  }

  v1::SubmitRequest request_;
  v1::SubmitResponse response_;
  std::shared_ptr<control::Session> session_;

  std::mutex mutex_;
  // From the client's id to the session's number.
  absl::flat_hash_map<uint64_t, uint64_t> unfinished_;
  std::deque<std::pair<uint64_t, absl::Status>> unsent_;
  absl::Status broken_;
  bool reading_ = true;
  bool read_all_ = false;
  bool writing_ = false;
  bool ended_ = false;
};

}  // namespace

grpc::ServerWriteReactor<v1::SessionEvent>* OpenSession(CallRecord call,
                                                        const v1::OpenSessionRequest& request,
                                                        const std::string& local_socket) {
  return MakeReactor<SessionReactor>(call, request, local_socket);
}

grpc::ServerBidiReactor<v1::SubmitRequest, v1::SubmitResponse>* Submit(CallRecord call) {
  return MakeReactor<SubmitReactor>(call);
}

}  // namespace shunter::api
