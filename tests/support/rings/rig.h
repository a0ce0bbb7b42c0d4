#pragma once

#include <functional>
#include <map>
#include <string>

#include "proto/ipc/channel.h"
#include "server/worker/endpoint.h"
#include "tests/support/fake/device.h"

namespace shunter::test {

// A worker's endpoint on a fake device, with a stand-in for the front. Client `c` owns the handles
// from 16c to 16c + 15, as buffers, timelines and queues alike; of the buffers, the first two
// exist. Every module reference means the copier.
class RingsRig {
 public:
  static constexpr uint64_t kBufferBytes = 256;

  struct Peer {
    ipc::Channel channel;
    // The same memory, to scribble on.
    Mapping rings;
    // The second buffer, which is host memory.
    Mapping staging;
    // Set once the worker has done with the client.
    std::optional<absl::Status> closure;
  };

  explicit RingsRig(const hal::Capabilities& capabilities);

  Peer& Attach(uint64_t client);
  // From the front, in text form.
  uint64_t Request(const std::string& text);
  absl::Status AwaitReply(uint64_t id);

  // One turn of the worker, `elapsed` after the last, and then the front's answers.
  void Turn(Duration elapsed = {});
  void Answer();
  // Turns, and ends the device's work, until `done`. Gives up after a minute.
  bool RunUntil(const std::function<bool()>& done);

  fake::Device& device() { return device_; }
  worker::Endpoint& endpoint() { return endpoint_; }

 private:
  void Await(const std::string& text, std::span<const int> fds = {});
  void Answer(uint64_t client, const internal::Report& report);
  void Send(const internal::Request& request) { front_.Send(request.SerializeAsString()); }

  const UniqueFd memory_ = ipc::Channel::CreateMemory().value();
  ipc::Channel front_ = ipc::Channel::Open(memory_.get(), ipc::Channel::Side::kCaller).value();
  ipc::Channel worker_ = ipc::Channel::Open(memory_.get(), ipc::Channel::Side::kWorker).value();
  const std::pair<UniqueFd, UniqueFd> sockets_;
  fake::Device device_;
  worker::Endpoint endpoint_;
  Time now_ = Clock::now();
  // Above every client's number.
  uint64_t last_id_ = 1000;
  std::map<uint64_t, absl::Status> replies_;
  std::map<uint64_t, Peer> peers_;
};

// A record of a step. The work is a Submission in text form.
std::string RecordOf(const std::string& submission);

// The next completion, if there is one.
std::optional<absl::Status> TakeCompletion(ipc::Channel& channel);

}  // namespace shunter::test
