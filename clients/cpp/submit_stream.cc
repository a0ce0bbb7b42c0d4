#include "clients/cpp/submit_stream.h"

#include <cstring>

#include "proto/ipc/status_message.h"

namespace shunter::client::internal {
namespace {

// Small enough that the device starts on a long burst while the rest is still being sent.
constexpr size_t kMaxStepsPerMessage = 64;

// A release has no form in the ring. Here it is a record that holds only the handle.
void ToMessage(const std::string& record, v1::SubmitRequest::Step& message) {
  if (uint64_t handle = 0; record.size() == sizeof(handle)) {
    std::memcpy(&handle, record.data(), sizeof(handle));
    return message.set_release(handle);
  }
  const ipc::Step step = ipc::Step::Parse(record).value();
  if (step.header.kind == ipc::StepKind::kCancel) return message.set_cancel(step.header.id);
  *message.mutable_submit() = step.ToSubmission().value();
}

}  // namespace

SubmitStream::SubmitStream(Channel& channel, const std::string& session,
                           std::function<void(const absl::Status&)> ended)
    : channel_(channel), session_(session), reader_([this, ended = std::move(ended)] {
        const absl::Status cause = ReadCompletions();
        End(cause);
        ended(cause);
      }) {}

void SubmitStream::Release(uint64_t handle) {
  Enqueue({reinterpret_cast<const char*>(&handle), sizeof(handle)});
}

void SubmitStream::Close() {
  std::call_once(closing_, [this] {
    End(ClosedError());
    context_.TryCancel();
    reader_.join();
  });
}

void SubmitStream::Send(std::string_view record) {
  unwritten_.emplace_back(record);
  if (unwritten_.size() == 1) writable_.notify_one();
}

absl::Status SubmitStream::ReadCompletions() {
  const std::unique_ptr<Stream> stream = channel_.stub().Submit(&context_);
  std::thread writer([&] { WriteSteps(*stream); });
  for (v1::SubmitResponse response; stream->Read(&response);) {
    // Closing the channel ends the session, at which the daemon cancels its work. Close follows,
    // and gives that work the true cause.
    if (channel_.closed()) continue;
    Lock lock(mutex_);
    for (const auto& completion : response.completions()) {
      Complete(completion.id(), ipc::FromMessage(completion.status()));
    }
    Announce(lock);
  }
  {
    const Lock lock(mutex_);
    reading_ = false;
  }
  writable_.notify_one();
  writer.join();
  const absl::Status status = channel_.Translate(stream->Finish());
  return status.ok() ? absl::UnavailableError("the daemon ended the submission stream") : status;
}

void SubmitStream::WriteSteps(Stream& stream) {
  v1::SubmitRequest request;
  request.set_session(session_);
  while (stream.Write(request)) {
    Lock lock(mutex_);
    writable_.wait(lock, [this] { return !reading_ || !unwritten_.empty(); });
    if (!reading_) return;
    const auto end = unwritten_.begin() + std::min(unwritten_.size(), kMaxStepsPerMessage);
    const std::vector records(std::move_iterator(unwritten_.begin()), std::move_iterator(end));
    unwritten_.erase(unwritten_.begin(), end);
    lock.unlock();
    request.Clear();
    for (const std::string& record : records) ToMessage(record, *request.add_steps());
  }
}

}  // namespace shunter::client::internal
