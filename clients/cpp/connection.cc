#include "clients/cpp/connection.h"

#include <google/protobuf/stubs/common.h>
#include <unistd.h>

#include "absl/strings/str_cat.h"
#include "base/status.h"

namespace shunter::client::internal {

absl::Status CheckText(std::initializer_list<std::string_view> texts) {
  constexpr size_t kLongest = 4096;
  for (const std::string_view text : texts) {
    if (text.size() > kLongest) {
      return absl::InvalidArgumentError(
          absl::StrCat(Quote(text), " has ", text.size(), " bytes; the limit is ", kLongest));
    }
    if (!google::protobuf::internal::IsStructurallyValidUTF8(text.data(),
                                                             static_cast<int>(text.size()))) {
      return absl::InvalidArgumentError(Quote(text) + " is not UTF-8");
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> Connection::OpenSession() {
  const std::lock_guard lock(mutex_);
  if (!session_.empty()) return session_;

  // A deadline on the call would end the session too, so only the opening is timed.
  const Time limit = Clock::now() + std::chrono::seconds(30);
  auto call = std::make_unique<Rpc>(
      channel_, Patience{.interrupted = [limit] { return Clock::now() > limit; }});
  v1::OpenSessionRequest request;
  request.set_client_name(absl::StrCat("pid ", getpid()));
  auto events =
      channel_.stub().AsyncOpenSession(call->context(), request, call->queue(), call->tag());
  v1::SessionEvent event;
  if (call->Await()) {
    events->Read(&event, call->tag());
    call->Await();
  }
  if (event.session().empty()) {
    absl::Status status = call->Finish(*events);
    if (!status.ok() && !absl::IsCancelled(status)) return status;
    return absl::UnavailableError("the daemon opened no session within 30 s");
  }
  session_ = event.session();
  session_call_ = std::move(call);
  session_events_ = std::move(events);
  submissions_ = std::make_unique<SubmitStream>(channel_, session_);
  return session_;
}

std::string Connection::session() {
  const std::lock_guard lock(mutex_);
  return session_;
}

absl::StatusOr<uint64_t> Connection::CreateQueue(const std::string& device, int32_t priority,
                                                 const Patience& patience) {
  v1::CreateQueueRequest request;
  ASSIGN_OR_RETURN(*request.mutable_session(), OpenSession());
  request.set_device(device);
  request.set_priority(priority);
  ASSIGN_OR_RETURN(const v1::Handle queue,
                   channel_.Unary(&Stub::AsyncCreateQueue, request, patience));
  const std::lock_guard lock(mutex_);
  queue_device_ = device;
  return queue.value();
}

absl::Status Connection::Flush(const Patience& patience) {
  std::unique_lock lock(mutex_);
  if (!submissions_ || submissions_->Idle()) return absl::OkStatus();
  const std::string device = queue_device_;
  lock.unlock();

  // The daemon takes steps in order, and an empty submission on a new queue waits for nothing. If
  // there is no queue to be had, the submission's refusal serves as well as its success.
  const absl::StatusOr<uint64_t> queue = CreateQueue(device, 0, patience);
  if (absl::IsCancelled(queue.status())) return queue.status();
  v1::Submission marker;
  marker.set_queue(queue.value_or(0));
  const std::shared_ptr<Outcome> outcome = submissions_->Submit(std::move(marker));
  if (queue.ok()) submissions_->Release(*queue);
  const absl::Status status = submissions_->Wait(*outcome, patience);
  return submissions_->Done(*outcome) ? absl::OkStatus() : status;
}

void Connection::Close() {
  channel_.Close();
  const std::lock_guard lock(mutex_);
  if (submissions_) submissions_->Close();
  if (session_events_) {
    session_call_->Finish(*session_events_).IgnoreError();
    session_events_.reset();
    session_call_.reset();
  }
}

}  // namespace shunter::client::internal
