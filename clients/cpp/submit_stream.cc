#include "clients/cpp/submit_stream.h"

#include <algorithm>

namespace shunter::client::internal {
namespace {

// Small enough that the device starts on a long burst while the rest is still being sent.
constexpr int kMaxStepsPerMessage = 64;

void Complete(Outcome& outcome, absl::Status status) {
  outcome.status = std::move(status);
  outcome.changed.notify_all();
}

}  // namespace

std::shared_ptr<Outcome> SubmitStream::Submit(v1::Submission submission) {
  auto outcome = std::make_shared<Outcome>();
  const std::lock_guard lock(mutex_);
  if (!end_.ok()) {
    outcome->status = end_;
    return outcome;
  }
  outcome->id = ++last_id_;
  submission.set_id(outcome->id);
  *AddStep().mutable_submit() = std::move(submission);
  unfinished_.emplace(outcome->id, outcome);
  return outcome;
}

void SubmitStream::Cancel(const Outcome& outcome) {
  const std::lock_guard lock(mutex_);
  if (!outcome.status) AddStep().set_cancel(outcome.id);
}

void SubmitStream::Release(uint64_t handle) {
  const std::lock_guard lock(mutex_);
  if (end_.ok()) AddStep().set_release(handle);
}

bool SubmitStream::Done(const Outcome& outcome) {
  const std::lock_guard lock(mutex_);
  return outcome.status.has_value();
}

absl::Status SubmitStream::Wait(Outcome& outcome, const Patience& patience) {
  const Time deadline = patience.timeout ? Clock::now() + Bounded(*patience.timeout) : kNever;
  for (;;) {
    const Time pause =
        patience.interrupted ? std::min(deadline, Clock::now() + kInterruptInterval) : deadline;
    if (std::unique_lock lock(mutex_);
        outcome.changed.wait_until(lock, pause, [&] { return outcome.status.has_value(); })) {
      return *outcome.status;
    }
    if (pause == deadline) {
      return absl::DeadlineExceededError("the wait timed out; the submission has not ended");
    }
    if (patience.interrupted()) {
      return absl::CancelledError("the wait was interrupted; the submission has not ended");
    }
  }
}

bool SubmitStream::Idle() {
  const std::lock_guard lock(mutex_);
  return unfinished_.empty();
}

void SubmitStream::Close() {
  std::call_once(closing_, [this] {
    End(ClosedError());
    context_.TryCancel();
    if (reader_.joinable()) reader_.join();
  });
}

v1::SubmitRequest::Step& SubmitStream::AddStep() {
  if (unwritten_.empty() || unwritten_.back().steps_size() == kMaxStepsPerMessage) {
    unwritten_.emplace_back();
    writable_.notify_one();
  }
  if (!reader_.joinable()) {
    unwritten_.front().set_session(session_);
    reader_ = std::thread([this] { ReadCompletions(); });
  }
  return *unwritten_.back().add_steps();
}

void SubmitStream::ReadCompletions() {
  const std::unique_ptr<Stream> stream = channel_.stub().Submit(&context_);
  std::thread writer([&] { WriteSteps(*stream); });

  for (v1::SubmitResponse response; stream->Read(&response);) {
    const std::lock_guard lock(mutex_);
    for (const auto& completion : response.completions()) {
      const auto entry = unfinished_.extract(completion.id());
      if (entry.empty()) continue;
      const v1::Status& status = completion.status();
      Complete(*entry.mapped(), {static_cast<absl::StatusCode>(status.code()), status.message()});
    }
  }

  {
    const std::lock_guard lock(mutex_);
    reading_ = false;
  }
  writable_.notify_one();
  writer.join();
  const absl::Status status = channel_.Translate(stream->Finish());
  End(status.ok() ? absl::UnavailableError("the daemon ended the submission stream") : status);
}

void SubmitStream::WriteSteps(Stream& stream) {
  for (;;) {
    std::unique_lock lock(mutex_);
    writable_.wait(lock, [this] { return !reading_ || !unwritten_.empty(); });
    if (!reading_) return;
    const v1::SubmitRequest request = std::move(unwritten_.front());
    unwritten_.pop_front();
    lock.unlock();
    if (!stream.Write(request)) return;
  }
}

void SubmitStream::End(const absl::Status& cause) {
  const std::lock_guard lock(mutex_);
  end_.Update(cause);
  for (const auto& [id, outcome] : unfinished_) Complete(*outcome, end_);
  unfinished_.clear();
  unwritten_.clear();
}

}  // namespace shunter::client::internal
