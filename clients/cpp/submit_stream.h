// How a session's submissions reach the daemon. It is all that queues and submissions know of the
// transport, so another transport needs only these calls.
#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <string>
#include <thread>
#include <unordered_map>

#include "clients/cpp/channel.h"

namespace shunter::client::internal {

// The end of one submission. Guarded by its stream's mutex.
struct Outcome {
  uint64_t id = 0;
  std::optional<absl::Status> status;
  std::condition_variable changed;
};

// One Submit call, started by the first step. One thread reads completions; another writes all the
// steps that gathered during its last write as one message. Thread-safe. Only Wait and Close block.
class SubmitStream {
 public:
  SubmitStream(Channel& channel, std::string session)
      : channel_(channel), session_(std::move(session)) {}
  ~SubmitStream() { Close(); }

  // Gives the submission its id.
  std::shared_ptr<Outcome> Submit(v1::Submission submission);
  void Cancel(const Outcome& outcome);
  void Release(uint64_t handle);

  bool Done(const Outcome& outcome);
  absl::Status Wait(Outcome& outcome, const Patience& patience);
  // Whether every submission has ended.
  bool Idle();

  // Fails every submission, now and later.
  void Close();

 private:
  using Stream = grpc::ClientReaderWriter<v1::SubmitRequest, v1::SubmitResponse>;

  // Needs the mutex, and a stream that has not ended.
  v1::SubmitRequest::Step& AddStep();
  void ReadCompletions();
  void WriteSteps(Stream& stream);
  void End(const absl::Status& cause);

  Channel& channel_;
  const std::string session_;
  grpc::ClientContext context_;
  std::once_flag closing_;

  std::mutex mutex_;
  std::condition_variable writable_;
  std::deque<v1::SubmitRequest> unwritten_;
  std::unordered_map<uint64_t, std::shared_ptr<Outcome>> unfinished_;
  uint64_t last_id_ = 0;
  bool reading_ = true;
  // Why the stream ended; OK until then.
  absl::Status end_;
  std::thread reader_;
};

}  // namespace shunter::client::internal
